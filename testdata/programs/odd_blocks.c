// Blocks that are empty, never end, or hold branches of which the compiler knows nothing.
//! may-stay: sometimes_locked
//! flags:
//! flags: -ffunction-sections -falign-loops=32
#include <setjmp.h>

#include "common.h"

static jmp_buf escape;

NOINLINE __attribute__((noreturn)) void give_up(long code) {
  note(code);
  longjmp(escape, 1);
}

// The call is the last instruction, so its return address belongs to whatever comes next.
NOINLINE long ends_in_a_call(long n) {
  if (__builtin_expect(n < 3, 1))
    return note(n);
  give_up(n);
}

NOINLINE long ends_in_a_trap(long n) {
  if (n > 100)
    __builtin_trap();
  return n & 1 ? note(n) : n;
}

// Only the promise says that this call does not return.
NOINLINE long ends_in_a_promise(long n, void (*leave)(long)) {
  if (n & 1) {
    leave(n);
    __builtin_unreachable();
  }
  return note(n) + 1;
}

NOINLINE long empty_blocks(long n) {
  if (n & 1)
    __asm__ volatile("");
  if (n & 2)
    __asm__ volatile("# nothing");
  else if (n & 4)
    note(n);
  if (n > 1000)
    __builtin_unreachable();
  return n;
}

// At -Os these are conditional tail calls.
NOINLINE long tail_calls(long n) {
  if (n == 2)
    return ends_in_a_trap(n);
  if (n > 4)
    return empty_blocks(n);
  return n & 1 ? OPAQUE(note)(n) : 0;
}

NOINLINE long branches_in_assembly(long n) {
  long sum = 0;
  if (n & 8)
    sum = note(n);
  __asm__("test %1, %1; jz 2f; 1: add %1, %0; dec %1; jnz 1b; jmp 3f; 2: dec %0; 3:" : "+r"(sum), "+r"(n) : : "cc");
  return sum > 10 ? note(sum) : sum;
}

NOINLINE long with_asm_goto(long n) {
  __asm__ goto("cmp $3, %0; jb %l1; je %l2" : : "r"(n) : "cc" : below, equal);
  return note(n) + 1;
below:
  note(-n);
equal:
  return note(7) * 2;
}

// The branch skips a prefix, into the middle of an instruction.
NOINLINE long sometimes_locked(long n) {
  static long counter;
  __asm__ volatile("test $1, %b1; jz 1f; lock; 1: incq %0" : "+m"(counter) : "r"(n) : "cc");
  return counter;
}

NOINLINE long survive(long n) { return setjmp(escape) ? -1 : ends_in_a_promise(n, OPAQUE(give_up)) + ends_in_a_call(n); }

int main(void) {
  SWEEP(0, 6, survive(i));
  SWEEP(0, 8, ends_in_a_trap(i) + empty_blocks(i));
  SWEEP(0, 7, tail_calls(i));
  SWEEP(0, 12, branches_in_assembly(i));
  SWEEP(0, 5, with_asm_goto(i));
  SWEEP(0, 3, sometimes_locked(i));
}
