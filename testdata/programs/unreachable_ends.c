// For what cannot happen, GCC jumps to the end of a cold fragment, where another function's may start.
//! compilers: clang gcc
//! levels: -O2
//! split: halve triple
#include "assembly.h"
#include "common.h"

LOCAL long halve(long), triple(long);

ASSEMBLY(R"(
function halve
  save %rbx
  mov %rdi, %rax
  test $1, %al
  jnz halve.cold
  test %rax, %rax
  js .Lunreachable
.Lhalve_even:
  shr %rax
  restore %rbx
  ret
finish halve

function triple
  save %rbx
  save %rbp
  lea (%rdi,%rdi,2), %rax
  cmp $2, %rdi
  je triple.cold
.Ltriple_done:
  restore %rbp
  restore %rbx
  ret
finish triple

function halve.cold
  .cfi_def_cfa_offset 16
  .cfi_offset %rbx, -16
  inc %rax
  jmp .Lhalve_even
.Lunreachable:
finish halve.cold

function triple.cold, 0
  .cfi_def_cfa_offset 24
  .cfi_offset %rbx, -16
  .cfi_offset %rbp, -24
  neg %rax
  jmp .Ltriple_done
finish triple.cold
)");

int main(void) { SWEEP(0, 6, halve(i) + 100 * triple(i)); }
