// An interpreter whose training never meets two of its opcodes. Each argument adds both to the start.
#include <stdio.h>

__attribute__((noinline)) long other(long value) {
  __asm__ volatile("" ::: "rbx", "r12", "r13", "r14", "r15", "memory");
  return value * 7;
}

__attribute__((noinline)) long interpret(const unsigned char *code, long rounds) {
  long value = 1;
  for (const unsigned char *loop = code;;)
    switch (*code++) {
    case 0: loop = code; break;
    case 1: value += rounds * 3; break;
    case 2: value ^= value >> 5; break;
    case 3: value = value * 33 % 1000003; break;
    case 4: value = other(value) + printf("rare\n"); break;
    case 5: value -= other(rounds) / 9; break;
    case 6:
      if (--rounds == 0)
        return value;
      code = loop;
      break;
    default: __builtin_unreachable();
    }
}

int main(int count, char **arguments) {
  static const unsigned char code[] = {4, 5, 0, 1, 2, 3, 2, 6};
  printf("%ld\n", interpret(code + (count > 1 ? 0 : 2), 300000));
}
