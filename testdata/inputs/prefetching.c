// With OWN, `early` has a prefetch of its own, aimed behind the first call of `late`.
#include <stdio.h>

#ifdef OWN
#define PREFETCH __asm__ volatile("prefetchit1 __llvm_prefetch_target_late_0_1(%rip)")
#define TARGET __asm__ volatile(".globl __llvm_prefetch_target_late_0_1\n__llvm_prefetch_target_late_0_1:")
#else
#define PREFETCH
#define TARGET
#endif

__attribute__((noinline)) int late(int value) {
  puts("one");
  TARGET;
  return printf("two %d\n", value) + 1;
}

__attribute__((noinline)) int early(int value) {
  puts("zero");
  PREFETCH;
  return value + 1;
}

int main(int count, char **arguments) { return late(early(count)) < 0; }
