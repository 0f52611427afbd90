// Functions that the compiler has split already, with table entries and pads that lie in the fragments.
//! levels: -O2
//! split: rare_cases rare_pads
//! gcc-flags: -freorder-blocks-and-partition
//! clang-flags: -fbasic-block-sections=all
#include "assembly.h"
#include "common.h"

NOINLINE __attribute__((cold)) long rarely(long n) { return note(-n); }

NOINLINE long rare_cases(long key) {
  long value = note(key);
  switch (key) {
  case 0: value += note(1); break;
  case 1: value = rarely(value) + 1; break;
  case 2: value ^= note(2); break;
  case 3: value -= rarely(3); if (value & 1) return rarely(4); break;
  case 4: value *= note(5) & 7; break;
  case 5: throw value;
  case 6: value += note(value) >> 1; break;
  default: value = rarely(key) * 3;
  }
  return note(value) + 1;
}

struct Guard {
  long id;
  ~Guard() { note(id); }
};

NOINLINE long rare_pads(long rounds) {
  long sum = 0;
  for (long i = 0; i < rounds; i++) {
    try {
      Guard guard{i};
      sum += rare_cases(i);
      if (i == 3)
        sum += rarely(i) + rare_cases(5);
    } catch (long value) {
      sum ^= value;
    }
  }
  return sum;
}

// Without symbols this looks like a fragment of `if_odd`, but for its personality routine.
extern "C" LOCAL NOINLINE __attribute__((used)) long only_branched_to(long key) {
  try {
    return rare_cases(key);
  } catch (long value) {
    return -value;
  }
}

extern "C" LOCAL long if_odd(long key);
ASSEMBLY(R"(
function if_odd
  test $1, %dil
  jnz only_branched_to
  mov %rdi, %rax
  ret
finish if_odd
)");

int main() { SWEEP(0, 9, rare_pads(i) + if_odd(i)); }
