// A small program to try restitch on: it finds the longest Collatz chain below a limit.
// It uses no C library, so the committed build runs on any x86-64 Linux.
#define NOINLINE __attribute__((noinline))

NOINLINE static void print(const char *text) {
  long length = 0, result = 1;
  while (text[length])
    length++;
  __asm__ volatile("syscall" : "+a"(result) : "D"(1), "S"(text), "d"(length) : "rcx", "r11", "memory");
}

NOINLINE static void print_number(unsigned long number) {
  char digits[24], *first = digits + sizeof digits;
  *--first = 0;
  do
    *--first = '0' + number % 10;
  while (number /= 10);
  print(first);
}

static volatile unsigned long rises, falls;

NOINLINE static unsigned long chain_length(unsigned long number) {
  unsigned long length = 1;
  for (; number != 1; length++) {
    if (number % 2 == 0) {
      falls++;
      number /= 2;
    } else if (number >> 62) {
      print("the chain overflows\n");
      return 0;
    } else {
      number = 3 * number + 1;
      rises += 1;
    }
  }
  return length;
}

__attribute__((force_align_arg_pointer)) void _start(void) {
  unsigned long best = 1, longest = 1;
  for (unsigned long start = 2; start < 100000; start++) {
    unsigned long length = chain_length(start);
    if (length > longest)
      best = start, longest = length;
  }
  print("the longest chain starts at ");
  print_number(best);
  print(" and has ");
  print_number(longest);
  print(" numbers\n");
  __asm__ volatile("syscall" : : "a"(60), "D"(0));
  __builtin_unreachable();
}
