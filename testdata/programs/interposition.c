// A program and its library, both rewritten, agree on which function and which variable a name means.
//! library: interposition_library.c
//! modes: pie fixed
//! flags:
//! flags: -fno-plt -Wl,-z,now
//! flags: -Wl,--emit-relocs
//! flags: -Wl,-z,pack-relative-relocs -Wl,--hash-style=both
#define _GNU_SOURCE
#include <dlfcn.h>

#include "common.h"

typedef long Function(long);
Function in_library, call_overridden, *library_view_of(int);
extern Function *library_table[2];
extern long copied_counter;

// Takes the place of the library's own.
NOINLINE long overridden(long n) { return n > 2 ? note(n) : -n; }

int main(void) {
  SWEEP(0, 5, call_overridden(i) + in_library(i) + copied_counter++);
  SHOW(library_view_of(0) == in_library);
  SHOW(library_view_of(1) == overridden);
  SHOW(library_table[0] == in_library);
  SHOW(library_table[1] == overridden);
  SHOW(dlsym(RTLD_DEFAULT, "in_library") == (void *)in_library);
  SHOW(dlsym(RTLD_DEFAULT, "overridden") == (void *)overridden);

  Function *hidden_by_ours = (Function *)dlsym(RTLD_NEXT, "overridden");
  SHOW(hidden_by_ours != overridden);
  SWEEP(0, 5, hidden_by_ours(i));

  Dl_info found;
  if (dladdr((void *)hidden_by_ours, &found))
    printf("%s at its start: %d\n", found.dli_sname, found.dli_saddr == (void *)hidden_by_ours);
}
