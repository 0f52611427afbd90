// A program that reads its own functions, with their addresses coming by many ways.
//! skipped: by_argument by_result by_variable by_field by_table_a by_table_b by_copy by_stack because data
#include <stdlib.h>
#include <string.h>

#include "common.h"

typedef long Function(long);
typedef const unsigned char *Bytes;

#define DEFINE(name, factor) \
  NOINLINE static long name(long n) { return n & 1 ? note(n * factor) + note(n) : note(n + factor) * n; }

NOINLINE static long digest(const void *start, int size) {
  long sum = 0;
  for (int i = 0; i < size; i++)
    sum = sum * 131 + ((Bytes)start)[i];
  return sum;
}

struct hook { long uses; Function *function; };
static Function *volatile variable;
static struct hook *volatile installed;

NOINLINE static long first_word(const struct hook *hook) { return *(const volatile long *)hook->function; }
NOINLINE static long look_at_variable(void) { return ((Bytes)variable)[1] * 7 + ((Bytes)variable)[0]; }
NOINLINE static long look_at_installed(void) { return *(const int *)installed->function; }
NOINLINE static Function *hidden(void);
NOINLINE static long look(void);

int main(void) { SHOW(look()); }

DEFINE(by_argument, 3)
DEFINE(by_result, 5)
DEFINE(by_variable, 7)
DEFINE(by_field, 11)
DEFINE(by_table_a, 13)
DEFINE(by_table_b, 17)
DEFINE(by_copy, 19)
DEFINE(by_stack, 23)
// It is only called, so it moves, though a read of the one before may reach it.
DEFINE(bystander, 29)

static Function *volatile table[] = {by_table_a, by_table_b};

NOINLINE static Function *hidden(void) { return OPAQUE(by_result); }

NOINLINE static void install(void) {
  struct hook *hook = malloc(sizeof *hook);
  installed = hook;
  hook->function = by_field;
  variable = by_variable;
}

NOINLINE static long look(void) {
  install();
  SWEEP(0, 3, by_argument(i) + hidden()(i) + variable(i) + by_field(i) + table[i & 1](i) + by_copy(i) + by_stack(i) + bystander(i));
  SHOW(digest(by_argument, OPAQUE(24)));
  SHOW(((Bytes)hidden())[0] + ((Bytes)hidden())[2]);
  SHOW(look_at_variable());
  SHOW(look_at_installed());
  SWEEP(0, 1, *(const short *)table[i]);
  unsigned char copy[16];
  memcpy(copy, by_copy, OPAQUE(sizeof copy));
  struct hook local = {1, by_stack};
  return digest(copy, sizeof copy) + first_word(OPAQUE(&local));
}
