// Functions that save registers for a rare path alone, so that their other paths can be inlined. The
// rare paths call, throw and recurse, and unwinding is checked at every instruction.
//! flags:
//! flags: -fcf-protection=full
//! flags: -fno-omit-frame-pointer
#include "assembly.h"
#include "common.h"
#include "stepping.h"

struct Pool {
  long left, next;
};

struct LOCAL Noted {
  long value;
  ~Noted() { note(value); }
};

NOINLINE static void refill(Pool *pool, long size) {
  if (size == 13)
    throw size;
  pool->left = note(size) % 16 + 2 * size;
}

NOINLINE LOCAL long take(Pool *pool, long size, int tag) {
  if (pool->left < size)
    refill(pool, size);
  pool->left -= size;
  return (pool->next += size) ^ tag;
}

// It needs more registers than it may overwrite, on every path.
NOINLINE LOCAL long crowded(long a, long b, long c, long d, long e, long f) {
  long g = OPAQUE(a * b), h = OPAQUE(c ^ d), i = OPAQUE(e - f), j = OPAQUE(a + f), k = OPAQUE(b | e);
  if (g % 8 == 7)
    h += note(i);
  __asm__ volatile("" : "+r"(a), "+r"(b), "+r"(c), "+r"(d), "+r"(e), "+r"(f), "+r"(g), "+r"(h), "+r"(i), "+r"(j), "+r"(k));
  return a + b * c + d * e + f * g + h * i + j * k;
}

NOINLINE LOCAL long look_up(const int *keys, int count, int key) {
  for (int at = 0; at < count; at++)
    if (keys[at] == key)
      return at;
  return note(key) + count;
}

NOINLINE LOCAL long halves(long n) { return n < 2 ? n : halves(n / 2) * 3 ^ halves(n / 3); }

static Pool pool;
static const int keys[] = {0, 1, 2, 3, 5, 8};

NOINLINE static long unguarded(long n) {
  long first = take(&pool, n, 1), second = crowded(n, first, 3, 4, n + 5, 6);
  return take(&pool, 1, 2) + look_up(keys, OPAQUE(COUNT(keys)), n) * first + second + halves(n);
}

// It saves nothing itself, so only the inlined code's rules say where the registers are.
NOINLINE static long lean(long n) { return crowded(n, OPAQUE(3), n, n, n, n) + 1; }

// Its landing pad needs registers that the callees save.
NOINLINE static long guarded(long n) {
  long kept = note(n);
  try {
    Noted noted{kept + 1};
    return crowded(take(&pool, n, 3), n, kept, 4, 5, 6) + unguarded(n + 1) + kept;
  } catch (long size) {
    return size + kept + n;
  }
}

int main() {
  signal(SIGTRAP, on_step);
  SWEEP(0, 11, step_through(unguarded, i));
  SWEEP(0, 10, step_through(guarded, i));
  SWEEP(0, 7, step_through(lean, i));
  SWEEP(0, 400, (pool.left = i % 7, guarded(i % 20)));
  printf("lost %ld times\n", lost);
  return steps < 500 || lost;
}
