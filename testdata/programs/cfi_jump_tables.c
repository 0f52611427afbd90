// -fsanitize=cfi makes each function pointer an entry in a table of jumps, and checks pointers by their range.
//! compilers: clang
//! linkers: lld
//! modes: pie fixed
//! flags: -flto -fvisibility=hidden -fsanitize=cfi-icall -fno-sanitize-ignorelist
//! may-stay: first second third
#include "common.h"

NOINLINE long first(long n) { return n & 1 ? note(n) : 1; }
NOINLINE long second(long n) { return n & 2 ? note(-n) : 2; }
NOINLINE long third(long n) { return n & 4 ? note(n * 3) : 3; }

long (*volatile pointers[])(long) = {first, second, third};

int main(void) {
  SWEEP(0, 11, pointers[i % 3](i));
  SHOW(pointers[1] == second);
}
