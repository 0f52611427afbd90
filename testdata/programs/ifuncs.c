// Functions chosen at load time. Their resolvers run before the program is fully relocated.
// mold 1.10 links them wrongly in a static program.
//! linkers: bfd lld
#include "common.h"

NOINLINE static long by_loop(long n) {
  long sum = 0;
  while (n > 0)
    sum += OPAQUE(n--);
  return sum;
}

NOINLINE static long by_formula(long n) { return n < 0 ? 0 : n * (n + 1) / 2 + 1000; }

static long (*choose_loop(void))(long) { return OPAQUE(1) ? by_loop : by_formula; }
static long (*choose_formula(void))(long) { return OPAQUE(0) ? by_loop : by_formula; }

long exported_sum(long) __attribute__((ifunc("choose_loop")));
__attribute__((visibility("hidden"))) long hidden_sum(long) __attribute__((ifunc("choose_formula")));

__attribute__((target_clones("avx2", "sse4.2", "default"))) long squares(const int *values, long count) {
  long sum = 0;
  for (long i = 0; i < count; i++)
    sum += values[i] * values[i];
  return sum;
}

int main(void) {
  static int values[100];
  SWEEP(-1, 9, exported_sum(i) + hidden_sum(i));
  SWEEP(0, 99, (values[i] = i, squares(values, i)));
  SHOW(OPAQUE(exported_sum)(7));
}
