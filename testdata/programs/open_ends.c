// GCC ends a path that must crash with no trap, so it runs on into another function's cold fragment.
//! compilers: clang gcc
//! levels: -O2
#include "assembly.h"
#include "common.h"

LOCAL long shallow(long), deep(long);

ASSEMBLY(R"(
function shallow
  save %rbx
  test %rdi, %rdi
  js shallow.cold
  lea 1(%rdi), %rax
  restore %rbx
  ret
finish shallow

function deep
  save %rbx
  save %rbp
  lea (%rdi,%rdi), %rax
  cmp $2, %rdi
  je deep.cold
.Ldeep_done:
  restore %rbp
  restore %rbx
  ret
finish deep

function shallow.cold
  .cfi_def_cfa_offset 16
  .cfi_offset %rbx, -16
  xor %eax, %eax
  mov %rax, 32(%rax)
finish shallow.cold

function deep.cold, 0
  .cfi_def_cfa_offset 24
  .cfi_offset %rbx, -16
  .cfi_offset %rbp, -24
  neg %rax
  jmp .Ldeep_done
finish deep.cold
)");

int main(void) { SWEEP(0, 4, shallow(i) + deep(i)); }
