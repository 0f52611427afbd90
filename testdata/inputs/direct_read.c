// Reads a function's bytes where it takes their address.
#include <stdio.h>

__attribute__((noinline)) static int by_name(int n) { return n & 1 ? printf("odd\n") : n * 3; }

int main(int count, char **arguments) {
  int word = *(const volatile int *)by_name;
  printf("%d %x\n", by_name(count), word);
}
