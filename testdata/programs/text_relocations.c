// The loader writes into this function's code, and would not write into a copy.
//! compilers: clang gcc
//! levels: -O2
//! modes: pie shared
//! flags: -Wl,-z,notext
//! skipped: relocated because relocation
#include "assembly.h"
#include "common.h"

LOCAL long relocated(long);
LOCAL long values[] = {11, 22};

ASSEMBLY(R"(
function relocated
  movabs $values, %rax
  test %rdi, %rdi
  jz 1f
  add $8, %rax
1:mov (%rax), %rax
  ret
finish relocated
)");

int main(void) { SWEEP(0, 1, relocated(i)); }
