// For functions in assembly: ASSEMBLY(R"( function name ... finish name )").
#define ASSEMBLY(text) __asm__(".pushsection .text\n" text "\n.popsection\n")

// Declares functions of the same file, so that calls to them need no PLT.
#define LOCAL __attribute__((visibility("hidden")))

__asm__(R"(
.macro entry name
  .globl \name
  .hidden \name
  .type \name, @function
\name:
.endm
.macro function name, alignment=4
  .p2align \alignment
  entry \name
  .cfi_startproc
.endm
.macro finish name
  .cfi_endproc
  .size \name, . - \name
.endm
.macro save register
  push \register
  .cfi_adjust_cfa_offset 8
  .cfi_rel_offset \register, 0
.endm
.macro restore register
  pop \register
  .cfi_adjust_cfa_offset -8
  .cfi_restore \register
.endm
.macro answer label, value
\label:
  mov $\value, %eax
  ret
.endm
.macro relative_table name, labels:vararg
  .pushsection .rodata
  .p2align 2
\name:
  .irp label, \labels
  .long \label - \name
  .endr
  .popsection
.endm
)");
