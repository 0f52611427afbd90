// Runs the functions that a test has generated, and prints a hash of every register after each call.
#include "../programs/assembly.h"
#include "../programs/common.h"
#include "../programs/stepping.h"

// Each caller loads registers from `before`, makes its call, and stores them in `after`.
LOCAL unsigned long before[16], after[16], seen, words[16];
LOCAL extern long (*const callers[])(long);

int main(int count, char **arguments) {
  const int stepped = count > 1 ? 0 : 3, rounds = 120;
  unsigned long state = count;
  signal(SIGTRAP, on_step);
  for (int caller = 0; callers[caller]; caller++) {
    for (int round = 0; round < rounds; round++) {
      for (int at = 0; at < COUNT(before); at++) {
        state = state * 6364136223846793005 + 1442695040888963407;
        words[at] = before[at] = state ^ state >> 29;
      }
      round < stepped ? step_through(callers[caller], 0) : callers[caller](0);
      for (int at = 0; at < COUNT(after); at++)
        trace = (trace ^ after[at] ^ words[at] ^ seen) * 1000003 + (trace >> 32);
    }
    printf("%d: %lx, lost %ld\n", caller, trace, lost);
  }
  return lost || stepped && steps < 1000;
}
