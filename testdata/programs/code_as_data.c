// Hand-written code that breaks the usual rules, as cryptographic libraries do.
//! compilers: clang gcc
//! levels: -O2
//! skipped: holds_a_table returns_past_data
//! may-stay: two_entries second_entry falls_through fallen_into shares_a_tail owns_the_tail two_frames
#include "assembly.h"
#include "common.h"

typedef long Function(long);
LOCAL Function holds_a_table, table_after_it, returns_past_data, two_entries, second_entry, falls_through, fallen_into,
    shares_a_tail, owns_the_tail, two_frames, plain;

ASSEMBLY(R"(
function plain
  lea 5(%rdi,%rdi,4), %rax
  ret
finish plain

# The table decodes as a call to a function that moves. It must not be retargeted.
function holds_a_table
  lea 1f(%rip), %rax
  movzbl (%rax,%rdi), %eax
  ret
1:.byte 0xe8
  .long plain - . - 4
  .byte 0xc3
finish holds_a_table

# The bytes after this function look like padding, but are read.
function table_after_it
  xor %eax, %eax
1:lea 2f(%rip), %rcx
  add (%rcx,%rdi), %al
  dec %rdi
  jns 1b
  ret
finish table_after_it
2:.fill 8, 1, 0x90
  .fill 8, 1, 0xcc

# The return address is a pointer to the bytes after the call.
function returns_past_data
  call 1f
  .byte 11, 22, 33, 44
1:pop %rax
  movzbl (%rax,%rdi), %eax
  ret
finish returns_past_data

function two_entries
  inc %edi
entry second_entry
  lea (%rdi,%rdi,2), %rax
  test $1, %al
  jz 1f
  neg %rax
1:ret
.size second_entry, . - second_entry
finish two_entries

function falls_through
  add $100, %rdi
  shl $1, %rdi
finish falls_through
function fallen_into, 0
  lea 9(%rdi), %rax
  xor $5, %rax
  ret
finish fallen_into

# The jump lands inside the other's first five bytes.
function shares_a_tail
  mov $40, %eax
  jmp .Ltail
finish shares_a_tail
function owns_the_tail
  xor %eax, %eax
.Ltail:
  add %rdi, %rax
  add %rax, %rax
  ret
finish owns_the_tail

# One unwind entry ends, and the code runs on into the next, as in setcontext.
function two_frames
  test $1, %dil
  jnz 1f
  save %rbx
  lea 3(%rdi), %rbx
  mov %rbx, %rdi
  pop %rbx
  .cfi_endproc
  .cfi_startproc
  inc %rdi
1:lea 2(%rdi), %rax
  ret
finish two_frames
)");

#define BOTH_WAYS(last, function) SWEEP(0, last, function(i) * 3 + OPAQUE(function)(i))

int main(void) {
  BOTH_WAYS(3, plain);
  BOTH_WAYS(5, holds_a_table);
  BOTH_WAYS(15, table_after_it);
  BOTH_WAYS(3, returns_past_data);
  BOTH_WAYS(3, two_entries);
  BOTH_WAYS(3, second_entry);
  BOTH_WAYS(3, falls_through);
  BOTH_WAYS(3, fallen_into);
  BOTH_WAYS(3, shares_a_tail);
  BOTH_WAYS(3, owns_the_tail);
  BOTH_WAYS(3, two_frames);
}
