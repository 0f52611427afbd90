"""Counts that do not depend on the machine's load."""

import re
import struct
from dataclasses import dataclass
from pathlib import Path

from .process import run
from .programs import ENVIRONMENT, Program
from .timing import stage


@dataclass(frozen=True)
class Counts:
    instructions: int
    # Taken jumps plus calls: callgrind takes a jump into another symbol, such as F.cold, for a call.
    transfers: int
    instruction_misses: int


def hide_debug_sections(binary: Path) -> None:
    """Renames them in place. Debian's valgrind stops at DWARF 5, and stripping breaks BOLT's output."""
    with binary.open("r+b") as file:
        table, entry_size, names_index = struct.unpack("<40xQ10xH2xH", file.read(64))
        file.seek(table + names_index * entry_size)
        offset, size = struct.unpack("<24xQQ", file.read(40))
        file.seek(offset)
        names = file.read(size)
        file.seek(offset)
        file.write(names.replace(b".debug_", b".hidden"))


def count(program: Program, binary: Path, folder: Path) -> Counts:
    copy, result = stage(binary, 0, folder), folder / "callgrind.out"
    hide_debug_sections(copy)
    valgrind = ["valgrind", "--tool=callgrind", "--cache-sim=yes", "--collect-jumps=yes", "--dump-instr=yes"]
    run([*valgrind, f"--callgrind-out-file={result}", copy, program.timing], folder, ENVIRONMENT)
    text = result.read_text(errors="replace")
    events, totals = (re.findall(rf"(?m)^{key}: (.*)", text)[0].split() for key in ("events", "totals"))
    total = dict(zip(events, map(int, totals), strict=False))
    transfers = sum(map(int, re.findall(r"(?m)^(?:jump|jcnd|calls)=(\d+)", text)))
    return Counts(total["Ir"], transfers, total["I1mr"])
