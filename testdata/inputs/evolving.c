// A program in two releases. With -DNEXT, `score` gains a test and `retired` is gone.
#include <stdio.h>
#define NOINLINE __attribute__((noinline))

static volatile unsigned rare, common, odd, limit = 1u << 30;

NOINLINE static unsigned score(unsigned number) {
#ifdef NEXT
  if (number > limit) {
    puts("too large");
    return 0;
  }
#endif
  unsigned sum = 0;
  for (; number; number /= 3) {
    if (__builtin_expect(number % 97 == 0, 1))
      sum += rare++;
    else if (__builtin_expect(number % 11 != 0, 0))
      sum ^= common += 7;
    else
      sum -= odd *= 5;
  }
  return sum;
}

NOINLINE static unsigned steady(unsigned number) {
  if (__builtin_expect(number % 13 == 0, 1))
    return rare += 3;
  if (__builtin_expect(number % 7 == 0, 1))
    return odd ^= number;
  return common - number;
}

#ifndef NEXT
NOINLINE static unsigned retired(unsigned number) {
  for (unsigned round = 0; round < limit >> 27; round++)
    common += number;
  return number;
}
#else
#define retired(number) (number)
#endif

int main(void) {
  unsigned total = 0;
  for (unsigned number = 1; number < limit >> 16; number++)
    total += score(number) + steady(retired(number));
  printf("%u\n", total);
}
