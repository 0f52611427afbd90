// A pointer to a member function is added to a vtable's address only if its low bit is set, so
// nothing here reads code.
#include "common.h"

struct Counter {
  long total = 0;
  NOINLINE long add(long n) { return total += n & 1 ? note(n) : n; }
  NOINLINE virtual long scale(long n) { return total *= n & 2 ? note(n) | 1 : 3; }
};

NOINLINE long apply(Counter &counter, long (Counter::*step)(long), long n) { return (counter.*step)(n); }

int main() {
  Counter counter;
  SWEEP(0, 5, apply(counter, &Counter::add, i) + apply(counter, &Counter::scale, i));
}
