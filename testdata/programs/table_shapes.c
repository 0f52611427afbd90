// Each awkward use of a jump table, in assembly so that no compiler can tidy it away.
//! compilers: clang gcc
//! levels: -O2
//! tables: far_base spilled_base no_check entry_at_end two_jumps fixed_index adjacent absolute
#include "assembly.h"
#include "common.h"

LOCAL long far_base(long), spilled_base(long), no_check(long), entry_at_end(long), two_jumps(long),
    fixed_index(long), adjacent(long), absolute(long);

ASSEMBLY(R"(
.macro dispatch base, index
  movslq (\base,\index,4), %rax
  add \base, %rax
  jmp *%rax
.endm

# The base waits in a saved register, across a call and a loop.
function far_base
  save %rbx
  lea .Lfar(%rip), %rbx
  call no_check
  mov %rax, %rdi
  xor %edx, %edx
1:inc %edx
  sub $3, %rdi
  cmp $2, %rdi
  ja 1b
  dispatch %rbx, %rdi
.Lfar0: add $100, %edx
.Lfar1: add $200, %edx
.Lfar2: mov %edx, %eax
  restore %rbx
  ret
finish far_base
relative_table .Lfar, .Lfar0, .Lfar1, .Lfar2

function spilled_base
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  lea .Lspill(%rip), %rcx
  mov %rcx, 8(%rsp)
  xor %ecx, %ecx
  cmp $2, %rdi
  ja .Lspill2
  mov 8(%rsp), %rsi
  dispatch %rsi, %rdi
.Lspill0: add $10, %ecx
.Lspill1: add $20, %ecx
.Lspill2: mov %ecx, %eax
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  ret
finish spilled_base
relative_table .Lspill, .Lspill0, .Lspill1, .Lspill2

function no_check
  lea .Lfree(%rip), %rcx
  dispatch %rcx, %rdi
  answer .Lfree0, 30
  answer .Lfree1, 31
  answer .Lfree2, 32
finish no_check
relative_table .Lfree, .Lfree0, .Lfree1, .Lfree2

# Entry 1 is never used.
function entry_at_end
  lea .Lend(%rip), %rcx
  dispatch %rcx, %rdi
  answer .Lend0, 40
  answer .Lend2, 42
.Lend1:
finish entry_at_end
relative_table .Lend, .Lend0, .Lend1, .Lend2

# The two jumps have different bounds.
function two_jumps
  lea .Ltwo(%rip), %rcx
  cmp $1, %rdi
  ja 1f
  dispatch %rcx, %rdi
1:sub $2, %rdi
  cmp $3, %rdi
  ja .Ltwo0
  dispatch %rcx, %rdi
  answer .Ltwo0, 50
  answer .Ltwo1, 51
  answer .Ltwo2, 52
  answer .Ltwo3, 53
finish two_jumps
relative_table .Ltwo, .Ltwo0, .Ltwo1, .Ltwo2, .Ltwo3

# An old entry added to a new base would be a wild jump.
function fixed_index
  lea .Lfixed(%rip), %rcx
  cmp $2, %rdi
  ja 1f
  dispatch %rcx, %rdi
1:cmp $3, %rdi
  jne 2f
  movslq .Lfixed+8(%rip), %rax
  add %rcx, %rax
  jmp *%rax
2:movslq 4(%rcx), %rax
  add %rcx, %rax
  jmp *%rax
  answer .Lfixed0, 60
  answer .Lfixed1, 61
  answer .Lfixed2, 62
finish fixed_index
relative_table .Lfixed, .Lfixed0, .Lfixed1, .Lfixed2

# Neither table has a check, and read from the first base, the second's entries fall inside instructions.
function adjacent
  btr $1, %rdi
  jc 1f
  lea .Lleft(%rip), %rcx
  dispatch %rcx, %rdi
1:lea .Lright(%rip), %rcx
  dispatch %rcx, %rdi
  answer .Lleft0, 70
  answer .Lleft1, 71
  answer .Lright0, 72
  answer .Lright1, 73
finish adjacent
relative_table .Lleft, .Lleft0, .Lleft1
relative_table .Lright, .Lright0, .Lright1
)");

#ifdef __PIC__
#define SECTION ".data.rel.ro, \"aw\""
#define JUMP "lea .Labsolute(%rip), %rcx; jmp *(%rcx,%rdi,8)"
#else
#define SECTION ".rodata"
#define JUMP "jmp *.Labsolute(,%rdi,8)"
#endif

// A pointer to a function follows the table.
ASSEMBLY(R"(
function absolute
  cmp $2, %rdi
  ja .Labsolute0
  )" JUMP R"(
  answer .Labsolute0, 80
  answer .Labsolute1, 81
  answer .Labsolute2, 82
finish absolute
.pushsection )" SECTION R"(
.p2align 3
.Labsolute: .quad .Labsolute0, .Labsolute1, .Labsolute2
.globl neighbour
.hidden neighbour
neighbour: .quad absolute
.popsection
)");
LOCAL extern long (*const neighbour)(long);

int main(void) {
  SWEEP(0, 2, far_base(i));
  SWEEP(0, 3, spilled_base(i));
  SWEEP(0, 2, no_check(i));
  SWEEP(0, 1, entry_at_end(i * 2));
  SWEEP(0, 7, two_jumps(i));
  SWEEP(0, 4, fixed_index(i));
  SWEEP(0, 3, adjacent(i));
  SWEEP(0, 3, absolute(i) + neighbour(i));
  SHOW(neighbour == OPAQUE(absolute));
}
