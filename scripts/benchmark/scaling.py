"""The cost of one huge function, at sizes that double."""

import random
from pathlib import Path

from . import ours
from .process import BenchError, Command, Cost, run
from .programs import Program

SIZES = (25_000, 50_000, 100_000)
PASSES = 300


def source(blocks: int) -> str:
    """A `main` whose blocks branch on a random number: mostly a little ahead, at times back or far away."""
    dice = random.Random(blocks)
    lines = [".globl main", ".type main, @function", "main:", ".cfi_startproc"]
    lines += ["mov $1, %eax", "xor %esi, %esi", f"mov ${PASSES}, %ecx"]
    for block in range(blocks):
        kind = dice.random()
        if kind < 0.001:
            distance, odds = dice.randrange(-blocks // 50, blocks // 10), 64
        elif kind < 0.05:
            distance, odds = -dice.randrange(8), 4
        else:
            distance, odds = dice.randrange(2, 12), dice.choice((2, 2, 8, 64, 1024))
        lines += [
            f".L{block}:",
            "imul $1664525, %eax",
            f"add ${2 * dice.randrange(1 << 20) + 1}, %eax",
            "add %eax, %esi",
        ]
        lines += [f"cmp ${(1 << 32) // odds - 1}, %eax", f"jb .L{min(max(block + distance, 0), blocks)}"]
    lines += [f".L{blocks}:", "dec %ecx", "jnz .L0"]
    lines += ["push %rax", ".cfi_adjust_cfa_offset 8", "lea .Lformat(%rip), %rdi", "xor %eax, %eax", "call printf@PLT"]
    lines += ["pop %rax", ".cfi_adjust_cfa_offset -8", "xor %eax, %eax", "ret", ".cfi_endproc", ".size main, . - main"]
    lines += [".section .rodata", '.Lformat: .string "%u\\n"', '.section .note.GNU-stack, "", @progbits']
    return "\n".join(lines) + "\n"


def measure_size(restitch: Command, blocks: int, folder: Path) -> dict[str, Cost]:
    binary = folder / f"blocks{blocks}"
    assembly = binary.with_suffix(".s")
    assembly.write_text(source(blocks))
    run(["gcc", assembly, "-o", binary])
    program = Program(binary.name, binary, binary, assembly, assembly)
    outcome = ours.optimise(restitch, program, binary.with_suffix(".work"), verify=True)
    if b" main.__old\n" not in run(["nm", outcome.output]):
        raise BenchError(f"the function of {blocks} blocks was not moved")
    if run([outcome.output]) != run([binary]):
        raise BenchError(f"the function of {blocks} blocks computes something else")
    return outcome.costs
