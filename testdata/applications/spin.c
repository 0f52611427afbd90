// Takes a time in proportion to ROUNDS.
int main(void) {
  unsigned long state = 1;
  for (long step = 0; step < ROUNDS * 300000L; step++) {
    state = state * 6364136223846793005 + 1;
    __asm__ volatile("" : "+r"(state));
  }
}
