// Functions of three bytes, whose entry patches reach into the padding, between longer ones.
#include <stdio.h>

static volatile unsigned total;

#define PAIR(n)                                                                                    \
  __attribute__((noinline)) _Bool tiny_##n(void) { return 1; }                                     \
  __attribute__((noinline)) void long_##n(_Bool (*tiny)(void)) {                                   \
    for (int round = 0; round < 3; round++) total = total * 31 + n + tiny();                       \
  }
#define CALL(n) long_##n(tiny_##n);
#define FOUR(each, n) each(n##0) each(n##1) each(n##2) each(n##3)
#define SIXTEEN(each, n) FOUR(each, n##0) FOUR(each, n##1) FOUR(each, n##2) FOUR(each, n##3)
#define ALL(each) SIXTEEN(each, 1) SIXTEEN(each, 2) SIXTEEN(each, 3) SIXTEEN(each, 4)

ALL(PAIR)

int main(void) {
  ALL(CALL)
  printf("%u\n", total);
}
