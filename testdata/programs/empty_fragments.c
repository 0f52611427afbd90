// A cold fragment that holds only what cannot happen is empty, and lies where the next function's starts.
//! compilers: clang gcc
//! levels: -O2
//! split: triple
#include "assembly.h"
#include "common.h"

LOCAL long halve(long), pick(long), triple(long), negate(long), twice(long);

ASSEMBLY(R"(
function halve
  mov %rdi, %rax
  test %rax, %rax
  js .Lempty
  shr %rax
  ret
finish halve

function pick
  and $3, %edi
  lea .Lcases(%rip), %rdx
  movslq (%rdx,%rdi,4), %rax
  add %rdx, %rax
  jmp *%rax
answer .Lfive, 5
answer .Lnine, 9
finish pick
relative_table .Lcases, .Lfive, .Lempty, .Lnine, .Lfive

function triple
  save %rbx
  lea (%rdi,%rdi,2), %rax
  cmp $2, %rdi
  je triple.cold
.Ltriple_done:
  restore %rbx
  ret
finish triple

function negate
  mov %rdi, %rax
  neg %rax
  jo .Lempty_too
  ret
finish negate

function twice
  mov %rdi, %rax
  add %rax, %rax
  jo twice.cold
  ret
finish twice

.Lempty:
function triple.cold, 0
  .cfi_def_cfa_offset 16
  .cfi_offset %rbx, -16
  neg %rax
  jmp .Ltriple_done
finish triple.cold

  # Nothing tells whose this is.
  .balign 16
.Lempty_too:
function twice.cold, 0
  ud2
finish twice.cold
)");

int main(void) { SWEEP(0, 6, halve(i) + 10 * pick(2 * i) + 100 * triple(i) + negate(i) * twice(i)); }
