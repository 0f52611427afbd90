// A function has one address, however the program comes by it.
// A pointer past an entry cannot be told from a label or from data.
//! may-stay: with_offset
//! flags:
//! flags: -Wl,-z,pack-relative-relocs
//! flags: -Wl,--emit-relocs
//! flags: -rdynamic
#include <stdlib.h>

#include "assembly.h"
#include "common.h"

typedef long Function(long);

#define DEFINE(name, factor) LOCAL NOINLINE long name(long n) { return n & 1 ? note(n * factor) : n + factor; }
DEFINE(in_data, 2)
DEFINE(in_code, 3)
DEFINE(in_relative_table, 4)
DEFINE(in_packed_data, 5)
DEFINE(with_offset, 6)

Function *volatile writable[] = {in_data, in_relative_table};
Function *const constant[] = {in_data, in_relative_table};
volatile struct __attribute__((packed)) { char tag; Function *function; } packed = {1, in_packed_data};
const char *volatile tagged = (const char *)with_offset + 1;

// Like a relative vtable, this leaves no relocation behind.
ASSEMBLY(R"(
.pushsection .rodata
.p2align 2
.globl self_relative
.hidden self_relative
self_relative: .long in_relative_table - .
.popsection
)");
LOCAL extern const int self_relative;

NOINLINE Function *pick(int which) { return which ? in_code : in_data; }

static int descending(const void *a, const void *b) {
  long left = *(const long *)a, right = *(const long *)b;
  return left > right ? -1 : left < right;
}

__attribute__((constructor)) static void before_main(void) { writable[0](1); }
static void after_main(void) { SHOW(in_code(1)); }

int main(void) {
  atexit(after_main);
  Function *relative = (Function *)((char *)OPAQUE(&self_relative) + self_relative);
  SWEEP(0, 7, writable[i & 1](i / 2) + constant[i & 1](i) + pick(i & 2)(i) + relative(i) + packed.function(i));
  SHOW(writable[0] == pick(OPAQUE(0)));
  SHOW(OPAQUE(constant)[0] == in_data);
  SHOW(pick(OPAQUE(1)) == in_code);
  SHOW(relative == writable[1]);
  SHOW(relative == in_relative_table);
  SHOW(packed.function == in_packed_data);
  SHOW(tagged - (const char *)OPAQUE(with_offset));

  long values[] = {3, 9, 1, 7, 5};
  qsort(values, COUNT(values), sizeof *values, descending);
  SWEEP(0, 4, values[i]);
}
