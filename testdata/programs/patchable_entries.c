// The program patches its own function, as a live patcher or tracer does. The patch must take effect.
//! skipped: patched because table
#include <sys/mman.h>

#include "common.h"

__attribute__((noinline, patchable_function_entry(8))) static long patched(long n) { return OPAQUE(n) & 1 ? note(n) : n; }

extern unsigned char *__start___patchable_function_entries[];

int main(void) {
  SWEEP(0, 3, patched(i) + OPAQUE(patched)(i));
  unsigned char *sled = __start___patchable_function_entries[0];
  if (mprotect((void *)((long)sled & -4096), (long)sled % 4096 + 8, PROT_READ | PROT_WRITE | PROT_EXEC))
    return 1;
  // mov $77, %eax; ret
  static const unsigned char patch[] = {0xb8, 77, 0, 0, 0, 0xc3};
  for (int i = 0; i < COUNT(patch); i++)
    sled[i] = patch[i];
  SHOW(patched(OPAQUE(1)));
  return OPAQUE(patched)(1) != 77;
}
