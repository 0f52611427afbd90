# The code that an instrumented file carries. It uses no library and needs no relocation, so it can
# run at any moment. What the program calls preserves every register but the flags.
# After a change, run scripts/build-runtime.sh; runtime.rs describes how the result is used.

	.include "runtime/definitions.s"

	.text	1
	.balign	4
depths:
	.text	0
start:
# What restitch needs to find.
	.long	attach - start, attach_at_entry - start, record_call - start, library_start - start
	.long	library_start_end - start, lock_prefix - start, depths - start
# What restitch fills in. Places are distances from `start`.
to_image:	.quad	0
image_size:	.quad	0
code_size:	.quad	0
to_lane:	.quad	0
lane_size:	.quad	0
to_calls:	.quad	0
calls_mask:	.quad	0
to_preamble:	.quad	0
preamble_size:	.quad	0
first_lane:	.quad	0
to_default_path: .quad	0
default_path_size: .quad 0
to_file_name:	.quad	0
file_mode:	.quad	0
to_keeper:	.quad	0
keeper_size:	.quad	0
ticket:		.quad	0
keepers_filters: .quad	0
is_for_glibc:	.quad	0
follows_loader:	.quad	0
may_confine_itself: .quad 0

multiplier:	.quad	0x9e3779b97f4a7c15

# Counts a call. Takes off the stack its site's offset, and above that the address that it goes to.
	.balign	64
record_call:
	depth	0
	save	%rax, %rcx
	mov	32(%rsp), %rax
	sub	image(%rip), %rax
	cmp	image_limit(%rip), %rax
	jae	1f
	shl	$32, %rax
	or	24(%rsp), %rax
	mov	multiplier(%rip), %rcx
	imul	%rax, %rcx
	bswap	%rcx
	and	calls_mask(%rip), %rcx
	add	calls(%rip), %rcx
	cmp	%rax, (%rcx)
	jne	2f
lock_prefix:
	ds incq	8(%rcx)
1:	restore	%rcx, %rax
	ret	$16

	depth	16
2:	save	%rdx, %rsi
	mov	%rax, %rdx
	mov	$MAX_CALL_TRIES, %esi
3:	mov	(%rcx), %rax
	test	%rax, %rax
	jnz	4f
	lock cmpxchg %rdx, (%rcx)
	jz	5f
4:	cmp	%rax, %rdx
	je	5f
	add	$16, %rcx
	dec	%esi
	jnz	3b
	# The last slot counts what finds no room.
	mov	calls_mask(%rip), %rcx
	add	calls(%rip), %rcx
	add	$16 * MAX_CALL_TRIES, %rcx
5:	restore	%rsi, %rdx
	jmp	lock_prefix

# Stands in for DT_INIT, so that a library opens the file as it is loaded.
library_start:
	depth	0
	endbr64
	save	%rbx, %rax
	call	environment_from_arguments
	call	attach_with_environment
	restore	%rax, %rbx
	.byte	0xe9, 0, 0, 0, 0
library_start_end:

# For the entry stub of a program's entry point, whose stack lies behind the red zone.
attach_at_entry:
	# The same function may fork.
	cmpb	$0, follows_forks(%rip)
	jne	attach
	save	%rbx, %rax
	mov	24 + RED_ZONE(%rsp), %rax
	lea	24 + RED_ZONE + 16(%rsp,%rax,8), %rax
	mov	%rax, %rbx
	call	distrust_if_privileged
	call	attach_with_environment
	restore	%rax, %rbx
	ret

attach:
	save	%rbx
	xor	%ebx, %ebx
	call	attach_with_environment
	restore	%rbx
	ret

# Maps a lane of the counts file over the counters, once in each process. From here on, %rbx is the
# list of environment variables, or zero.
attach_with_environment:
	save	%rax, %rcx, %rdx, %rsi, %rdi, %r8, %r9, %r10, %r11
	cmpb	$0, is_attached(%rip)
	jne	3f
	cmpb	$0, follows_forks(%rip)
	je	1f
	call	has_new_filter
	jne	2f
	call	take_turn
	jmp	3f
	# The segment may be read-only, which keeps garbage collectors from scanning it.
1:	address_of to_lane, %rdi
	mov	to_lane(%rip), %rsi
	neg	%rsi
	mov	$PROT_READ_WRITE, %edx
	system	mprotect
	call	has_unknown_filter
	jne	4f
	call	take_turn
	jmp	3f
4:	mov	$1, %al
	xchg	%al, is_attaching(%rip)
	test	%al, %al
	jnz	2f
	say	under_filter
2:	movb	$1, is_attached(%rip)
3:	restore	%r11, %r10, %r9, %r8, %rdi, %rsi, %rdx, %rcx, %rax
	ret

# One thread does the work, and the others wait for it.
take_turn:
	# A signal handler must not find this thread halfway.
	save	$-1
	call	swap_signal_mask
	mov	$MADV_WIPEONFORK, %edx
	call	advise_on_fork
	mov	$1, %al
	xchg	%al, is_attaching(%rip)
	test	%al, %al
	jz	2f
1:	cmpb	$0, is_attached(%rip)
	jne	5f
	system	sched_yield
	jmp	1b

2:	lea	pending_signals(%rip), %rdi
	mov	$8, %esi
	system	rt_sigpending
	movq	$0, error(%rip)
	cmpb	$0, follows_forks(%rip)
	jne	3f
	call	begin
	jmp	4f
	# A forked child takes a lane of its own if it can, and otherwise shares its parent's.
3:	call	map_file
4:	call	discard_own_signals
	movb	$1, is_attached(%rip)
	cmpb	$0, follows_forks(%rip)
	jne	5f
	mov	$MADV_KEEPONFORK, %edx
	call	advise_on_fork
5:	call	swap_signal_mask
	restore	%rax
	ret

# The first work in a program. Sets `follows_forks` if forked children are to take lanes.
begin:
	address_of to_calls, %rax
	mov	%rax, calls(%rip)
	address_of to_image, %rax
	mov	%rax, image(%rip)
	mov	image_size(%rip), %rax
	mov	%rax, image_limit(%rip)
	call	find_path
	call	map_file
	test	%r8, %r8
	jnz	complain
	cmpq	$0, may_confine_itself(%rip)
	sete	follows_forks(%rip)
	jmp	catch_bus_errors

advise_on_fork:
	lea	is_attached(%rip), %rdi
	mov	$PAGE, %esi
	system	madvise
	ret

# Exchanges the thread's signal mask with the word on top of the caller's stack.
swap_signal_mask:
	mov	$SIG_SETMASK, %edi
	lea	8(%rsp), %rsi
	mov	%rsi, %rdx
	mov	$8, %r10d
	system	rt_sigprocmask
	ret

# Our writes may have passed `ulimit -f` or met a closed pipe, which is no concern of the program's.
discard_own_signals:
	cmpq	$0, error(%rip)
	je	2f
	lea	pending_signals(%rip), %rdi
	notq	(%rdi)
	andq	$(1 << (SIGXFSZ - 1)) | (1 << (SIGPIPE - 1)), (%rdi)
	xor	%esi, %esi
	lea	no_time(%rip), %rdx
	mov	$8, %r10d
1:	system	rt_sigtimedwait
	test	%rax, %rax
	jg	1b
2:	ret

	.include "runtime/environment.s"
	.include "runtime/seccomp.s"
	.include "runtime/file.s"
	.include "runtime/complaints.s"
	.include "runtime/bus_errors.s"
