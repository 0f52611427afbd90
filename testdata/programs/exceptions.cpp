// Throwing, catching and cleaning up. Random clusters put the pads in several parts and at offset 0.
//! flags:
//! flags: -fcf-protection=full -fno-omit-frame-pointer
#include "common.h"

struct Guard {
  long id;
  NOINLINE ~Guard() { note(id); }
};
struct Base {
  long code;
  Base(long code) : code(code) {}
  virtual ~Base() { note(code); }
  virtual long kind() const { return 1; }
};
struct Derived : Base {
  using Base::Base;
  long kind() const override { return 2; }
};

NOINLINE long thrower(long key) {
  Guard guard{key};
  switch (key % 8) {
  case 0: throw int(key);
  case 1: throw Base(key);
  case 2: throw Derived(key);
  case 3: throw "text";
  case 4: throw 0.5;
  case 5: return note(key);
  }
  return key;
}

NOINLINE long by_type(long key) {
  Guard outer{1};
  try {
    Guard inner{2};
    return thrower(key) + thrower(key + 1);
  } catch (const Derived &error) {
    return error.code;
  } catch (const Base &error) {
    return error.kind() + thrower(key + 4);
  } catch (int value) {
    if (value & 8)
      throw;
    return -value;
  }
}

// Values in saved registers must be intact at the pad.
NOINLINE long in_a_loop(long rounds) {
  long a = note(1), b = note(2), c = note(3), d = note(4);
  for (long i = 0; i < rounds; i++) {
    try {
      a += by_type(i);
    } catch (const char *text) {
      b += text[1];
      continue;
    } catch (...) {
      try {
        c ^= thrower(i + 3);
      } catch (...) {
        d++;
      }
    }
    d += a ^ c;
  }
  return a + b * 3 + c * 5 + d * 7;
}

struct Member {
  Guard guard;
  Member() : guard{thrower(5 + made++ / 3 % 4)} {}
  static inline long made;
};

NOINLINE long half_built(long count) try {
  delete[] new Member[count];
  return 0;
} catch (int value) {
  return value;
}

NOINLINE long recurse(long depth) {
  Guard guard{depth};
  char *scratch = (char *)__builtin_alloca(depth + 1);
  *OPAQUE(scratch) = depth;
  return depth ? recurse(depth - 1) + *scratch : thrower(2);
}

NOINLINE long first_use(long key) {
  static long value = thrower(key);
  return value;
}

template <class Body> NOINLINE long attempt(Body body) {
  try {
    return body();
  } catch (const Base &error) {
    return error.kind();
  } catch (...) {
    return -1;
  }
}

int main() {
  SWEEP(0, 17, attempt([=] { return by_type(i); }));
  SWEEP(0, 20, in_a_loop(i));
  SWEEP(0, 7, half_built(i));
  SWEEP(0, 9, attempt([=] { return recurse(i); }));
  SWEEP(0, 9, attempt([=] { return first_use(i); }));
}
