# A counter raises SIGBUS if its file was truncated, or finds no block on a copy-on-write disk. The
# handler puts plain memory in the lane's place, and passes on every other SIGBUS.

	.set	ACTION_FLAGS, 8
	.set	ACTION_RESTORER, 16
	.set	INFO_CODE, 8
	.set	INFO_ADDRESS, 16
	.set	CONTEXT_RIP, 168

# The handler is copied to a page of its own, since it must outlast a library that is unloaded.
catch_bus_errors:
	xor	%esi, %esi
	lea	buffer(%rip), %rdx
	call	exchange_action
	test	%rax, %rax
	jnz	1f
	# Unlike a handler, this is passed on by `exec`.
	cmpq	$SIG_IGN, (%rdx)
	je	1f
	xor	%edi, %edi
	mov	$PAGE, %esi
	mov	$PROT_READ_WRITE, %edx
	mov	$MAP_PRIVATE | MAP_ANONYMOUS, %r10d
	xor	%r9d, %r9d
	system	mmap
	test	%rax, %rax
	js	1f
	mov	%rax, %r8
	mov	%rax, %rdi
	lea	on_bus_error(%rip), %rsi
	mov	$old_action - on_bus_error, %ecx
	rep movsb
	lea	buffer(%rip), %rsi
	mov	$4, %ecx
	rep movsq
	address_of to_lane, %rax
	stosq
	mov	lane_size(%rip), %rax
	stosq
	lea	start(%rip), %rax
	stosq
	mov	code_size(%rip), %rax
	stosq
	mov	%r8, %rdi
	mov	$PAGE, %esi
	mov	$PROT_READ_EXEC, %edx
	system	mprotect
	test	%rax, %rax
	jnz	1f
	lea	buffer(%rip), %rsi
	mov	%r8, (%rsi)
	orq	$SA_SIGINFO | SA_RESTORER, ACTION_FLAGS(%rsi)
	add	$return_from_signal - on_bus_error, %r8
	mov	%r8, ACTION_RESTORER(%rsi)
	xor	%edx, %edx
	jmp	exchange_action
1:	ret

on_bus_error:
	endbr64
	mov	INFO_ADDRESS(%rsi), %rax
	sub	guarded_lane(%rip), %rax
	cmp	guarded_lane + 8(%rip), %rax
	jae	1f
	mov	CONTEXT_RIP(%rdx), %rax
	sub	guarded_code(%rip), %rax
	cmp	guarded_code + 8(%rip), %rax
	jae	1f
	mov	guarded_lane(%rip), %rdi
	mov	guarded_lane + 8(%rip), %rsi
	mov	$PROT_READ_WRITE, %edx
	mov	$MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, %r10d
	xor	%r9d, %r9d
	system	mmap
	cmp	%rax, %rdi
	jne	2f
	say	lane_is_gone
	ret
1:	cmpq	$0, old_action(%rip)
	je	3f
	jmp	*old_action(%rip)
	# A fault comes again by itself. What a process sent does not.
3:	cmpl	$0, INFO_CODE(%rsi)
	jg	2f
	call	2f
	system	gettid
	mov	%eax, %edi
	mov	$SIGBUS, %esi
	system	tkill
	ret
2:	lea	old_action(%rip), %rsi
	xor	%edx, %edx
# Sets the action for SIGBUS from %rsi, and stores the one before at %rdx. Either may be zero.
exchange_action:
	mov	$SIGBUS, %edi
	mov	$8, %r10d
	system	rt_sigaction
	ret

# Unwinders know a signal frame by these very bytes.
	nop
return_from_signal:
	mov	$SYS_rt_sigreturn, %rax
	syscall

	text	lane_is_gone, "restitch: the rest of this run is not counted, as its counts file was truncated or its disk is full\n"
old_action:
	.set	guarded_lane, old_action + 32
	.set	guarded_code, guarded_lane + 16
