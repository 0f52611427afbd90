# The code that an instrumented file carries. It uses no library and needs no relocation, so it can
# run at any moment. Each routine preserves every register but the flags.
# After a change, run scripts/build-runtime.sh; runtime.rs describes how the result is used.

	.set	PAGE, 4096
	.set	PATH_MAX, 4096
	.set	HEADER_SIZE, 64
	.set	MAX_LANES, 64
	.set	MAX_CALL_TRIES, 32
	.set	BUFFER_SIZE, 2048

	.set	SYS_read, 0
	.set	SYS_write, 1
	.set	SYS_open, 2
	.set	SYS_close, 3
	.set	SYS_lseek, 8
	.set	SYS_mmap, 9
	.set	SYS_rt_sigprocmask, 14
	.set	SYS_pread, 17
	.set	SYS_pwrite, 18
	.set	SYS_sched_yield, 24
	.set	SYS_madvise, 28
	.set	SYS_getpid, 39
	.set	SYS_fcntl, 72
	.set	SYS_getcwd, 79
	.set	SYS_prctl, 157
	.set	SYS_fallocate, 285

	.set	EAGAIN, 11
	.set	EISDIR, 21
	.set	EOPNOTSUPP, 95
	.set	F_OFD_SETLK, 37
	.set	F_OFD_SETLKW, 38
	.set	F_WRLCK, 1
	.set	F_UNLCK, 2
	.set	MADV_WIPEONFORK, 18
	.set	MAP_SHARED_FIXED, 0x11
	.set	MAP_PRIVATE_FIXED_ANONYMOUS, 0x32
	.set	O_CLOEXEC, 0x80000
	.set	O_RDWR_CREAT_NOCTTY_NONBLOCK, 0x942
	.set	PR_GET_DUMPABLE, 3
	.set	PROT_READ_WRITE, 3
	.set	SEEK_END, 2
	.set	SIG_SETMASK, 2

# Variables lie in the zeroed pages below the code. A forked child finds the first page zero again.
	.set	is_attached, start - 8 * PAGE
	.set	is_attaching, is_attached + 1
	.set	image, start - 7 * PAGE
	.set	image_limit, image + 8
	.set	calls, image + 16
	.set	path, image + 24
	.set	path_end, image + 32
	.set	descriptor, image + 40
	.set	is_mapped, image + 48
	.set	lock_request, image + 64
	.set	buffer, image + 128
	.set	path_buffer, start - 6 * PAGE
	.set	message, start - 3 * PAGE

	.macro	system name
	mov	$SYS_\name, %eax
	syscall
	.endm

# From here on, so many bytes lie on the stack below the return address.
	.macro	depth bytes
	.set	current_depth, \bytes
.Ldepth\@:
	.pushsection .text, 1
	.long	.Ldepth\@ - start, current_depth
	.popsection
	.endm

	.macro	save registers:vararg
	.irp	register, \registers
	push	\register
	depth	current_depth+8
	.endr
	.endm

	.macro	restore registers:vararg
	.irp	register, \registers
	pop	\register
	depth	current_depth-8
	.endr
	.endm

	.macro	address_of setting, register
	lea	start(%rip), \register
	add	\setting(%rip), \register
	.endm

	.text	1
	.balign	4
depths:
	.text	0
start:
# What restitch needs to find.
	.long	attach - start, record_call - start, library_start - start
	.long	library_start_end - start, lock_prefix - start, depths - start
# What restitch fills in. Places are distances from `start`.
to_image:	.quad	0
image_size:	.quad	0
to_lane:	.quad	0
lane_size:	.quad	0
to_calls:	.quad	0
calls_mask:	.quad	0
to_preamble:	.quad	0
preamble_size:	.quad	0
first_lane:	.quad	0
to_default_path: .quad	0
to_file_name:	.quad	0

multiplier:	.quad	0x9e3779b97f4a7c15
environment:	.asciz	"/proc/self/environ"
variable:	.asciz	"RESTITCH_COUNTS="
complaint:	.asciz	"restitch: this run is not counted, as "
cannot_open:	.asciz	" cannot be opened for writing; set RESTITCH_COUNTS to another file\n"
is_foreign:	.asciz	" is not this build's counts file; remove it, or set RESTITCH_COUNTS\n"
cannot_map:	.asciz	" cannot be extended and mapped; set RESTITCH_COUNTS to a file on a disk with room\n"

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
	call	attach
	.byte	0xe9, 0, 0, 0, 0
