// XRay patches the entries and exits that its table lists.
//! compilers: map clang
//! modes: pie fixed
//! flags: -fxray-instrument -fno-xray-link-deps
//! skipped: traced because table
#include "common.h"

__attribute__((noinline, xray_always_instrument)) long traced(long n) { return n & 1 ? note(n) : n; }

__attribute__((xray_never_instrument)) int main(void) { SWEEP(0, 3, traced(i)); }
