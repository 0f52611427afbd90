# Opening the counts file and mapping a lane of it.

# Returns zero in %r8, or else what went wrong, with the kernel's answer in `error`.
map_file:
	call	open_file
	cmp	$-EISDIR, %rax
	jne	1f
	mov	path_end(%rip), %rdi
	address_of to_file_name, %rsi
	call	append
	call	open_file
1:	test	%rax, %rax
	jns	2f
	mov	%rax, error(%rip)
	call	ask_keeper
	lea	cannot_open(%rip), %r8
	test	%rax, %rax
	js	4f
2:	mov	%rax, descriptor(%rip)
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
	jnz	3f
	call	map_lane
3:	mov	descriptor(%rip), %rdi
	system	close
4:	ret

# A forked child makes no file: under a new root folder, the path would lead elsewhere.
open_file:
	mov	$AT_FDCWD, %edi
	mov	path(%rip), %rsi
	mov	$O_RDWR_NOCTTY_NONBLOCK | O_CLOEXEC, %edx
	mov	file_mode(%rip), %r10
	system	openat
	cmp	$-ENOENT, %rax
	jne	1f
	cmpb	$0, follows_forks(%rip)
	jne	1f
	or	$O_CREAT, %edx
	system	openat
1:	ret

# Returns the descriptor that keeper.rs hands out, or a negative number.
ask_keeper:
	.set	header, buffer
	.set	vector, buffer + 64
	.set	byte, buffer + 80
	.set	control, buffer + 96
	.set	CONTROL_SIZE, 24
	.set	received, control + 16
	movl	$-1, received(%rip)
	cmpq	$0, keeper_size(%rip)
	je	2f
	mov	$AF_UNIX, %edi
	mov	$SOCK_STREAM | O_CLOEXEC, %esi
	xor	%edx, %edx
	system	socket
	test	%rax, %rax
	js	2f
	mov	%rax, %rdi
	address_of to_keeper, %rsi
	mov	keeper_size(%rip), %rdx
	system	connect
	test	%rax, %rax
	jnz	1f
	lea	ticket(%rip), %rsi
	mov	$8, %edx
	system	write
	lea	header(%rip), %rsi
	movq	$0, (%rsi)
	movq	$0, 8(%rsi)
	lea	vector(%rip), %rdx
	mov	%rdx, 16(%rsi)
	movq	$1, 24(%rsi)
	lea	control(%rip), %rax
	mov	%rax, 32(%rsi)
	movq	$CONTROL_SIZE, 40(%rsi)
	lea	byte(%rip), %rax
	mov	%rax, (%rdx)
	movq	$1, 8(%rdx)
	mov	$MSG_CMSG_CLOEXEC, %edx
	system	recvmsg
1:	system	close
2:	movslq	received(%rip), %rax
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
	movq	$NOT_OURS, error(%rip)
	mov	descriptor(%rip), %rdi
	lea	buffer(%rip), %rsi
	mov	$HEADER_SIZE, %edx
	xor	%r10d, %r10d
	system	pread
	test	%rax, %rax
	js	5f
	address_of to_preamble, %rdx
1:	dec	%rax
	js	2f
	mov	(%rsi,%rax), %cl
	cmp	%cl, (%rdx,%rax)
	je	1b
	ret
2:	movq	$0, error(%rip)
	xor	%esi, %esi
	mov	$SEEK_END, %edx
	system	lseek
	mov	preamble_size(%rip), %rdx
	cmp	%rdx, %rax
	jge	3f
	address_of to_preamble, %rsi
	call	write_all
	jnz	6f
	# For `profile` to find the counts of processes that lose the variable.
3:	cmpb	$0, is_redirected(%rip)
	je	4f
	address_of to_default_path, %rsi
	mov	default_path_size(%rip), %rdx
	mov	first_lane(%rip), %r10
	sub	$PATH_MAX, %r10
	call	write_all
	jnz	6f
4:	xor	%r8d, %r8d
5:	ret
6:	mov	%rax, error(%rip)
	lea	cannot_map(%rip), %r8
	ret

# Writes %rdx bytes from %rsi at offset %r10, and sets the zero flag if all were written.
write_all:
	system	pwrite
	test	%rax, %rax
	jle	1f
	add	%rax, %rsi
	add	%rax, %r10
	sub	%rax, %rdx
	jnz	write_all
1:	test	%rdx, %rdx
	ret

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
	call	reserve_lane
	jns	3f
	# With no room for another lane, the first is shared.
	mov	%rax, error(%rip)
	mov	first_lane(%rip), %r9
	call	reserve_lane
	js	4f
3:	mov	%rdi, %r8
	address_of to_lane, %rdi
	mov	lane_size(%rip), %rsi
	mov	$PROT_READ_WRITE, %edx
	mov	$MAP_SHARED | MAP_FIXED, %r10d
	system	mmap
	xor	%r8d, %r8d
	cmp	%rax, %rdi
	je	5f
	# The failed attempt may have unmapped the counters.
	mov	%rax, error(%rip)
	mov	$MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, %r10d
	xor	%r9d, %r9d
	system	mmap
4:	lea	cannot_map(%rip), %r8
5:	ret

# Gives the lane at offset %r9 its blocks, before the disk can fill. Sets the sign flag on failure.
reserve_lane:
	xor	%esi, %esi
	mov	%r9, %rdx
	mov	lane_size(%rip), %r10
	system	fallocate
	cmp	$-EOPNOTSUPP, %rax
	jne	1f
	lea	is_attached(%rip), %rsi
	mov	$1, %edx
	lea	-1(%r9,%r10), %r10
	system	pwrite
1:	test	%rax, %rax
	ret
