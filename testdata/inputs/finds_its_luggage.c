// Prints the eight bytes at the file offset that its argument gives, and the file's last eight.
#include <stdio.h>
#include <stdlib.h>

static void show(FILE *file, long offset, int origin) {
  char text[9] = "";
  fseek(file, offset, origin);
  printf("%zu %s\n", fread(text, 1, 8, file), text);
}

int main(int argc, char **argv) {
  FILE *self = fopen("/proc/self/exe", "rb");
  show(self, atol(argv[1]), SEEK_SET);
  show(self, -8, SEEK_END);
}
