// Calls that return twice, or somewhere else.
//! may-stay: by_builtin
#include <setjmp.h>
#include <signal.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

#include "common.h"

static sigjmp_buf target;
static void *builtin_target[5];

NOINLINE long dive(long depth) {
  if (depth == 0)
    siglongjmp(target, 1 + (trace & 3));
  if (depth == 5)
    raise(SIGUSR1);
  return depth > 7 ? depth : note(dive(depth - 1));
}

static void on_signal(int number) { siglongjmp(target, 9); }

NOINLINE long by_library(long depth) {
  volatile long tries = 0;
  switch (sigsetjmp(target, 1)) {
  case 0: break;
  case 9: return -9;
  default: note(tries);
  }
  return tries++ < 3 ? dive(depth) : tries;
}

NOINLINE void leave_by_builtin(long key) {
  if (key & 1)
    __builtin_longjmp(builtin_target, 1);
}

NOINLINE long by_builtin(long key) {
  if (__builtin_setjmp(builtin_target))
    return note(1);
  leave_by_builtin(key);
  return note(2);
}

static ucontext_t outer, inner;

static void generator(void) {
  for (long i = 0;; i++) {
    note(i & 1 ? i : -i);
    swapcontext(&inner, &outer);
  }
}

NOINLINE long by_vfork(long key) {
  int status;
  if (vfork() == 0)
    _exit(key);
  wait(&status);
  return status;
}

int main(void) {
  signal(SIGUSR1, on_signal);
  SWEEP(0, 9, by_library(i));
  SWEEP(0, 3, by_builtin(i));
  SWEEP(0, 1, by_vfork(i));

  static char stack[1 << 16];
  getcontext(&inner);
  inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack};
  makecontext(&inner, generator, 0);
  SWEEP(0, 4, swapcontext(&outer, &inner));
}
