// V8 copies its built-in functions as one piece, to lie near the code that it compiles.
//! levels: -O2
//! skipped: Builtins_*
#include <string.h>
#include <sys/mman.h>

#include "assembly.h"
#include "common.h"

LOCAL extern const char v8_Default_embedded_blob_code_[], end_of_blob[];
LOCAL long Builtins_Twice(long);

ASSEMBLY(R"(
.p2align 4
.globl v8_Default_embedded_blob_code_, end_of_blob
v8_Default_embedded_blob_code_:
  .fill 16, 1, 0xcc
entry Builtins_Twice
  call Builtins_Once
  lea (%rax,%rax), %rax
  ret
.size Builtins_Twice, . - Builtins_Twice
entry Builtins_Once
  lea 1000(%rdi), %rax
  ret
.size Builtins_Once, . - Builtins_Once
end_of_blob:
  int3
)");

int main(void) {
  char *copy = mmap(NULL, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(copy, v8_Default_embedded_blob_code_, end_of_blob - v8_Default_embedded_blob_code_);
  long (*twice)(long) = (long (*)(long))(copy + 16);
  SWEEP(0, 4, twice(i) + Builtins_Twice(i));
}
