// Label addresses as values: stored, compared, handed out and subtracted.
//! may-stay: resume direct_threaded by_difference offset_of_label
#include "common.h"

// A coroutine keeps the place at which it stopped.
NOINLINE long resume(void **place, long value) {
  if (*place == &&second)
    note(2);
  if (*place)
    goto **place;
  *place = &&first;
  return value;
first:
  *place = value & 1 ? &&second : &&third;
  return note(value);
second:
  *place = &&third;
  return note(value * 3);
third:
  *place = 0;
  return -note(value);
}

// The first call hands out the table, from which the caller builds the code.
NOINLINE long direct_threaded(const void *const *code, const void *const **handlers) {
  static const void *const table[] = {&&stop, &&increment, &&square};
  long value = 1;
  if (handlers) {
    *handlers = table;
    return 0;
  }
  goto **code++;
increment:
  value += *code == &&square ? 2 : 1;
  goto **code++;
square:
  value *= value;
  goto **code++;
stop:
  return value;
}

NOINLINE long by_difference(const unsigned char *code) {
  static const int offsets[] = {&&stop - &&stop, &&increment - &&stop, &&triple - &&stop};
  long value = 1;
  goto *(&&stop + offsets[*code++]);
increment:
  value += note(value);
  goto *(&&stop + offsets[*code++]);
triple:
  value *= 3;
  goto *(&&stop + offsets[*code++]);
stop:
  return value;
}

// The difference is made at run time, and kept between calls.
NOINLINE long offset_of_label(int key) {
  static volatile long offset;
  if (key % 3 == 0)
    offset = (char *)OPAQUE(key & 1 ? &&odd : &&even) - (char *)OPAQUE(&&base);
  goto *((char *)&&base + offset);
base: return note(1);
odd: return note(key) + 2;
even: return note(-key) * 3;
}

int main(void) {
  void *place = 0;
  SWEEP(0, 15, resume(&place, i));

  static const unsigned char steps[] = {1, 2, 1, 1, 2, 0};
  const void *const *handlers, *code[COUNT(steps)];
  direct_threaded(0, &handlers);
  for (int i = 0; i < COUNT(steps); i++)
    code[i] = handlers[steps[i]];
  SWEEP(0, 5, direct_threaded(code + i, 0));
  SWEEP(0, 5, by_difference(steps + i));
  SWEEP(0, 9, offset_of_label(i));
}
