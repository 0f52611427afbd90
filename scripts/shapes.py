#!/usr/bin/env python3
"""Runs each command on programs that are large in one way, at a size N and at ten times that.

Prints processor seconds and peak memory as a Markdown table. Cost should grow as the job does, so a row
is marked, and the exit status is 1, where either grows more than 15 times.

  scripts/shapes.py
  scripts/shapes.py landing_pads aliases --percent 10
"""

import argparse
import json
import os
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from benchmark.process import ROOT, BenchError, Command, Cost, llvm_tool, measure, run, say

GREATEST_GROWTH = 15
# Shorter times are mostly the start of a process, and the clock's ticks.
LEAST_SECONDS = 0.02
BRANCHING = "test $1, %edi\njz 1f\ninc %eax\n1: ret"


@dataclass(frozen=True)
class Shape:
    """Assembly with a function `f`, which `main` calls with many arguments."""

    text: str
    new_names: dict[str, str] = field(default_factory=dict)
    profile: str | None = None  # To apply in place of the measured one.


def function(name: str, body: str) -> str:
    start = f".text\n.p2align 4\n.type {name}, @function\n{name}:\n.cfi_startproc\n"
    return f"{start}{body}\n.cfi_endproc\n.size {name}, . - {name}\n"


def with_frame(body: str) -> str:
    return f"push %rbx\n.cfi_adjust_cfa_offset 8\n{body}\npop %rbx\n.cfi_adjust_cfa_offset -8\nret"


def landing_pads(size: int) -> Shape:
    """One function of N calls, each with a landing pad of its own."""
    numbers = range(size)
    calls = with_frame("".join(f".Lcall{n}: call leaf\n" for n in numbers))
    pads = "".join(f".Lpad{n}: mov ${n}, %esi\njmp .Lresume\n" for n in numbers)
    sites = "".join(f".uleb128 .Lcall{n} - f, 5, .Lpad{n} - f, 0\n" for n in numbers)
    unwinding = ".cfi_personality 0x9b, personality\n.cfi_lsda 0x1b, .Lsites\n"
    resume = ".Lresume: mov %rax, %rdi\ncall _Unwind_Resume@PLT"
    return Shape(
        function("leaf", BRANCHING)
        + function("f", f"{unwinding}{calls}\n.cfi_adjust_cfa_offset 8\n{pads}{resume}")
        + f'.section .gcc_except_table, "a"\n.Lsites: .byte 0xff, 0xff, 1\n.uleb128 2f - 1f\n1:\n{sites}2:\n'
        + ".data\npersonality: .quad __gxx_personality_v0\n"
    )


def inlined_calls(size: int) -> Shape:
    """One function of N blocks, each with a call that is inlined and has a side exit."""
    callee = "mov %edi, %ebx\ntest $0xf0000000, %edi\njnz 1f\ncall getpid@PLT\n1: lea 1(%rbx), %edi"
    calls = f".rept {size}\ncall callee\ntest %edi, %edi\njz 1f\n1:\n.endr"
    return Shape(function("callee", with_frame(callee)) + function("f", with_frame(calls)))


def random_flow(size: int) -> Shape:
    """One function of N steps, each of which may branch to any other."""
    dice = random.Random(size)
    step = "imul $1664525, %edi\nadd $1013904223, %edi\ndec %ecx\njs .Lend\ntest $0x300000, %edi\n"
    steps = "".join(f".Lstep{n}: {step}jz .Lstep{dice.randrange(size)}\n" for n in range(size))
    return Shape(function("f", f"mov ${size}, %ecx\n{steps}.Lend: ret"))


def aliases(size: int) -> Shape:
    """One function with N names."""
    names = "".join(f".type alias{n}, @function\n.set alias{n}, f\n" for n in range(size))
    return Shape(function("f", BRANCHING) + names)


def namesakes(size: int) -> Shape:
    """N static functions of one name."""
    names = [f"twin{n}" for n in range(size)]
    twins = "".join(function(name, f"add ${n}, %edi\n{BRANCHING}") for n, name in enumerate(names))
    caller = function("f", with_frame("".join(f"call {name}\n" for name in names)))
    return Shape(twins + caller, new_names=dict.fromkeys(names, "twin"))


def clusters(size: int) -> Shape:
    """One function of N blocks of 7 bytes, each in a cluster of its own."""
    body = ".rept " + str(size) + "\ninc %eax\ncmp $1, %eax\njz 1f\n1:\n.endr\nret"
    return Shape(function("f", body), profile="v1\nf f\n" + "".join(f"c {7 * n}\n" for n in range(size)))


def interpreters(size: int) -> Shape:
    """N threaded interpreters, each with the square of its 1,000 handlers in edges."""

    def interpreter(n: int) -> str:
        handler = "1: jmp *(%rdx, %rdi, 8)\n.data\n.quad 1b\n.text"
        start = f"lea .Ltable{n}(%rip), %rdx\nxor %edi, %edi\n.data\n.balign 8\n.Ltable{n}: .quad 2f\n.text"
        return function(f"run{n}", f"{start}\n.rept 1000\n{handler}\n.endr\n2: ret")

    calls = "".join(f"call run{n}\n" for n in range(size))
    return Shape("".join(map(interpreter, range(size))) + function("f", with_frame(calls)))


