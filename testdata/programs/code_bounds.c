// Return addresses and pointers are held against the ends of a section, of two labels and of all code.
//! modes: pie fixed static static-pie
//! gcc-flags: -fno-toplevel-reorder
//! skipped: in_section also_in_section between_labels because bounds
//! may-stay: main hashed
#include "assembly.h"
#include "common.h"

LOCAL extern const char __start_privileged[], __stop_privileged[], low[], high[], from[], to[];
LOCAL long between_labels(long), hashed(long);

LOCAL NOINLINE long whence(long n) {
  const char *caller = __builtin_return_address(0);
  return n * 4 + (__start_privileged <= caller && caller < __stop_privileged) * 2 + (low <= caller && caller < high);
}

__attribute__((noinline, section("privileged"))) long in_section(long n) { return note(whence(n)) + 1; }
__attribute__((noinline, section("privileged"))) long also_in_section(long n) { return n & 1 ? whence(n) + 2 : 0; }

ASSEMBLY(R"(
.globl low, high, from, to
.hidden low, high, from, to
.p2align 4
low:
function between_labels
  save %rbx
  call whence
  restore %rbx
  ret
finish between_labels
high:
  int3

.p2align 4
  int3
from:
function hashed
  save %rbx
  call whence
  restore %rbx
  ret
finish hashed
to:
  int3
)");

NOINLINE long outside(long n) { return note(whence(n)) - 1; }

NOINLINE static long checksum(const char *start, const char *end) {
  while (start != end)
    note(*start++);
  return 0;
}

int main(void) {
  SWEEP(0, 3, in_section(i) + also_in_section(i) + between_labels(i) + outside(i) + hashed(i));
  SHOW(checksum(OPAQUE(from), OPAQUE(to)));
}
