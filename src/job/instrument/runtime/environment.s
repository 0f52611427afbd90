# Finding environment variables, and from them the path of the counts file.

	.set	FIELD_BUFFER_SIZE, 512

own_environment: .asciz	"/proc/self/environ"
counts_variable: .asciz	"RESTITCH_COUNTS="

# glibc passes argc, argv and the present environment to DT_INIT. Sets %rbx, and changes %rax.
environment_from_arguments:
	xor	%ebx, %ebx
	cmpq	$0, is_for_glibc(%rip)
	je	1f
	# The arguments lie on the first stack, above all others.
	cmp	%rsp, %rsi
	jle	1f
	mov	%rdx, %rbx
	mov	%edi, %eax
	lea	8(%rsi,%rax,8), %rax
	jmp	distrust_if_privileged
1:	ret

# A set-user-ID program must not let its caller choose what it writes to, so this clears %rbx. %rax
# is the list of variables that the kernel made, which may since have been emptied or shortened.
# The auxiliary vector starts at the first small number behind it.
distrust_if_privileged:
1:	add	$8, %rax
	cmpq	$0, -8(%rax)
	je	1b
	cmpq	$PAGE, -8(%rax)
	jae	1b
2:	cmpq	$AT_SECURE, -8(%rax)
	je	3f
	add	$16, %rax
	cmpq	$0, -8(%rax)
	jne	2b
	jmp	4f
3:	cmpq	$0, (%rax)
	je	5f
4:	xor	%ebx, %ebx
5:	ret

# Sets `path` and `path_end`. A relative path is made absolute, as the program may change folder.
find_path:
	lea	path_buffer(%rip), %rdi
	mov	$PATH_MAX, %esi
	system	getcwd
	test	%rax, %rax
	jle	1f
	add	%rax, %rdi
	movb	$'/', -1(%rdi)
1:	save	%rdi
	mov	%rdi, %r10
	lea	PATH_MAX(%rdi), %r8
	lea	counts_variable(%rip), %rsi
	call	copy_variable
	cmp	(%rsp), %r10
	jne	2f
	# What the process started with may outlast a cleared list. A privileged one is not dumpable.
	mov	$PR_GET_DUMPABLE, %edi
	system	prctl
	cmp	$1, %eax
	jne	2f
	call	copy_first_variable
2:	restore	%r8
	mov	%r10, %rdi
	cmp	%r8, %r10
	setne	is_redirected(%rip)
	jne	3f
	address_of to_default_path, %rsi
	call	append
3:	mov	%rdi, path_end(%rip)
	cmpb	$'/', (%r8)
	je	4f
	lea	path_buffer(%rip), %r8
4:	mov	%r8, path(%rip)
	ret

# Copies what follows the string at %rsi in the list of variables to %r10, which advances up to %r8.
copy_variable:
	mov	%rbx, %r9
	test	%r9, %r9
	jz	4f
1:	mov	(%r9), %rdi
	add	$8, %r9
	test	%rdi, %rdi
	jz	4f
	mov	$-1, %rcx
2:	inc	%rcx
	mov	(%rsi,%rcx), %al
	test	%al, %al
	jz	3f
	cmp	(%rdi,%rcx), %al
	je	2b
	jmp	1b
3:	mov	(%rdi,%rcx), %al
	test	%al, %al
	jz	4f
	mov	%al, (%r10)
	inc	%r10
	inc	%rcx
	cmp	%r8, %r10
	jb	3b
4:	ret

# The same among the variables that the process started with.
copy_first_variable:
	lea	own_environment(%rip), %rdi
	xor	%edx, %edx
# The same among the fields of the file named at %rdi, each of which ends in %dl. Returns a negative
# %rax if that cannot be opened. It makes only the system calls that a dynamic loader makes.
copy_field:
	save	%rsi, %rdx
	sub	$FIELD_BUFFER_SIZE, %rsp
	depth	current_depth+FIELD_BUFFER_SIZE
	# %r9 points at the next byte to match, or is zero within another field.
	mov	%rsi, %r9
	mov	%rdi, %rsi
	mov	$AT_FDCWD, %edi
	mov	$O_CLOEXEC, %edx
	system	openat
	test	%rax, %rax
	js	6f
	mov	%rax, %rdi
1:	mov	%rsp, %rsi
	mov	$FIELD_BUFFER_SIZE, %edx
	system	read
	test	%rax, %rax
	jle	5f
	add	%rsi, %rax
2:	cmp	%rax, %rsi
	je	1b
	mov	(%rsi), %dl
	inc	%rsi
	test	%r9, %r9
	jz	3f
	cmpb	$0, (%r9)
	je	4f
	cmp	%dl, (%r9)
	lea	1(%r9), %r9
	je	2b
	xor	%r9d, %r9d
3:	cmp	FIELD_BUFFER_SIZE(%rsp), %dl
	jne	2b
	mov	FIELD_BUFFER_SIZE + 8(%rsp), %r9
	jmp	2b
4:	cmp	FIELD_BUFFER_SIZE(%rsp), %dl
	je	5f
	mov	%dl, (%r10)
	inc	%r10
	cmp	%r8, %r10
	jb	2b
5:	system	close
6:	add	$current_depth, %rsp
	depth	0
	ret

# Copies the string at %rsi to %rdi, and leaves %rdi at its terminator.
append:
	mov	(%rsi), %al
	mov	%al, (%rdi)
	test	%al, %al
	jz	1f
	inc	%rsi
	inc	%rdi
	jmp	append
1:	ret
