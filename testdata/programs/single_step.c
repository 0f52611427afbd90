// Unwinding is right at every instruction: in entry patches, hops, added jumps and padding too.
//! flags: -fno-builtin
//! flags: -fno-builtin -fcf-protection=full
//! flags: -fno-builtin -fno-omit-frame-pointer
#include "assembly.h"
#include "common.h"
#include "stepping.h"

LOCAL long remembers(long), by_expression(long), tiny(long), early_loop(long), counted_loop(long),
    keeps_flags(long), wrong_on_purpose(long);

ASSEMBLY(R"(
function remembers
  save %rbx
  mov %rdi, %rbx
  test $1, %bl
  jz 1f
  .cfi_remember_state
  save %r12
  lea 1(%rbx), %r12
  test $2, %bl
  jz 2f
  .cfi_remember_state
  mov %r12, %rax
  restore %r12
  restore %rbx
  ret
2:.cfi_restore_state
  add %r12, %rbx
  pop %r12
  .cfi_def_cfa_offset 16
  .cfi_restore %r12
  jmp 1f
  .cfi_restore_state
1:mov %rbx, %rax
  pop %rbx
  .cfi_def_cfa_offset 8
  ret
finish remembers

# The old stack pointer is kept on a realigned stack, and rbx in another register.
function by_expression
  mov %rsp, %rax
  .cfi_def_cfa_register %rax
  sub $64, %rsp
  and $-64, %rsp
  mov %rax, 8(%rsp)
  # CFA = *(rsp + 8) + 8
  .cfi_escape 0x0f, 5, 0x77, 8, 0x06, 0x23, 8
  mov %rbp, 16(%rsp)
  # rbp is at rsp + 16
  .cfi_escape 0x10, 6, 2, 0x77, 16
  mov %rbx, %r8
  .cfi_register %rbx, %r8
  xor %ebx, %ebx
  mov %rdi, %rbp
1:add %rbp, %rbx
  dec %rbp
  jg 1b
  mov %rbx, %rax
  mov %r8, %rbx
  .cfi_same_value %rbx
  mov 16(%rsp), %rbp
  .cfi_restore %rbp
  mov 8(%rsp), %rsp
  .cfi_def_cfa %rsp, 8
  ret
finish by_expression

function tiny
  mov %edi, %eax
  ret
finish tiny

# The loop's head is inside the first five bytes, and its unwind row is not the entry's.
function early_loop
  save %rbx
  xor %ebx, %ebx
1:add %rdi, %rbx
  dec %rdi
  jg 1b
  mov %rbx, %rax
  restore %rbx
  ret
finish early_loop

function counted_loop
  mov %rdi, %rcx
  save %rbx
  xor %ebx, %ebx
  jrcxz 2f
1:add %rcx, %rbx
  loop 1b
2:mov %rbx, %rax
  restore %rbx
  ret
finish counted_loop

# A counter here needs the stack, to save the flags.
function keeps_flags
  mov $0, %eax
  cmp $3, %rdi
  jl 1f
  mov $256, %eax
1:sete %al
  ret
finish keeps_flags

function wrong_on_purpose
  mov %rbx, %rax
  xor %ebx, %ebx
  mov %rax, %rbx
  ret
finish wrong_on_purpose
)");

NOINLINE static long many_registers(long n) {
  if (n < 2)
    return n;
  long a = note(n), b = note(a), c = note(b), d = note(c), e = note(d);
  for (long i = 0; i < n; i++) {
    switch (OPAQUE(i)) {
    case 0: a += note(b); break;
    case 1: b ^= note(c); break;
    case 2: c -= remembers(n); break;
    case 3: d += many_registers(n / 2); break;
    case 4: e += tiny(a); break;
    case 5: if (a & 1) return note(e);
    }
  }
  return a + b + c + d + e;
}

NOINLINE static long variable_frame(long n) {
  volatile char buffer[n + 1];
  for (long i = 0; i <= n; i++)
    buffer[i] = i & 1 ? note(i) : i;
  return n & 2 ? buffer[n] : many_registers(buffer[0] + 3);
}

NOINLINE static long jumps_and_calls(long n) {
  static const void *const labels[] = {&&halve, &&call};
  long (*callee)(long) = OPAQUE(&note);
  goto *labels[n & 1];
halve:
  if (n == 0)
    return callee(n);
  n /= 2;
  goto *labels[n & 1];
call:
  callee(n--);
  goto *labels[OPAQUE(n) & 1];
}

int main(void) {
  signal(SIGTRAP, on_step);
  long (*const functions[])(long) = {remembers, by_expression, tiny, early_loop, counted_loop,
                                     keeps_flags, many_registers, variable_frame, jumps_and_calls};
  for (int function = 0; function < COUNT(functions); function++)
    SWEEP(0, 7, step_through(functions[function], i));
  long lost_by_accident = lost;
  step_through(wrong_on_purpose, 0);
  printf("lost %ld times, and %ld on purpose\n", lost_by_accident, lost - lost_by_accident);
  return steps < 1000 || lost_by_accident || !lost;
}
