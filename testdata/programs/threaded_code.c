// A direct-threaded interpreter that hands out its table. The table is still in %r12 at a call that
// never returns, and the block behind that call reads other data through %r12.
//! levels: -O2
#include <stdlib.h>

#include "assembly.h"
#include "common.h"

// Runs `code` on a counter, or else returns the table of handlers.
LOCAL void **interpret(void **code, long *counter);

ASSEMBLY(R"(
function interpret
  save %r12
  lea .Lhandlers(%rip), %r12
  test %rdi, %rdi
  jz .Lhand_out
  mov %rsi, %r12
  jmp *(%rdi)
.Lhand_out:
  test %rsi, %rsi
  jz .Lstop
  call abort@PLT
.Ladd:
  mov (%r12), %rax
  lea 3(%rax), %rax
  mov %rax, (%r12)
  add $8, %rdi
  jmp *(%rdi)
.Lcount:
  mov %rsi, %r12
  jmp .Ladd
.Lstop:
  mov %r12, %rax
  restore %r12
  ret
finish interpret

.pushsection .data.rel.ro, "aw"
.p2align 3
.Lhandlers:
  .quad .Lcount, .Lstop
.popsection
)");

NOINLINE long run(long steps) {
  void **handlers = interpret(NULL, NULL), *code[8];
  long counter = 0;
  for (long step = 0; step < 8; step++)
    code[step] = handlers[step >= steps];
  interpret(code, &counter);
  return counter;
}

int main(void) { SWEEP(0, 7, run(i)); }
