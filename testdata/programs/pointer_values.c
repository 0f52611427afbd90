// Function pointers as numbers: tagged in their low bits, held against the end of all code, and
// found by an offset from another. Each function moves, though its address may not.
//! modes: pie fixed static-pie
//! flags:
//! flags: -Wl,--emit-relocs
//! may-stay: base
#include <stdint.h>

#include "assembly.h"
#include "common.h"

typedef long Function(long);
extern const char __executable_start[], etext[];

#define DEFINE(name, alignment) \
  LOCAL __attribute__((noinline, aligned(alignment))) long name(long n) { return n & 1 ? note(n * __LINE__) : n; }
DEFINE(on_4, 4)
DEFINE(on_8, 8)
DEFINE(on_32, 32)
DEFINE(on_128, 128)

ASSEMBLY(R"(
function base
  lea 1(%rdi), %rax
  add $1000, %rax
  ret
finish base
function counted_from_base
  lea 2(%rdi), %rax
  add $2000, %rax
  ret
finish counted_from_base
.pushsection .rodata
.p2align 2
.globl distances
.hidden distances
distances: .long 0, counted_from_base - base
.popsection
)");
LOCAL Function base, counted_from_base;
LOCAL extern const int distances[];

static Function *volatile pointers[] = {on_4, on_8, on_32, on_128, counted_from_base};

NOINLINE static long is_ours(uintptr_t code) { return (uintptr_t)__executable_start <= code && code < (uintptr_t)etext; }
NOINLINE static Function *counted(long which) { return (Function *)((const char *)OPAQUE(base) + distances[which]); }

int main(void) {
  static const int alignments[] = {4, 8, 32, 128};
  SWEEP(0, 3, pointers[i](i) + (uintptr_t)pointers[i] % alignments[i]);
  SWEEP(0, 4, is_ours((uintptr_t)pointers[i]));
  SWEEP(0, 1, counted(i)(i) + (counted(i) == pointers[4]));
}
