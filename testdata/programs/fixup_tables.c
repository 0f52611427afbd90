// A signal handler looks up the faulting instruction in tables that the program keeps.
//! skipped: in_own_section in_constants in_variables
#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <ucontext.h>

#include "assembly.h"
#include "common.h"

LOCAL long in_own_section(long *), in_constants(long *), in_variables(long *);

ASSEMBLY(R"(
.macro load name
function \name
  mov $-1, %rax
  test %rdi, %rdi
  js .Lresume_\name
.Lfault_\name:
  mov (%rdi), %rax
.Lresume_\name:
  inc %rax
  ret
finish \name
.endm
load in_own_section
load in_constants
load in_variables

.globl own, constants, variables
.hidden own, constants, variables
.pushsection recoveries, "a"
.p2align 2
own: .long .Lfault_in_own_section - ., .Lresume_in_own_section - ., 77
.popsection
.pushsection .rodata
.p2align 2
constants: .long .Lfault_in_constants - constants, .Lresume_in_constants - constants
.popsection
.pushsection .data
.p2align 3
variables: .quad .Lfault_in_variables, .Lresume_in_variables
.popsection
)");
LOCAL extern const int own[], constants[];
LOCAL extern greg_t variables[];

static void recover(int signal, siginfo_t *info, void *context) {
  greg_t *at = &((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP];
  if (*at == (greg_t)&own[0] + own[0])
    *at = (greg_t)&own[1] + own[1];
  else if (*at == (greg_t)constants + constants[0])
    *at = (greg_t)constants + constants[1];
  else if (*at == variables[0])
    *at = variables[1];
  else
    _Exit(3);
}

int main(void) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, 0);
  long value = 41, *places[] = {&value, 0};
  SWEEP(0, 1, in_own_section(places[i]) + in_constants(places[i]) * 3 + in_variables(places[i]) * 5);
}
