# Saying why a run is not counted.

	text	under_filter, "restitch: this run is not counted, as its seccomp filter might kill it for opening the counts file; set RESTITCH_TRUST_SECCOMP=1 to try\n"
complaint:	.asciz	"restitch: this run is not counted, as "
cannot_open:	.asciz	" cannot be opened for writing"
cannot_map:	.asciz	" cannot be extended and mapped"
is_foreign:	.asciz	" is not this build's counts file"

	.macro	cause number, string
	.byte	\number
	.asciz	"\string\n"
	.endm

causes:
	cause	-NOT_OURS, "; remove it, or set RESTITCH_COUNTS"
	cause	EACCES, ": permission is denied; make it, even empty, for the user that this process runs as"
	cause	EPERM, ": the system does not permit it"
	cause	ENOENT, ": its folder does not exist, or not under the root folder of this process"
	cause	EROFS, ": its file system is read-only"
	cause	EMFILE, ": the process has no descriptor to spare"
	cause	EFBIG, ": it would pass the limit on file size (ulimit -f)"
	cause	ENOSPC, ": the disk is full"
	cause	EDQUOT, ": the disk quota is used up"
	cause	EAGAIN, ": the process may lock no more memory (ulimit -l)"
	cause	ENOMEM, ": the process may map no more memory"
	cause	0, "; it must be a regular file on a disk"

# Prints the path, the string at %r8, and the cause that `error` names.
complain:
	lea	message(%rip), %rdi
	lea	complaint(%rip), %rsi
	call	append
	mov	path(%rip), %rsi
	call	append
	mov	%r8, %rsi
	call	append
	lea	causes(%rip), %rsi
1:	mov	(%rsi), %al
	inc	%rsi
	test	%al, %al
	jz	3f
	add	error(%rip), %al
	jz	3f
2:	inc	%rsi
	cmpb	$0, -1(%rsi)
	jne	2b
	jmp	1b
3:	call	append
	lea	message(%rip), %rsi
	mov	%rdi, %rdx
	sub	%rsi, %rdx
	mov	$STDERR, %edi
	system	write
	ret
