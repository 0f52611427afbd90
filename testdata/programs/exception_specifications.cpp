// noexcept and throw(...): a call with no call-site entry must still terminate, and filters still apply.
//! flags: -std=gnu++14 -Wno-deprecated -Wno-deprecated-declarations
#include <exception>
#include <sys/wait.h>
#include <unistd.h>

#include "common.h"

NOINLINE long thrower(long key) {
  if (key == 1) throw 1;
  if (key == 2) throw 'c';
  if (key == 3) throw 3.0;
  return note(key);
}

NOINLINE long only_int_or_char(long key) throw(int, char) { return key & 4 ? note(key) : thrower(key) + 1; }

NOINLINE long promises_not_to(long key) noexcept {
  try {
    note(thrower(key & 1));
  } catch (int) {
    note(7);
  }
  return thrower(key & 2) + 1;
}

NOINLINE long catching(long (*function)(long), long key) {
  try {
    return function(key);
  } catch (int value) {
    return value;
  } catch (...) {
    return -1;
  }
}

NOINLINE long status_of_child(long key) {
  int status;
  if (fork() == 0)
    _exit(catching(OPAQUE(&promises_not_to), key) < 0);
  wait(&status);
  printf("status %x\n", status);
  return status;
}

int main() {
  std::set_unexpected([] { throw 99; });
  std::set_terminate([] { _exit(42); });
  SWEEP(0, 4, catching(OPAQUE(&only_int_or_char), i));
  SWEEP(0, 3, status_of_child(i));
}
