# A conditional tail call in the middle of a mapped block, to the function that lies right behind.
# Clang's jumps to unreachable code go to the same place.
	.text
	.type pick, @function
pick:
	test %edi, %edi
	jne neighbour
	jmp .Lreturn
.Lreturn:
	ret
.Lend:
	.size pick, . - pick

	.type neighbour, @function
neighbour:
	ret
	.size neighbour, . - neighbour

	.globl main
	.type main, @function
main:
	.irp argument, 0, 1, 1
	mov $\argument, %edi
	call pick
	.endr
	xor %eax, %eax
	ret
	.size main, . - main

	.section .llvm_bb_addr_map, "o", @llvm_bb_addr_map, .text
	# Version and features, address, and blocks: each with its id, offset, size and flags.
	.byte 2, 0
	.quad pick
	.byte 2
	.uleb128 0, 0, .Lreturn - pick, 0
	.uleb128 1, 0, .Lend - .Lreturn, 1

	.section .note.GNU-stack, "", @progbits
