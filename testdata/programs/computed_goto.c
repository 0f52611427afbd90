// A threaded interpreter. Its table is in .data.rel.ro (RELA or RELR) or, at a fixed address, in .rodata.
//! flags:
//! flags: -Wl,-z,pack-relative-relocs
//! flags: -fcf-protection=full
//! flags: -Wl,--emit-relocs
#include "common.h"

enum { HALT, PUSH, ADD, MULTIPLY, DUPLICATE, SWAP, NOTE, LOOP };

NOINLINE long interpret(const unsigned char *code, long rounds) {
  static const void *const handlers[] = {&&halt, &&push, &&add, &&multiply, &&duplicate, &&swap, &&record, &&loop};
  unsigned long stack[16], *top = stack;
#define NEXT goto *handlers[*code++]
  NEXT;
push: *top++ = *code++; NEXT;
add: top--, top[-1] += *top; NEXT;
multiply: top--, top[-1] *= *top; NEXT;
duplicate: *top = top[-1], top++; NEXT;
swap: *top = top[-1], top[-1] = top[-2], top[-2] = *top; NEXT;
record: note(*--top); NEXT;
loop: code += rounds-- > 0 ? -*code : 1; NEXT;
halt: return top[-1];
}

// One of two tables is chosen at run time, as a tracing interpreter does.
NOINLINE long with_two_tables(const unsigned char *code, int tracing) {
  static const void *const plain[] = {&&stop, &&increment, &&triple};
  static const void *const traced[] = {&&stop, &&hook, &&hook};
  const void *const *table = tracing ? traced : plain;
  long value = 1;
  goto *table[*code++];
hook: note(value); goto *plain[code[-1]];
increment: value++; goto *table[*code++];
triple: value *= 3; goto *table[*code++];
stop: return value;
}

int main(void) {
  static const unsigned char code[] = {PUSH, 2, PUSH, 3, MULTIPLY, PUSH, 1, SWAP, ADD, DUPLICATE, NOTE, LOOP, 10, HALT};
  static const unsigned char steps[] = {1, 2, 2, 1, 2, 0};
  SWEEP(0, 20, interpret(code, i));
  SWEEP(0, 11, with_two_tables(steps + i / 2, i & 1));
}
