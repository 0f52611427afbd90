// The second unit of namesakes.c. Its `helper` has quite different blocks.
#include "common.h"

NOINLINE static long helper(long n) {
  long sum = 0;
  for (long i = 0; i < n; i++)
    sum += i % 3 ? note(i) : i & 4 ? -note(sum) : 1;
  return sum;
}

long other_unit(long n) { return helper(n) + helper(n / 2); }

NOINLINE long other_twin(long n) { return n % 3 ? n * 7 : OPAQUE(n) - 9; }
