// A retpoline jumps by overwriting its own return address.
//! clang-flags: -mretpoline
//! gcc-flags: -mindirect-branch=thunk -mfunction-return=thunk
//! skipped: __llvm_retpoline_* __x86_indirect_thunk* __x86_return_thunk
#include "common.h"

NOINLINE static long twice(long n) { return n & 1 ? note(n) * 2 : n * 2; }
NOINLINE long call(long (*function)(long), long n) { return n > 2 ? function(n) + 1 : function(-n); }

int main(void) { SWEEP(0, 5, call(OPAQUE(twice), i)); }
