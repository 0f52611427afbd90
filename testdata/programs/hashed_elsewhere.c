// Another file is given a function's address and a length.
//! modes: pie fixed
//! levels: -O2
//! library: hashed_elsewhere_library.c
#include "common.h"

long hash_bytes(const void *start, long size);

NOINLINE static long watched(long n) { return n & 1 ? note(n) * 3 + note(n + 1) : note(-n) + 1000; }

int main(void) {
  SWEEP(0, 3, watched(i));
  SHOW(hash_bytes(watched, 20));
}
