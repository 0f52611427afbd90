# Constants, variables and macros.

	.set	PAGE, 4096
	.set	PATH_MAX, 4096
	.set	RED_ZONE, 128
	.set	HEADER_SIZE, 64
	.set	MAX_LANES, 64
	.set	MAX_CALL_TRIES, 32

	.set	SYS_read, 0
	.set	SYS_write, 1
	.set	SYS_close, 3
	.set	SYS_lseek, 8
	.set	SYS_mmap, 9
	.set	SYS_mprotect, 10
	.set	SYS_rt_sigaction, 13
	.set	SYS_rt_sigprocmask, 14
	.set	SYS_rt_sigreturn, 15
	.set	SYS_pread, 17
	.set	SYS_pwrite, 18
	.set	SYS_sched_yield, 24
	.set	SYS_madvise, 28
	.set	SYS_getpid, 39
	.set	SYS_socket, 41
	.set	SYS_connect, 42
	.set	SYS_recvmsg, 47
	.set	SYS_fcntl, 72
	.set	SYS_getcwd, 79
	.set	SYS_rt_sigpending, 127
	.set	SYS_rt_sigtimedwait, 128
	.set	SYS_prctl, 157
	.set	SYS_gettid, 186
	.set	SYS_tkill, 200
	.set	SYS_openat, 257
	.set	SYS_fallocate, 285

	.set	EPERM, 1
	.set	ENOENT, 2
	.set	EAGAIN, 11
	.set	ENOMEM, 12
	.set	EACCES, 13
	.set	EISDIR, 21
	.set	EMFILE, 24
	.set	EFBIG, 27
	.set	ENOSPC, 28
	.set	EROFS, 30
	.set	EOPNOTSUPP, 95
	.set	EDQUOT, 122
# An error of our own.
	.set	NOT_OURS, -255

	.set	AF_UNIX, 1
	.set	AT_FDCWD, -100
	.set	AT_SECURE, 23
	.set	F_OFD_SETLK, 37
	.set	F_OFD_SETLKW, 38
	.set	F_WRLCK, 1
	.set	F_UNLCK, 2
	.set	MADV_WIPEONFORK, 18
	.set	MADV_KEEPONFORK, 19
	.set	MAP_SHARED, 1
	.set	MAP_PRIVATE, 2
	.set	MAP_FIXED, 0x10
	.set	MAP_ANONYMOUS, 0x20
	.set	MSG_CMSG_CLOEXEC, 0x40000000
	.set	O_CLOEXEC, 0x80000
	.set	O_CREAT, 0x40
	.set	O_RDWR_NOCTTY_NONBLOCK, 0x902
	.set	PR_GET_DUMPABLE, 3
	.set	PR_GET_SECCOMP, 21
	.set	PR_GET_NO_NEW_PRIVS, 39
	.set	PROT_READ_WRITE, 3
	.set	PROT_READ_EXEC, 5
	.set	SA_SIGINFO, 4
	.set	SA_RESTORER, 0x4000000
	.set	SEEK_END, 2
	.set	SIG_IGN, 1
	.set	SIG_SETMASK, 2
	.set	SIGBUS, 7
	.set	SIGPIPE, 13
	.set	SIGXFSZ, 25
	.set	SOCK_STREAM, 1
	.set	STDERR, 2

# Variables lie in the zeroed pages below the code. A forked child finds the first page zero again.
	.set	is_attached, start - 8 * PAGE
	.set	is_attaching, is_attached + 1
	.set	image, start - 7 * PAGE
	.set	image_limit, image + 8
	.set	calls, image + 16
	.set	path, image + 24
	.set	path_end, image + 32
	.set	descriptor, image + 40
	.set	follows_forks, image + 48
	.set	is_redirected, image + 49
	.set	error, image + 56
	.set	lock_request, image + 64
	.set	filters, image + 96
	.set	pending_signals, image + 104
	.set	no_time, image + 112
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

	.macro	text name, string
\name:	.ascii	"\string"
	.set	\name\()_size, . - \name
	.endm

	.macro	say name
	mov	$STDERR, %edi
	lea	\name(%rip), %rsi
	mov	$\name\()_size, %edx
	system	write
	.endm
