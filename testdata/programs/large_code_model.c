// The large model finds the GOT from the address of the code, and functions from the GOT.
//! modes: pie fixed shared
//! flags: -mcmodel=large -fno-optimize-sibling-calls
#include "common.h"

static const long primes[] = {2, 3, 5, 7};

NOINLINE static long leaf(long n) { return n & 4 ? primes[n & 3] : n; }
NOINLINE static long callback(long n) { return n & 1 ? note(n) : leaf(n); }

long (*volatile current)(long) = callback;

NOINLINE long is_unchanged(void) { return current == callback; }

int main(void) { SWEEP(0, 9, leaf(i) + current(i) + is_unchanged()); }
