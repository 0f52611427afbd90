// `step_through` sets the trap flag, and at every instruction `on_step` unwinds to its frame. The stack
// pointer and every saved register must come out right. Include it after `assembly.h` and `common.h`.
#include <signal.h>
#include <unwind.h>

LOCAL long step_through(long (*)(long), long) __asm__("step_through");
LOCAL unsigned long stack_at_call;

ASSEMBLY(R"(
# Each saved register holds its own DWARF number during the call.
function step_through
  .irp register, %rbx, %rbp, %r12, %r13, %r14, %r15, %rdi
  save \register
  .endr
  mov $3, %ebx
  mov $6, %ebp
  .irp number, 12, 13, 14, 15
  mov $\number, %r\number
  .endr
  mov %rsp, stack_at_call(%rip)
  xchg %rsi, %rdi
  pushf
  orw $0x100, (%rsp)
  popf
  call go_on
  movq $0, stack_at_call(%rip)
  pushf
  andw $~0x100, (%rsp)
  popf
  .irp register, %rdi, %r15, %r14, %r13, %r12, %rbp, %rbx
  restore \register
  .endr
  ret
finish step_through

# Apart, so that what instrumentation adds to an indirect call is stepped through as well.
function go_on
  jmp *%rsi
finish go_on
)");

static long steps, lost;

static _Unwind_Reason_Code look_for_caller(struct _Unwind_Context *frame, void *found) {
  if (_Unwind_GetCFA(frame) != stack_at_call)
    return _URC_NO_REASON;
  static const int saved[] = {3, 6, 12, 13, 14, 15};
  for (int i = 0; i < COUNT(saved); i++)
    *(int *)found += _Unwind_GetGR(frame, saved[i]) == saved[i];
  return _URC_END_OF_STACK;
}

static void on_step(int number) {
  int right_registers = 0;
  if (stack_at_call) {
    _Unwind_Backtrace(look_for_caller, &right_registers);
    steps++;
    lost += right_registers != 6;
  }
}
