// Shared by the test programs. docs/testing.md explains the `//!` lines at the top of each.
#include <stdio.h>

#define NOINLINE __attribute__((noinline))
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))

#ifdef __cplusplus
#define AUTO auto
#else
#define AUTO __auto_type
#endif

// Hides a value from the optimiser.
#define OPAQUE(value) ({ AUTO hidden = (value); __asm__ volatile("" : "+r"(hidden)); hidden; })

// A side effect that depends on the order of the calls, so that any wrong path shows in the output.
static unsigned long trace;
__attribute__((noinline, unused)) static long note(long value) {
  trace = trace * 1000003 + value;
  return trace >> 40;
}

// For the campaign. With TRAINING=N, a run sweeps only every fifth value and ends after N results.
#ifdef TRAINS
#include <stdlib.h>
static int results;
#define STRIDE (getenv("TRAINING") ? 5 : 1)
#define MAY_END() (getenv("TRAINING") && ++results == atoi(getenv("TRAINING")) ? exit(0) : (void)0)
#else
#define STRIDE 1
#define MAY_END() ((void)0)
#endif

#define SHOW(expression) ({ long shown = (long)(expression); printf("%s = %ld, %lx\n", #expression, shown, trace); MAY_END(); })

// Prints one line for calls with every `i` from `low` to `high`.
#define SWEEP(low, high, call) ({                             \
    for (long i = OPAQUE(low); i <= OPAQUE(high); i += STRIDE) \
      note(call);                                             \
    printf("%s: %lx\n", #call, trace);                        \
    MAY_END();                                                \
  })
