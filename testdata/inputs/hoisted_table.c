// Reads a function through a table whose address was put in a register hundreds of instructions earlier.
#include <stdio.h>

__attribute__((noinline)) static int by_table(int n) { return n & 1 ? printf("odd\n") : n * 3; }
static int (*volatile table[])(int) = {by_table, by_table};

int main(int count, char **arguments) {
  __auto_type base = table;
  __asm__ volatile(".rept 600\n test %%eax, %%eax\n .endr" : "+r"(base) : : "cc");
  printf("%d %x\n", by_table(count), *(const int *)base[count & 1]);
}
