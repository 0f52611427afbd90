// These checks read a signature that lies just before the function that a pointer names.
//! compilers: map clang
//! flags: -fsanitize=function -fsanitize-trap=function
//! flags: -fsanitize=kcfi
//! may-stay: __cfi_*
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

NOINLINE static long right_type(long n) { return n & 1 ? note(n) : n + 1; }
NOINLINE static int wrong_type(char *text, int n) { return 3; }

long (*volatile pointers[])(long) = {right_type, (long (*)(long))wrong_type};

// A check that still works stops the wrong call.
NOINLINE static long is_stopped(long which) {
  int status;
  if (fork() == 0)
    _exit(pointers[which](0));
  wait(&status);
  return WIFSIGNALED(status);
}

int main(void) {
  SWEEP(0, 5, pointers[0](i) + OPAQUE(right_type)(i));
  return is_stopped(0) || !is_stopped(1);
}
