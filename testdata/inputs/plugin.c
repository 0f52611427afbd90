// A library for plugin_host.c.
static volatile long total;

__attribute__((constructor)) static void prepare(void) { total = 1; }

long work(long rounds) {
  for (long n = 0; n < rounds; n++) {
    if (n % 16 == 0)
      total = total * 3;
    else
      total += n;
  }
  return total;
}
