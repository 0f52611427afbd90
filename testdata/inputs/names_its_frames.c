/* Prints the names that the loader has for its frames, and looks its own functions up. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#define KEEP __attribute__((noipa))

KEEP void name_caller(void) {
  Dl_info info;
  int is_known = dladdr(__builtin_return_address(0), &info) && info.dli_sname;
  printf("%s ", is_known ? info.dli_sname : "?");
}

#define BRANCHES(name)                                                                                                 \
  KEEP int name(int x) {                                                                                               \
    name_caller();                                                                                                     \
    if (x & 1) {                                                                                                       \
      name_caller();                                                                                                   \
      puts("odd");                                                                                                     \
    }                                                                                                                  \
    if (x & 2) {                                                                                                       \
      puts("large");                                                                                                   \
      name_caller();                                                                                                   \
    }                                                                                                                  \
    return x + __LINE__;                                                                                               \
  }

BRANCHES(follows)
BRANCHES(stays)
static BRANCHES(unexported)

int main(void) {
  for (int x = 0; x < 4; x++)
    printf("%d\n", follows(x) + stays(x) + unexported(x));
  /* Hashing its address makes a function keep it. */
  volatile unsigned long hash = (unsigned long)stays * 31 >> 5;
  (void)hash;
  printf("%d %d\n", dlsym(RTLD_DEFAULT, "follows") == follows, dlsym(RTLD_DEFAULT, "stays") == stays);
}
