// Spends its time in one function, and has a .bss that would cover the start of the new code.
char zeroes[300000];

__attribute__((noinline)) long busy(long rounds) {
  long sum = 0;
  for (long i = 0; i < rounds; i++) sum += ++((volatile char *)zeroes)[i & 1023];
  return sum;
}

int main(void) { return busy(100000000) == 1; }
