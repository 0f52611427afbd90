// Needs no library, so it links for any target.

void _start(void) {
  for (;;)
    __asm__ volatile("");
}
