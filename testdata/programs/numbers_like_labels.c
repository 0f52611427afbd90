// In a large fixed-address program, some constant equals a switch's label by chance. It must not change.
//! levels: -O2
//! modes: fixed static
//! skipped: meets_a_word meets_an_immediate because label
#include "assembly.h"
#include "common.h"

LOCAL long meets_a_word(long), meets_an_immediate(long), meets_nothing(long), immediate(void);
LOCAL extern const long word;

ASSEMBLY(R"(
.macro dispatcher name
function \name
  jmp *\name\()_table(,%rdi,8)
  answer .L\name\()_zero, 7
  answer .L\name\()_one, 9
finish \name
.pushsection .rodata
.p2align 3
\name\()_table:
  .quad .L\name\()_zero, .L\name\()_one, -1
.popsection
.endm

dispatcher meets_a_word
dispatcher meets_an_immediate
dispatcher meets_nothing

function immediate
  mov $.Lmeets_an_immediate_one, %eax
  ret
finish immediate

.pushsection .data
.p2align 3
.globl word
word:
  .quad .Lmeets_a_word_one
.popsection
)");

int main(void) {
  printf("%lx %lx\n", word, immediate());
  SWEEP(0, 1, meets_a_word(i) + meets_an_immediate(i) * meets_nothing(i));
}
