// With -fnon-call-exceptions, call-site entries cover loads and divisions as well as calls.
//! compilers: gcc
//! flags: -fnon-call-exceptions
#include <signal.h>

#include "common.h"

struct Guard {
  long id;
  ~Guard() { note(id); }
};

static void on_fault(int number) { throw number; }

NOINLINE long risky(volatile long *pointer, long divisor) {
  Guard outer{1};
  long value = 100;
  try {
    if (divisor < 2)
      value /= divisor;
    Guard inner{2};
    value += *pointer;
  } catch (int number) {
    value = -number;
  }
  return value;
}

int main() {
  struct sigaction action = {};
  action.sa_handler = on_fault;
  action.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &action, 0);
  sigaction(SIGFPE, &action, 0);
  long present = 5;
  SWEEP(0, 7, risky(i & 1 ? &present : 0, i / 2));
}
