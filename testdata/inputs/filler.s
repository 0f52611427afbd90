# Half a MiB of code. In a program of that size, addresses are followed no further than in the largest.
.section .note.GNU-stack, "", @progbits
.text
.type filler, @function
filler:
  .cfi_startproc
  .rept 53000
  movabs $1, %rax
  .endr
  ret
  .cfi_endproc
.size filler, . - filler
