// Jump tables as compilers write them.
//! tables: dense nested in_a_loop under_pressure unchecked masked narrow to_other_functions
//! flags:
//! flags: -fcf-protection=full
#include "common.h"

#define CASES(base, value)                                  \
  case base + 0: value += note(3); break;                   \
  case base + 1: value ^= note(value); /* falls through */  \
  case base + 2: value -= note(5) * 3; break;               \
  case base + 3: value = note(value + 1) >> 1; break;       \
  case base + 4: note(7); note(value); break;               \
  case base + 5: value *= note(11) | 1; break;              \
  case base + 6: value = ~note(-value); break;              \
  case base + 7: value += note(value & 12) & 3; break;

NOINLINE long dense(int key, unsigned long value) {
  switch (key) {
    CASES(-3, value)
    CASES(7, value)
  default: value = 0;
  }
  return value;
}

// The tables of one function lie side by side.
NOINLINE long nested(int outer, long inner, unsigned long value) {
  switch (outer) {
    CASES(0, value)
  case 8:
    switch (inner) { CASES(0, value) }
    break;
  case 9:
    switch (inner) { CASES(2, value) }
    note(1);
  }
  return value;
}

// The base is loaded before the loop, far from the jump.
NOINLINE long in_a_loop(const unsigned char *code, unsigned long value) {
  for (;;) {
    switch (*code++) {
      CASES(1, value)
    case 0: return value;
    case 9: code += value & 1; break;
    }
  }
}

// Every register is taken, so the base is spilled or loaded again.
NOINLINE long under_pressure(int rounds, unsigned long a) {
  unsigned long b = note(1), c = note(2), d = note(3), e = note(4), f = note(5), g = note(6);
  for (int round = 0; round < rounds; round++) {
    switch (OPAQUE(round % 10)) {
      CASES(0, a)
    case 8: b += note(c), d ^= note(e), f -= note(g); break;
    }
    b += a, c ^= b, d += c, e ^= d, f += e, g ^= f;
  }
  return a + b + c + d + e + f + g;
}

// No bounds check, and the holes point at an empty block that may be the function's end.
NOINLINE long unchecked(int key, unsigned long value) {
  switch (key) {
    CASES(0, value)
    CASES(10, value)
  default: __builtin_unreachable();
  }
  return value;
}

NOINLINE long masked(unsigned long value) {
  switch (value >> 2 & 7) { CASES(0, value) }
  return value;
}

// The bounds check may read memory, and fewer bits than the index has.
NOINLINE long narrow(const signed char *key, unsigned long value) {
  switch (*key) { CASES(0, value) CASES(8, value) }
  return value;
}

NOINLINE long to_other_functions(int key) {
  switch (key) {
  case 0: return masked(4);
  case 1: return dense(8, 1);
  case 2: return note(key);
  case 3: return unchecked(11, 2);
  case 4: return nested(8, 3, 9);
  case 5: return under_pressure(3, 1);
  case 6: return masked(OPAQUE(28));
  }
  return -1;
}

int main(void) {
  static const unsigned char code[] = {1, 2, 3, 9, 4, 5, 200, 6, 7, 9, 8, 4, 1, 0, 0};
  SWEEP(-6, 18, dense(i, i * 5));
  SWEEP(0, 143, nested(i / 12, i % 12, i));
  SWEEP(0, 12, in_a_loop(code + i, i));
  SWEEP(0, 25, under_pressure(i, i));
  SWEEP(0, 15, unchecked(i < 8 ? i : i + 2, i));
  SWEEP(0, 40, masked(i));
  SWEEP(-2, 18, narrow(&(signed char){i}, i));
  SWEEP(-1, 8, to_other_functions(i));
}
