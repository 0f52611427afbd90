// USDT probes at an entry, in a leaf, before an aligned loop, at a join and in a cold fragment.
#include <stdio.h>

__asm__(".pushsection .stapsdt.base, \"a\"; .Lprobe_base: .byte 0; .popsection");

#define PROBE(name, value)                                       \
  __asm__ volatile("1: nop\n"                                    \
                   ".pushsection .note.stapsdt, " FLAGS ", @note\n" \
                   ".balign 4\n"                                 \
                   ".long 8, 3f - 2f, 3\n"                       \
                   ".asciz \"stapsdt\"\n"                        \
                   "2: .quad 1b, .Lprobe_base, 0\n"              \
                   ".asciz \"test\", \"" name "\", \"-8@%0\"\n"  \
                   "3: .balign 4\n"                              \
                   ".popsection" ::"r"((long)(value)))

#ifdef LOADED_NOTES
#define FLAGS "\"a\""
#else
#define FLAGS "\"\""
#endif

volatile long sink;

__attribute__((noinline)) long at_entry(long n) {
  PROBE("entry", n);
  printf("%ld\n", n);
  return n + 1;
}

__attribute__((noinline)) long in_leaf(long n) {
  sink = n;
  PROBE("leaf", n);
  return n * 3;
}

__attribute__((noinline, cold)) void rarely(long n) { sink = n; }

__attribute__((noinline)) long branching(long n) {
  if (n & 1)
    n = at_entry(n);
  else
    n = in_leaf(n);
  PROBE("join", n);
  if (n % 5 == 0) {
    rarely(n);
    PROBE("cold", n);
  }
  return n;
}

__attribute__((noinline)) void like_padding(long n) {
  __asm__ volatile(".balign 16\n.fill 15, 1, 0x90");
  PROBE("padding", n);
  __asm__ volatile("4: dec %0\njg 4b" : "+r"(n));
}

int main(void) {
  for (long n = 0; n < 12; n++)
    like_padding(branching(n));
}
