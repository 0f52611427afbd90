// A function that only a pointer calls, and that is too short for any layout to help.
static long next(long value) { return value + 1; }
long (*volatile callback)(long) = next;

int main(void) {
  volatile long sum = 0;
  for (long round = 0; round < 1000; round++) {
    sum = callback(sum);
    for (long step = 0; step < 100; step++) sum += step;
  }
  return sum == 0;
}
