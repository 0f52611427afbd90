// The personality routine for C in LLVM's runtime takes no base for landing pads.
//! compilers: map clang
//! modes: pie fixed
//! flags: -fexceptions --rtlib=compiler-rt --unwindlib=libgcc
//! flags: -fexceptions --rtlib=compiler-rt --unwindlib=libgcc -fcf-protection
#include <pthread.h>

#include "common.h"

NOINLINE void close_level(long *depth) { note(*depth); }

NOINLINE void climb(long depth) {
  long outer __attribute__((cleanup(close_level))) = depth;
  if (depth == 0)
    pthread_exit(0);
  if (depth % 3 == 0) {
    long inner __attribute__((cleanup(close_level))) = -depth;
    climb(depth - 1);
  } else {
    climb(depth / 2);
  }
  note(1000);
}

NOINLINE void *run_climb(void *depth) {
  climb((long)depth);
  return 0;
}

int main(void) {
  for (long depth = 0; depth < 10; depth++) {
    pthread_t thread;
    pthread_create(&thread, 0, run_climb, (void *)depth);
    pthread_join(thread, 0);
    SHOW(depth);
  }
}
