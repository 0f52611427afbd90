// Tables that name instructions for a tracer or the kernel: a USDT probe and a restartable sequence.
//! skipped: with_sequence because table
#include "common.h"

__asm__(".pushsection .stapsdt.base, \"a\"; .Lprobe_base: .byte 0; .popsection");

NOINLINE long with_probe(long n) {
  if (n & 1)
    __asm__ volatile(R"(
    1:nop
      .pushsection .note.stapsdt, "", @note
      .balign 4
      .long 8, 3f - 2f, 3
      .asciz "stapsdt"
    2:.quad 1b, .Lprobe_base, 0
      .asciz "test", "odd", ""
    3:.balign 4
      .popsection)" ::);
  return note(n) + 1;
}

// The descriptor gives the start, the length and where to go if the thread is interrupted.
NOINLINE long with_sequence(long n) {
  static long counter;
  __asm__ volatile(R"(
      .pushsection __rseq_cs, "aw"
      .balign 32
      .long 0, 0
      .quad 1f, 2f - 1f, 3f
      .popsection
    1:add %1, %0
    2:jmp 4f
      .byte 0x0f, 0xb9, 0x3d
      .long 0x53053053
    3:jmp 1b
    4:)" : "+m"(counter) : "r"(n) : "cc");
  return note(counter) + 1;
}

int main(void) { SWEEP(0, 5, with_probe(i) + with_sequence(i)); }
