// Enters `host` in the middle, by an address that no tool can see, so its old body runs even once it has moved.
#include <stdio.h>

__asm__(R"(
.text
.type host, @function
host:
  .cfi_startproc
  mov $1000, %edi
  add $1000, %edi
  lea 1(%rdi), %eax
  ret
  .cfi_endproc
.size host, . - host
.set before_host, host - 100
)");
extern const char before_host[] __attribute__((visibility("hidden")));

int main(void) {
  volatile long distance = 100 + 11;
  int (*middle)(int) = (int (*)(int))(before_host + distance);
  printf("%d\n", middle(41));
}
