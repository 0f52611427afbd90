// Loads, uses and unloads each library that it is given.
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i++) {
    void *library = dlopen(argv[i], RTLD_NOW);
    if (!library)
      return fprintf(stderr, "%s\n", dlerror()), 1;
    long (*work)(long) = (long (*)(long))dlsym(library, "work");
    printf("%ld\n", work(100));
    dlclose(library);
  }
}
