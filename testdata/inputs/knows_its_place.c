// Prints where one of its functions lies, which it learns from the C library's unwinder.
#include <execinfo.h>
#include <stdio.h>

static void *frames[2];

__attribute__((noinline)) long whereabouts(void) {
  backtrace(frames, 2);
  return (char *)frames[0] - (char *)frames;
}

#define MIXER(name, factor)                                                                        \
  __attribute__((noinline)) unsigned long name(unsigned long state) {                              \
    for (int round = 0; round < 1000; round++)                                                     \
      state = state % 7 ? state * factor + 1 : state / 3 + round;                                  \
    return state;                                                                                  \
  }
MIXER(stir, 31)
MIXER(shake, 37)
MIXER(whisk, 41)

int main(int argc, char **argv) {
  printf("%lu\n", whisk(shake(stir(argc))));
  if (argc > 1)
    printf("%ld\n", whereabouts());
}
