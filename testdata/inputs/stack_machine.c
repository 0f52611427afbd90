// A workload worth laying out: an interpreter, a test that repeats an earlier one, an indirect call and
// code that never runs. The optional argument is the number of rounds. With -DLIBRARY there is no main.
#include <stdio.h>
#include <stdlib.h>

#define NOINLINE __attribute__((noinline))

long run(long rounds);

#ifndef DRIVER
enum { PUSH, ADD, MIX, CLASSIFY, CALL, LOOP, REPORT };

static volatile long odd, even, seen;

NOINLINE static long classify(long value) {
  volatile long low_bit = value & 1;
  if (low_bit)
    odd += value;
  else
    even ^= value, seen--;
  seen++;
  if (low_bit)
    return odd += 3, value / 3;
  return even += 5, value + 7;
}

NOINLINE static long halve(long value) { return value / 2; }
static long (*volatile callback)(long) = halve;

static volatile unsigned char code[] = {PUSH, MIX, CLASSIFY, ADD, PUSH, CALL, ADD, MIX, LOOP, REPORT};

long run(long rounds) {
  unsigned long stack[4] = {1}, *top = stack;
  for (int at = 0;; at++) {
    switch (code[at]) {
    case PUSH: top[1] = *top + rounds, top++; break;
    case ADD: top[-1] += *top, top--; break;
    case MIX: *top = (*top * 6364136223846793005 + 1) >> 33; break;
    case CLASSIFY: *top = classify(*top); break;
    case CALL: *top = callback(*top); break;
    case LOOP:
      if (--rounds == 0)
        return *top;
      at = -1;
      break;
    default: fprintf(stderr, "stopped at %d with %lu, %ld and %ld\n", at, *top, odd, even); break;
    }
  }
}
#endif

#ifndef LIBRARY
int main(int argc, char **argv) { printf("%ld\n", run(argc > 1 ? atol(argv[1]) : 1000)); }
#endif
