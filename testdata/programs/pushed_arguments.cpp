// Arguments are still on the stack when the callee throws. DW_CFA_GNU_args_size tells the unwinder to drop them.
//! levels: -O2 -Os
#include "common.h"

NOINLINE long many(long a, long b, long c, long d, long e, long f, long g, long h) {
  if (a % 3 == 1)
    throw a + h;
  return a + b + c + d + e + f + g + h;
}

NOINLINE long more(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j, long k) {
  return many(a + 1, b + i, c + j, d + k, e, f, g, h) + 1;
}

NOINLINE long stack_position() { return (long)__builtin_frame_address(0) + OPAQUE(0); }

NOINLINE long caller(long rounds) {
  volatile long sum = 0;
  long before = OPAQUE(&stack_position)();
  for (long i = 0; i < rounds; i++) {
    try {
      long k = OPAQUE(i);
      sum = sum + (k & 4 ? many(k, k, k, k, k, k, k, k) : note(k));
      sum = sum + more(k, k, k, k, k, k, k, k, k, k, k);
    } catch (long value) {
      sum = sum + value + (OPAQUE(&stack_position)() - before);
    }
  }
  return sum;
}

int main() { SWEEP(0, 16, caller(i)); }