SHAPES: dict[Callable[[int], Shape], int] = {
    landing_pads: 20_000,
    inlined_calls: 5_000,
    random_flow: 20_000,
    aliases: 20_000,
    namesakes: 2_000,
    clusters: 6_000,
    # Ten are as many as the limit on indirect jumps allows.
    interpreters: 1,
}


def build(shape: Shape, binary: Path, *, is_edited: bool) -> Path:
    """The edited program has another instruction in `f`, so a profile of the first is stale."""
    loop = "mov $300, %ebx\n1: imul $0x9e3779b1, %ebx, %edi\ncall f\ndec %ebx\njnz 1b\nxor %eax, %eax"
    text = shape.text.replace("\nf:\n.cfi_startproc\n", "\nf:\n.cfi_startproc\nnot %esi\n") if is_edited else shape.text
    source, compiled, names = (binary.with_suffix(suffix) for suffix in (".s", ".o", ".names"))
    source.write_text(
        f'.section .note.GNU-stack, "", @progbits\n.globl main\n{function("main", with_frame(loop))}{text}'
    )
    names.write_text("".join(f"{old} {new}\n" for old, new in shape.new_names.items()))
    run(["g++", "-c", source, "-o", compiled])
    run([llvm_tool("llvm-objcopy"), "--redefine-syms", names, compiled])
    run(["g++", compiled, "-o", binary])
    return binary


def costs(restitch: Path, shape: Shape, folder: Path, runs: int) -> dict[str, Cost]:
    def least(command: Command) -> Cost:
        return min((measure(command, None) for _ in range(runs)), key=lambda cost: cost.cpu_seconds)

    folder.mkdir()
    binary, edited = build(shape, folder / "app", is_edited=False), build(shape, folder / "next", is_edited=True)
    counting, counts, measured, given, output = (
        folder / name for name in ("counting", "counts", "measured", "given", "output")
    )
    found = {"instrument": least([restitch, "instrument", binary, "-o", counting])}
    # A function that is left alone costs nothing, at any size.
    if skipped := json.loads(run([restitch, "instrument", binary, "-o", counting, "--json"]))["skipped"]:
        raise BenchError(f"{skipped[0]['function']} is skipped, as {skipped[0]['reason']}")
    run([counting], env={"RESTITCH_COUNTS": str(counts)})
    found["profile"] = least([restitch, "profile", binary, counts, "-o", measured])
    given.write_text(shape.profile or measured.read_text())
    commands: dict[str, Command] = {
        "rewrite": ["rewrite", binary, "--profile", given, "--no-verify", "-o", output],
        "stale rewrite": ["rewrite", edited, "--profile", measured, "--no-verify", "-o", folder / "adapted"],
        "verify": ["verify", binary, output],
        "dump": ["dump", binary],
        "dump of the output": ["dump", output],
        "diff": ["diff", binary, output, "--profile", measured],
    }
    found |= {name: least([restitch, *command]) for name, command in commands.items()}
    run([output])
    return found


def main() -> int:
    known = {make.__name__: make for make in SHAPES}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("shapes", nargs="*", metavar="SHAPE", help=f"{', '.join(known)} (default: all)")
    add("--percent", type=int, default=100, help="scale each shape's N (default: %(default)s)")
    add("--runs", type=int, default=3, choices=range(1, 10), metavar="N", help="keep the fastest of N (default: 3)")
    add("--restitch", type=Path, default=os.getenv("RESTITCH_BIN"), help="default: $RESTITCH_BIN, or a release build")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(known):
        parser.error(f"unknown shape {min(unknown)!r}: choose from {', '.join(known)}")
    if options.restitch is None:
        run(["cargo", "build", "--quiet", "--release"], ROOT)
        options.restitch = ROOT / "target/release/restitch"

    status = 0
    print("| shape | N | command | CPU s | at 10 N | MiB | at 10 N | |\n|---|---|---|---|---|---|---|---|")
    for name in options.shapes or known:
        size = max(SHAPES[known[name]] * options.percent // 100, 1)
        with tempfile.TemporaryDirectory() as folder:
            small, large = (
                costs(options.restitch, known[name](n), Path(folder, str(n)), options.runs) for n in (size, 10 * size)
            )
        for command, (a, b) in {command: (small[command], large[command]) for command in small}.items():
            growth = max(b.cpu_seconds / max(a.cpu_seconds, LEAST_SECONDS), b.peak_mib / a.peak_mib)
            mark = f"{growth:.0f} times" if growth > GREATEST_GROWTH else ""
            status |= bool(mark)
            figures = f"{a.cpu_seconds:.2f} | {b.cpu_seconds:.2f} | {a.peak_mib:.0f} | {b.peak_mib:.0f}"
            print(f"| {name} | {size:,} | {command} | {figures} | {mark} |", flush=True)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (BenchError, OSError) as error:
        say(f"stopped: {error}")
        sys.exit(2)
