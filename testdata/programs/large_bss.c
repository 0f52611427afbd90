// New segments go above a gigabyte of zeroes, which must neither enter the file nor overlap them.
//! levels: -O2
#include <stdlib.h>

#include "common.h"

static char zeroes[1 << 30];

NOINLINE long touch(long page) { return page & 1 ? zeroes[page << 12]++ : zeroes[sizeof zeroes - 1 - page]++; }

int main(void) {
  SWEEP(0, 40, touch(i % 7));
  // The heap starts after the last segment.
  SWEEP(0, 40, *(char *)OPAQUE(calloc(1, 10000)));
}
