// Leaving and cancelling a thread unwind it by force, through cleanups and catch-all handlers.
#include <pthread.h>

#include "common.h"

struct Guard {
  long id;
  ~Guard() { note(id); }
};

NOINLINE void descend(long depth, bool cancel) {
  Guard guard{depth};
  if (depth == 0) {
    if (!cancel)
      pthread_exit((void *)7);
    pthread_cancel(pthread_self());
    pthread_testcancel();
  } else if (depth & 1) {
    try {
      descend(depth - 1, cancel);
    } catch (...) {
      note(100);
      throw;
    }
  } else {
    descend(depth - 1, cancel);
  }
  note(-1);
}

NOINLINE long run_thread(long key) {
  pthread_t thread;
  void *result;
  pthread_create(&thread, 0, [](void *key) { return descend((long)key / 2, (long)key & 1), key; }, (void *)key);
  pthread_join(thread, &result);
  return (long)result;
}

int main() { SWEEP(0, 9, run_thread(i)); }
