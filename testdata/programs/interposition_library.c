// The library of interposition.c.
#include "common.h"

typedef long Function(long);
long copied_counter = 40;

NOINLINE long overridden(long n) { return n & 1 ? note(n) + 500 : 600; }
NOINLINE long in_library(long n) { return n < 3 ? copied_counter += n : note(copied_counter); }
long call_overridden(long n) { return n ? overridden(n) + 1 : overridden(9); }

Function *library_table[] = {in_library, overridden};
Function *library_view_of(int which) { return which ? overridden : in_library; }

__attribute__((constructor)) static void on_load(void) { puts(copied_counter == 40 ? "loaded" : "loaded late"); }
__attribute__((destructor)) static void on_unload(void) { printf("unloaded at %ld\n", copied_counter); }
