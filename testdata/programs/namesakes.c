// One function with several names, several with one name, and functions that the linker folds or drops.
//! with: namesakes_other.c
//! linkers: lld mold
//! flags: -g
//! flags: -g -ffunction-sections -Wl,--icf=all
//! flags: -g -ffunction-sections -Wl,--gc-sections
//! flags: -ffunction-sections -Wl,--icf=all -Wl,--gc-sections
#include "common.h"

long other_unit(long);

NOINLINE static long helper(long n) { return n & 1 ? note(n) + 1 : n * 3; }

NOINLINE long original(long n) { return n > 2 ? helper(n) - 4 : note(-n); }
long strong_alias(long) __attribute__((alias("original")));
long weak_alias(long) __attribute__((weak, alias("original")));

// other_twin is the same, byte for byte.
NOINLINE long twin(long n) { return n % 3 ? n * 7 : OPAQUE(n) - 9; }
long other_twin(long);

long never_called(long n) { return n ? helper(n) + note(n) : 1; }

int main(void) {
  SWEEP(0, 5, original(i) + strong_alias(i + 1) + weak_alias(i + 2));
  SWEEP(0, 9, helper(i) + other_unit(i));
  SWEEP(0, 5, twin(i) + other_twin(i + 1));
  SHOW(OPAQUE(original) == OPAQUE(weak_alias));
  SHOW(OPAQUE(twin) == OPAQUE(other_twin));
}
