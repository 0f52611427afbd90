// Functions whose first five bytes cannot simply become a jump. Each is called directly and by pointer.
//! compilers: clang gcc
//! levels: -O2
#include "assembly.h"
#include "common.h"

typedef long Function(long);
LOCAL Function three_bytes, packed_a, packed_b, packed_c, loop_at_0, loop_at_2, only_a_jump, marked, marked_tiny,
    marked_loop, conditional_tail_call, counted_loops;
LOCAL long early_call(long, Function *);
LOCAL void one_byte(void);

ASSEMBLY(R"(
function one_byte
  ret
finish one_byte

function three_bytes
  mov %edi, %eax
  ret
finish three_bytes

# No padding lies between these.
function packed_a
  lea 1(%rdi), %eax
  ret
finish packed_a
function packed_b, 0
  xchg %edi, %eax
  ret
finish packed_b
function packed_c, 0
  lea 3(%rdi), %eax
  ret
finish packed_c

function loop_at_0, 0
1:sub $3, %rdi
  jg 1b
  mov %rdi, %rax
  ret
finish loop_at_0

function loop_at_2
  xor %eax, %eax
1:add %rdi, %rax
  dec %rdi
  jg 1b
  ret
finish loop_at_2

# The call returns to the fourth byte.
function early_call
  save %rbx
  call *%rsi
  inc %rax
  restore %rbx
  ret
finish early_call

function only_a_jump
  jmp loop_at_2
finish only_a_jump

function marked
  endbr64
  lea 7(%rdi,%rdi,2), %rax
  ret
finish marked

function marked_tiny
  endbr64
  xchg %edi, %eax
  ret
finish marked_tiny

function marked_loop, 0
  endbr64
  xor %eax, %eax
1:add $5, %eax
  dec %rdi
  jg 1b
  ret
finish marked_loop

function conditional_tail_call
  cmp $2, %rdi
  jb three_bytes
  je marked
  test $1, %dil
  jnz loop_at_0
  jmp packed_c
finish conditional_tail_call

# These branches have only a short form, and shuffling takes their targets out of its reach.
function counted_loops
  xor %eax, %eax
  mov %rdi, %rcx
  jrcxz 2f
1:.rept 25
  add %rcx, %rax
  .endr
  test $1, %cl
  jz 4f
  inc %rax
4:loop 1b
2:mov %edi, %ecx
  jecxz 5f
3:.rept 35
  add %rcx, %rax
  .endr
  cmp $3, %ecx
  loopne 3b
  inc %ecx
6:inc %rax
  test $4, %cl
  loope 6b
5:ret
finish counted_loops
)");

#define BOTH_WAYS(function) SWEEP(0, 6, function(i) * 3 + OPAQUE(function)(i))

int main(void) {
  one_byte();
  OPAQUE(one_byte)();
  BOTH_WAYS(three_bytes);
  BOTH_WAYS(packed_a);
  BOTH_WAYS(packed_b);
  BOTH_WAYS(packed_c);
  BOTH_WAYS(loop_at_0);
  BOTH_WAYS(loop_at_2);
  BOTH_WAYS(only_a_jump);
  BOTH_WAYS(marked);
  BOTH_WAYS(marked_tiny);
  BOTH_WAYS(marked_loop);
  BOTH_WAYS(conditional_tail_call);
  BOTH_WAYS(counted_loops);
  SWEEP(0, 2, early_call(i, marked) + OPAQUE(early_call)(i, packed_b));
}
