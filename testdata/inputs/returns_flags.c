// `doubled` clears the carry flag by moving the stack pointer, and `checked` overwrites that flag.
#include "../programs/assembly.h"

ASSEMBLY(R"(
function doubled
  sub $8, %rsp
  .cfi_adjust_cfa_offset 8
  lea (%rdi, %rdi), %rax
  add $8, %rsp
  .cfi_adjust_cfa_offset -8
  ret
finish doubled
function checked
  call doubled
  add $0x1234567, %rax
  ret
finish checked
)");

LOCAL long checked(long);

int main(int count, char **arguments) { return checked(count) != 0x1234569; }
