// Runs the same loops whatever its argument, which says what happens in a call deep inside them.
// The tests compare the counts of `outer` and `inner` between the arguments.
#define _GNU_SOURCE
#include <dirent.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOINLINE __attribute__((noinline))
#define IS(name) (strcmp(mode, name) == 0)

static const char *mode;
static jmp_buf way_out;
static volatile long sink;
// Enough for two processes or threads to be counting at the same time.
static volatile long rounds = 300000;

NOINLINE static void event(void) {
  if (IS("exit"))
    exit(0);
  if (IS("_exit"))
    _exit(0);
  if (IS("crash"))
    *(volatile int *)sizeof(int) = 0;
  if (IS("kill"))
    raise(SIGKILL);
  if (IS("longjmp"))
    longjmp(way_out, 1);
  if (IS("exec"))
    execl("/bin/true", "true", NULL);
  if (IS("fork") && (chdir("/") != 0 || fork() < 0))
    abort();
  if (IS("pause") && puts("paused") && fflush(stdout) == 0)
    getchar();
}

NOINLINE static void twice(long n) { sink = 2 * n; }
NOINLINE static void thrice(long n) { sink = 3 * n; }
static void (*volatile const steps[])(long) = {twice, thrice, twice};

NOINLINE void inner(long n) {
  switch (n % 7) {
  case 0: sink = n; break;
  case 1: sink = -n; // Falls through.
  case 2: steps[n % 3](n); break;
  case 3: return;
  case 4: if (n == 1005) event(); break;
  case 5: sink = n / 3; break;
  }
  if (n & 8)
    sink = 0;
}

NOINLINE void *outer(void *unused) {
  for (long n = 0, end = rounds; n < end; n++) {
    if (n % 5 != 1)
      inner(n);
    if (n % 3 == 0)
      sink = 1;
  }
  return unused;
}

// Both run before the program's own start-up code.
NOINLINE static void early(void) { sink = 4; }
__attribute__((used, section(".preinit_array"))) static void (*preinit)(void) = early;
static void (*resolve(void))(long) { return thrice; }
void chosen(long) __attribute__((ifunc("resolve")));

int main(int argc, char **argv) {
  mode = argv[1];
  chosen(argc);
  if (IS("threads")) {
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
      pthread_create(&threads[i], NULL, outer, NULL);
    for (int i = 0; i < 4; i++)
      pthread_join(threads[i], NULL);
  } else if (!setjmp(way_out)) {
    outer(NULL);
  }
  int descriptors = 0, children = 0;
  while (wait(NULL) > 0)
    children++;
  for (DIR *folder = opendir("/proc/self/fd"); readdir(folder);)
    descriptors++;
  printf("%d descriptors, %d children\n", descriptors, children);
}
