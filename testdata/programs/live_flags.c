// Flags and the red zone hold data across every kind of edge, so a counter that changed either shows.
#include "assembly.h"
#include "common.h"

LOCAL long compares(long, long), shifts(long, long), dispatches(long, long), asks_in_flags(long);

ASSEMBLY(R"(
.macro fill_red_zone
  .irp offset, 8, 16, 24, 64, 120, 128
  movq $\offset, -\offset(%rsp)
  .endr
.endm
# Returns the status flags, and the sum of what fill_red_zone stored.
.macro report
  lahf
  seto %al
  movzwl %ax, %eax
  shl $16, %rax
  .irp offset, 8, 16, 24, 64, 120, 128
  add -\offset(%rsp), %rax
  .endr
  lea (%rax,%rdx), %rax
  ret
.endm

function compares
  fill_red_zone
  mov $0, %edx
  mov $3, %ecx
  cmp %rsi, %rdi
1:jl 2f
  lea 1000(%rdx), %rdx
  jo 3f
2:lea 2000(%rdx), %rdx
  jb 3f
  lea 4000(%rdx), %rdx
3:loop 1b
  report
finish compares

# A shift by zero leaves the flags of the block before.
function shifts
  fill_red_zone
  mov %esi, %ecx
  xor %edx, %edx
  cmp $1, %rdi
  jl 1f
  mov $0, %edx
1:shl %cl, %rdx
  setz %dl
  sets %dh
  xor %eax, %eax
  report
finish shifts

# Two jumps share a table, and take their targets from the registers that a probe borrows.
function dispatches
  fill_red_zone
  lea .Lcases(%rip), %r8
  mov %edi, %edx
  and $1, %edx
  test $2, %dil
  jz 1f
  movslq (%r8,%rdx,4), %rax
  add %r8, %rax
  cmp %rsi, %rdi
  jmp *%rax
1:movslq (%r8,%rdx,4), %rcx
  add %r8, %rcx
  cmp %rdi, %rsi
  jmp *%rcx
.Leven:
  lea 1000(%rdx), %rdx
.Lodd:
  report
finish dispatches
relative_table .Lcases, .Leven, .Lodd

function is_three
  cmp $3, %rdi
  jl 1f
  mov %rdi, %rdx
1:ret
finish is_three

function asks_in_flags
  save %rbx
  mov $0, %eax
  call is_three
  setz %al
  restore %rbx
  ret
finish asks_in_flags
)");

int main(void) {
  static const long values[] = {0, 1, -1, 2, 3, 0x7fffffffffffffff, -0x7fffffffffffffff - 1};
  for (int other = 0; other < COUNT(values); other++) {
    SWEEP(0, COUNT(values) - 1, compares(values[i], values[other]));
    SWEEP(0, COUNT(values) - 1, dispatches(values[i], values[other]));
  }
  SWEEP(-2, 2, shifts(i, 0));
  SWEEP(0, 5, asks_in_flags(i));
}