library_start_end:

# Maps a lane of the counts file over the counters, once in each process.
attach:
	save	%rax, %rcx, %rdx, %rsi, %rdi, %r8, %r9, %r10, %r11
	# A signal handler must not find this thread halfway.
	save	$-1
	call	swap_signal_mask
	lea	is_attached(%rip), %rdi
	mov	$PAGE, %esi
	mov	$MADV_WIPEONFORK, %edx
	system	madvise
	mov	$1, %al
	xchg	%al, is_attaching(%rip)
	test	%al, %al
	jz	2f
1:	cmpb	$0, is_attached(%rip)
	jne	5f
	system	sched_yield
	jmp	1b

2:	cmpq	$0, path(%rip)
	jne	3f
	address_of to_calls, %rax
	mov	%rax, calls(%rip)
	address_of to_image, %rax
	mov	%rax, image(%rip)
	mov	image_size(%rip), %rax
	mov	%rax, image_limit(%rip)
	call	find_path
	call	map_file
	test	%r8, %r8
	setz	is_mapped(%rip)
	jz	4f
	call	complain
	jmp	4f
	# A forked child takes a lane of its own if it can, and otherwise shares its parent's.
3:	cmpb	$0, is_mapped(%rip)
	je	4f
	call	map_file
4:	movb	$1, is_attached(%rip)
5:	call	swap_signal_mask
	restore	%rax, %r11, %r10, %r9, %r8, %rdi, %rsi, %rdx, %rcx, %rax
	ret

# Exchanges the thread's signal mask with the word on top of the caller's stack.
swap_signal_mask:
	mov	$SIG_SETMASK, %edi
	lea	8(%rsp), %rsi
	mov	%rsi, %rdx
	mov	$8, %r10d
	system	rt_sigprocmask
	ret

# Sets `path` and `path_end`. A relative path is made absolute, as the program may change folder.
find_path:
	lea	path_buffer(%rip), %rdi
	mov	$PATH_MAX, %esi
	system	getcwd
	mov	%rdi, %r8
	test	%rax, %rax
	jle	1f
	add	%rax, %r8
	movb	$'/', -1(%r8)
1:	mov	%r8, %r10
	# A set-user-ID program must not let its caller choose what it writes to.
	mov	$PR_GET_DUMPABLE, %edi
	system	prctl
	cmp	$1, %eax
	jne	2f
	call	read_variable
2:	mov	%r10, %rdi
	cmp	%r8, %r10
	jne	3f
	address_of to_default_path, %rsi
	call	append
3:	mov	%rdi, path_end(%rip)
	cmpb	$'/', (%r8)
	je	4f
	lea	path_buffer(%rip), %r8
4:	mov	%r8, path(%rip)
	ret

# Copies the value of RESTITCH_COUNTS to %r8, and advances %r10 past it.
read_variable:
	lea	environment(%rip), %rdi
	mov	$O_CLOEXEC, %esi
	system	open
	test	%rax, %rax
	js	8f
	mov	%rax, %rdi
	# %r9 points at the next byte to match, or is zero within another variable.
	lea	variable(%rip), %r9
1:	lea	buffer(%rip), %rsi
	mov	$BUFFER_SIZE, %edx
	system	read
	test	%rax, %rax
	jle	7f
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
3:	test	%dl, %dl
	jnz	2b
	lea	variable(%rip), %r9
	jmp	2b
4:	test	%dl, %dl
	jz	7f
	mov	%dl, (%r10)
	inc	%r10
	lea	PATH_MAX(%r8), %rdx
	cmp	%rdx, %r10
	jb	2b
7:	system	close
8:	ret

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

# Returns zero in %r8, or else the end of a message.
map_file:
	call	open_file
	cmp	$-EISDIR, %rax
	jne	1f
	mov	path_end(%rip), %rdi
	address_of to_file_name, %rsi
	call	append
	call	open_file
