// The helper for split stacks resumes a function behind the `ret` that follows its call.
//! compilers: gcc
//! linkers: gold
//! modes: pie fixed
//! gcc-flags: -fsplit-stack
//! skipped: deep main because return
//! may-stay: note
#include "common.h"

NOINLINE long deep(long n) {
  volatile char room[4000];
  room[n % 4000] = n;
  return n ? deep(n - 1) + room[n % 4000] : 0;
}

__attribute__((noinline, no_split_stack)) long plain(long n) { return n & 1 ? n * 3 + OPAQUE(n) : n / 7 + OPAQUE(n); }

int main(void) { SWEEP(0, 3, deep(i * 500) + plain(i)); }
