"""The cost of a rewrite alone: every function's blocks reversed, so that no tool spends time on choosing a layout."""

import re
import statistics
from dataclasses import replace
from pathlib import Path

from .process import ROOT, BenchError, Command, Cost, llvm_tool, measure, run
from .programs import corpus

ROUNDS = 5
COPIES = (5, 20)


def reversing_profile(binary: Path, prefix: str = "") -> str:
    listing = run([llvm_tool("llvm-readobj"), "--bb-addr-map", binary]).decode()
    functions: dict[str, list[str]] = {}
    for name, record in re.findall(r"Name: (\S+)(.*?)(?=Name: |\Z)", listing, re.DOTALL):
        if name.startswith(prefix):
            functions.setdefault(name, [it for it in reversed(re.findall(r"\bID: (\d+)", record)) if it != "0"])
    return "v1\n" + "".join(f"f {name}\nc 0 {' '.join(ids)}\n" for name, ids in functions.items())


def median_costs(commands: dict[str, Command], folder: Path) -> dict[str, Cost]:
    """The commands take turns. Each writes the file that has its name."""
    runs: dict[str, list[Cost]] = {name: [] for name in commands}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            (folder / name).unlink(missing_ok=True)
            runs[name].append(measure([*command, "-o", folder / name], folder / name))
    return {
        name: replace(
            costs[0],
            wall_seconds=statistics.median(it.wall_seconds for it in costs),
            cpu_seconds=statistics.median(it.cpu_seconds for it in costs),
        )
        for name, costs in runs.items()
    }


def beside_bolt(restitch: Command, folder: Path, *, with_dwarf: bool) -> dict[str, Cost]:
    binary, profile, workload = folder / "sqlite", folder / "reversed", ROOT / "testdata/corpus/train.sql"
    run([llvm_tool("llvm-objcopy"), *([] if with_dwarf else ["--strip-debug"]), corpus("sqlite-relocs"), binary])
    profile.write_text(reversing_profile(binary))
    bolt_flags = ["-lite=0", "-reorder-blocks=reverse", *(["-update-debug-sections"] if with_dwarf else [])]
    commands: dict[str, Command] = {
        "restitch": [*restitch, "rewrite", "--no-verify", binary, "--profile", profile],
        "BOLT": [llvm_tool("llvm-bolt"), binary, *bolt_flags],
    }
    costs = median_costs(commands, folder)
    for name in costs:
        if run([folder / name, workload]) != run([binary, workload]):
            raise BenchError(f"SQLite as {name} reverses it prints something else")
    return costs


def with_copies(restitch: Command, copies: int, folder: Path) -> dict[str, Cost]:
    """SQLite linked in many times. An entry of the profile applies to every static function of its name."""
    sqlite = corpus("sqlite-relocs")
    objects = sqlite.parents[1].glob("sqlite-objects-*/sqlite3.c.o")
    mapped = next(it for it in objects if b"llvm_bb_addr_map" in run([llvm_tool("llvm-readelf"), "-S", it]))
    copy, main, binary, profile = (folder / name for name in ("copy.o", "main.c", "large", "reversed"))
    run([llvm_tool("llvm-objcopy"), "--wildcard", "--localize-symbol=*", mapped, copy])
    main.write_text("int main(void) { return 0; }\n")
    run(["clang-22", "-fuse-ld=lld", main, *[copy] * copies, "-lm", "-o", binary])
    profile.write_text(reversing_profile(sqlite, "sqlite3"))
    return median_costs({"restitch": [*restitch, "rewrite", "--no-verify", binary, "--profile", profile]}, folder)


def measure_all(restitch: Command, folder: Path) -> dict[str, dict[str, Cost]]:
    return {
        "SQLite without DWARF": beside_bolt(restitch, folder, with_dwarf=False),
        "SQLite with DWARF": beside_bolt(restitch, folder, with_dwarf=True),
    } | {f"{copies} copies with DWARF": with_copies(restitch, copies, folder) for copies in COPIES}
