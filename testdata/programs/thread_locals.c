// Every TLS model. The general-dynamic sequence has padding prefixes, and linkers relax it into others.
//! flags:
//! flags: -fPIC
//! flags: -fPIC -mtls-dialect=gnu2
//! flags: -fPIC -fno-plt
#include <pthread.h>

#include "common.h"

__thread long general = 5;
static __thread long local[4] = {1, 2, 3, 4}, zeroed;
__attribute__((tls_model("initial-exec"))) __thread long initial = 7;

NOINLINE long touch_all(long n) {
  if (n & 1)
    general += n;
  else
    local[n >> 1 & 3] *= 3;
  if (n % 3 == 0)
    zeroed += initial++;
  return general + local[n & 3] + zeroed;
}

static void *in_thread(void *start) {
  long sum = 0;
  for (long n = (long)start; n < 30; n++)
    sum += touch_all(n);
  return (void *)sum;
}

int main(void) {
  for (long start = 0; start < 3; start++) {
    pthread_t thread;
    void *sum;
    pthread_create(&thread, 0, in_thread, (void *)start);
    pthread_join(thread, &sum);
    SHOW(sum);
    SWEEP(0, 9, touch_all(i));
  }
}