1:	lea	cannot_open(%rip), %r8
	test	%rax, %rax
	js	3f
	mov	%rax, descriptor(%rip)
	# Creators take turns by locking byte 0.
	xor	%r9d, %r9d
	mov	$F_WRLCK, %edx
	mov	$F_OFD_SETLKW, %esi
	call	lock_byte
	call	check_preamble
	mov	$F_UNLCK, %edx
	mov	$F_OFD_SETLK, %esi
	call	lock_byte
	test	%r8, %r8
	jnz	2f
	call	map_lane
2:	mov	descriptor(%rip), %rdi
	system	close
3:	ret

open_file:
	mov	path(%rip), %rdi
	mov	$O_RDWR_CREAT_NOCTTY_NONBLOCK | O_CLOEXEC, %esi
	mov	$0666, %edx
	system	open
	ret

# Sets a lock of type %edx on byte %r9, by command %esi.
lock_byte:
	mov	%edx, lock_request(%rip)
	mov	%r9, lock_request + 8(%rip)
	movq	$1, lock_request + 16(%rip)
	lea	lock_request(%rip), %rdx
	mov	descriptor(%rip), %rdi
	system	fcntl
	ret

# Checks that the file is ours or empty, and completes its preamble. Returns as `map_file` does.
check_preamble:
	lea	is_foreign(%rip), %r8
	mov	descriptor(%rip), %rdi
	lea	buffer(%rip), %rsi
	mov	$HEADER_SIZE, %edx
	xor	%r10d, %r10d
	system	pread
	test	%rax, %rax
	js	4f
	address_of to_preamble, %rdx
1:	dec	%rax
	js	2f
	mov	(%rsi,%rax), %cl
	cmp	%cl, (%rdx,%rax)
	je	1b
	ret
2:	xor	%esi, %esi
	mov	$SEEK_END, %edx
	system	lseek
	mov	preamble_size(%rip), %rdx
	cmp	%rdx, %rax
	jge	3f
	address_of to_preamble, %rsi
	system	pwrite
	lea	cannot_map(%rip), %r8
	cmp	%rdx, %rax
	jne	4f
3:	xor	%r8d, %r8d
4:	ret

# Claims lane N by locking byte N + 1, and maps it. The mapping keeps the lock until the process
# ends, with no descriptor. Returns as `map_file` does.
map_lane:
1:	inc	%r9d
	mov	$F_WRLCK, %edx
	mov	$F_OFD_SETLK, %esi
	call	lock_byte
	cmp	$-EAGAIN, %rax
	jne	2f
	cmp	$MAX_LANES, %r9d
	jb	1b
	system	getpid
	and	$MAX_LANES - 1, %eax
	lea	1(%rax), %r9d
2:	dec	%r9d
	imul	lane_size(%rip), %r9
	add	first_lane(%rip), %r9
	# With its blocks reserved, a full disk cannot kill the program later.
	xor	%esi, %esi
	mov	%r9, %rdx
	mov	lane_size(%rip), %r10
	system	fallocate
	cmp	$-EOPNOTSUPP, %rax
	jne	3f
	lea	is_attached(%rip), %rsi
	mov	$1, %edx
	lea	-1(%r9,%r10), %r10
	system	pwrite
3:	test	%rax, %rax
	js	4f
	mov	%rdi, %r8
	address_of to_lane, %rdi
	mov	lane_size(%rip), %rsi
	mov	$PROT_READ_WRITE, %edx
	mov	$MAP_SHARED_FIXED, %r10d
	system	mmap
	xor	%r8d, %r8d
	cmp	%rax, %rdi
	je	5f
	# The failed attempt may have unmapped the counters.
	mov	$MAP_PRIVATE_FIXED_ANONYMOUS, %r10d
	xor	%r9d, %r9d
	system	mmap
4:	lea	cannot_map(%rip), %r8
5:	ret

# Prints the message that ends with %r8.
complain:
	lea	message(%rip), %rdi
	lea	complaint(%rip), %rsi
	call	append
	mov	path(%rip), %rsi
	call	append
	mov	%r8, %rsi
	call	append
	lea	message(%rip), %rsi
	mov	%rdi, %rdx
	sub	%rsi, %rdx
	mov	$2, %edi
	system	write
	ret
