// A fault in `fetch` resumes in `fetch_failed`, which returns to the caller of `fetch`.
#define _GNU_SOURCE
#include <signal.h>
#include <ucontext.h>

#include "../programs/assembly.h"
#include "../programs/common.h"

LOCAL long fetch(const long *), fetch_failed(void);

ASSEMBLY(R"(
function fetch
  mov (%rdi), %rax
  ret
finish fetch
function fetch_failed
  mov $-5, %rax
  ret
finish fetch_failed
)");

NOINLINE static void resume(greg_t *registers, long (*place)(void)) { registers[REG_RIP] = (greg_t)place; }

static void on_fault(int number, siginfo_t *information, void *context) {
  note(number);
#ifdef INDIRECT
  resume(OPAQUE(&((ucontext_t *)context)->uc_mcontext)->gregs, OPAQUE(&fetch_failed));
#else
  ((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP] = (greg_t)fetch_failed;
#endif
}

NOINLINE static long sum(long bad) {
  static const long words[8] = {1, 2, 3};
  long total = 0;
  for (long at = 0; at < 100000; at++)
    total += fetch(at == bad ? 0 : words + at % 8);
  return total;
}

int main(int count, char **arguments) {
#ifdef INDIRECT
  static const
#endif
  struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
  sigaction(SIGSEGV, &action, 0);
  SHOW(sum(count > 1 ? 77 : -1));
}
