// Speculative load hardening compares each return address with the one that its call should leave.
//! compilers: map clang
//! modes: pie fixed shared
//! flags: -mspeculative-load-hardening
//! skipped: calls_and_loads calls_and_dispatches
//! may-stay: main __llvm_retpoline_*
#include "common.h"

NOINLINE long calls_and_loads(const long *values, long n) {
  if (n & 1)
    n = note(n) & 3;
  return values[n & 3];
}

NOINLINE long calls_and_dispatches(const long *values, long n) {
  static const void *const ways[] = {&&even, &&odd};
  n = note(n) & 3;
  goto *ways[n & 1];
even:
  return values[n];
odd:
  return values[n] * 5;
}

int main(void) {
  static const long values[] = {11, 13, 17, 19};
  SWEEP(0, 7, calls_and_loads(OPAQUE(&values[0]), i) + calls_and_dispatches(OPAQUE(&values[0]), i));
}
