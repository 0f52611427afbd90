// Callees that skip or read what follows their call, or tell their callers apart.
//! skipped: skips_a_step reads_its_marker by_tail_call asks_twice because return
//! may-stay: skipper marker forwards
#include "assembly.h"
#include "common.h"

LOCAL long skips_a_step(long), reads_its_marker(long), by_tail_call(long);

LOCAL NOINLINE long marker(void) { return *(const unsigned char *)__builtin_return_address(0); }

ASSEMBLY(R"(
function skipper
  addq $2, (%rsp)
  ret
finish skipper

function forwards
  xor %eax, %eax
  jmp skipper
finish forwards

.macro caller name, callee
function \name
  save %rbx
  call \callee
  jmp 2f
1:lea 7(%rdi), %rax
  restore %rbx
  ret
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset %rbx, 0
2:test %rdi, %rdi
  js 1b
  restore %rbx
  ret
finish \name
.endm
caller skips_a_step, skipper
caller by_tail_call, forwards
caller reads_its_marker, marker
)");

NOINLINE static long is_same_caller(void) {
  static void *volatile last;
  long is_same = last == __builtin_return_address(0);
  last = __builtin_return_address(0);
  return is_same;
}

NOINLINE long asks_twice(long n) {
  if (n & 1)
    note(n);
  return note(is_same_caller()) + 1;
}

NOINLINE long plain(long n) { return n & 1 ? note(n) : n; }

int main(void) { SWEEP(0, 3, skips_a_step(i) + by_tail_call(i) * 3 + reads_its_marker(i) + asks_twice(i) + plain(i)); }
