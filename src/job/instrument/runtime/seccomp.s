# A seccomp filter may kill the process for any system call that the input does not make. So the
# runtime goes on only under no filter, or under those of the whole container or of `optimize`.

own_status:	.asciz	"/proc/self/status"
init_status:	.asciz	"/proc/1/status"
mode_field:	.asciz	"Seccomp:\t"
count_field:	.asciz	"Seccomp_filters:\t"
trust_variable:	.asciz	"RESTITCH_TRUST_SECCOMP="

# Sets `filters`, and the zero flag if the runtime may go on.
has_unknown_filter:
	# Where a loader has just opened files, doing so is the safest way to ask.
	cmpq	$0, follows_loader(%rip)
	jne	1f
	call	has_any_filter
	jz	4f
	cmpq	$0, keepers_filters(%rip)
	jne	1f
	call	is_sandboxed
	jnz	3f
1:	lea	own_status(%rip), %rdi
	call	read_filters
	mov	%rax, filters(%rip)
	test	%rax, %rax
	jz	4f
	js	2f
	cmp	keepers_filters(%rip), %rax
	je	4f
	lea	init_status(%rip), %rdi
	call	read_filters
	cmp	filters(%rip), %rax
	jne	3f
	ret
	# There is no /proc.
2:	call	has_any_filter
	jnz	5f
	mov	%rax, filters(%rip)
	ret
5:	call	is_sandboxed
	jz	4f
3:	save	$0
	mov	%rsp, %r10
	lea	1(%rsp), %r8
	lea	trust_variable(%rip), %rsi
	call	copy_variable
	test	%rbx, %rbx
	jnz	6f
	call	copy_first_variable
6:	restore	%rax
	cmp	$'1', %al
4:	ret

# Sets the zero flag if a forked child is under the filters that its program began with.
has_new_filter:
	cmpq	$0, filters(%rip)
	je	has_any_filter
	lea	own_status(%rip), %rdi
	call	read_filters
	cmp	filters(%rip), %rax
	ret

# A process without privileges must give up gaining any before it installs a filter.
is_sandboxed:
	mov	$PR_GET_NO_NEW_PRIVS, %edi
	jmp	1f
has_any_filter:
	mov	$PR_GET_SECCOMP, %edi
1:	xor	%esi, %esi
	xor	%edx, %edx
	xor	%r10d, %r10d
	xor	%r8d, %r8d
	system	prctl
	test	%rax, %rax
	ret

# Returns the digits of the mode and the number of filters in the status file named at %rdi: zero if
# there is no filter, and a negative number if there is no such file.
read_filters:
	save	%rdi, $0
	lea	mode_field(%rip), %rsi
	mov	$'\n', %edx
	mov	%rsp, %r10
	lea	1(%rsp), %r8
	call	copy_field
	test	%rax, %rax
	js	1f
	xor	%eax, %eax
	cmpb	$'0', (%rsp)
	jbe	1f
	mov	8(%rsp), %rdi
	lea	count_field(%rip), %rsi
	mov	$'\n', %edx
	lea	7(%rsp), %r8
	call	copy_field
	mov	(%rsp), %rax
1:	restore	%rcx, %rcx
	ret
