# What the page must get right, in few functions. `spread`, `peak` and `peak_more` share a heat cell.
        .macro function name
        .size \name, .Lend_\name - \name
        .type \name, @function
\name:
        .endm

        .text
        .globl _start
        function _start
        mov $60, %eax
        syscall
        ud2
.Lend__start:

        .p2align 12
        function spread
        .rept 4
        add $1, %eax
        jz 1f
1:      add $2, %eax
        .endr
        ret
.Lend_spread:

        function peak_more
        add $1, %eax
        ret
.Lend_peak_more:

        function peak
        add $1, %eax
        ret
.Lend_peak:

        .p2align 12
        function worse
        test %edi, %edi
        jz 1f
        add $1, %eax
        ret
1:      add $2, %eax
        ret
.Lend_worse:

        function better
        test %edi, %edi
        jz 1f
        add $3, %eax
        ret
1:      add $4, %eax
        ret
.Lend_better:

# Its two sides fit the page's budget for code only if nothing else is served first.
        function heavy
        .rept 99999
        movabs $1, %rax
        .endr
        mov $1, %eax
        ret
.Lend_heavy:
