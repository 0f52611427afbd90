"""BOLT's side: its instrumented program, its outputs under several sets of flags, and the best of those."""

import json
from dataclasses import dataclass
from pathlib import Path

from .machine import needs_aligned_branches
from .process import BenchError, Command, Cost, llvm_tool, measure, run, say
from .programs import Program, cache_entry, cached
from .timing import ratio, run_once, time_variants

USUAL = (
    "-reorder-blocks=ext-tsp",
    "-reorder-functions=cdsort",
    "-split-functions",
    "-split-all-cold",
    "-split-eh",
    "-update-debug-sections",
)
EXTRA = (
    "-icf",
    "-plt=hot",
    "-peepholes=all",
    "-indirect-call-promotion=all",
    "-inline-small-functions",
    "-simplify-rodata-loads",
)
# Without -strict, BOLT leaves computed-goto interpreter loops alone.
FLAG_SETS = {
    "usual": USUAL,
    "extra": (*USUAL, *EXTRA),
    "extra-hugify": (*USUAL, *EXTRA, "-hugify"),
    "strict": (*USUAL, "-strict"),
    "strict-extra": (*USUAL, *EXTRA, "-strict"),
    "strict-cdsplit": (*USUAL, "-split-strategy=cdsplit", "-strict"),
}
# Where the processor calls for it, the best set is also tried with each of these, as SET+NAME.
BRANCH_ALIGNMENTS = {
    "jumps": ("-x86-branches-within-32B-boundaries",),
    "jumps-by-prefixes": ("-x86-branches-within-32B-boundaries", "-x86-pad-max-prefix-size=5"),
    "transfers": ("-x86-align-branch-boundary=32", "-x86-align-branch=fused+jcc+jmp+call+ret+indirect"),
}
# -strict needs an instrumented run of its own, which is long for clang, and clang has no such loop.
NEVER_STRICT = ("clang",)
# BOLT refuses -plt for a lazily bound program whose dynamic section has no flags to set.
NEVER_PLT = ("python",)
CHOOSING_ROUNDS = 15


@dataclass(frozen=True)
class Product:
    binary: Path
    cost: Cost


def flags_of(program: Program, flag_set: str) -> tuple[str, ...]:
    base, _, alignment = flag_set.partition("+")
    flags = FLAG_SETS[base] + BRANCH_ALIGNMENTS.get(alignment, ())
    return tuple(flag for flag in flags if not (flag.startswith("-plt") and program.name in NEVER_PLT))


def instrument(program: Program, *, strict: bool, again: bool) -> Product:
    """The instrumented program. Its profile of the training workload lies beside it."""
    # The relative path keeps later runs, in other folders, from overwriting that profile.
    flags = ["-instrument", "-instrumentation-file=profile.fdata", *(["-strict"] if strict else [])]
    folder = cache_entry(program, "bolt-instrumented", flags)
    binary = folder / program.name

    def make(_: Path) -> Cost:
        cost = measure([llvm_tool("llvm-bolt"), program.with_relocations, *flags, "-o", binary], binary)
        program.train(binary, folder)
        return cost

    return Product(binary, cached(folder, make, again=again))


def optimise(program: Program, flag_set: str, *, again: bool) -> Product:
    flags = flags_of(program, flag_set)
    folder = cache_entry(program, f"bolt-{flag_set}", flags)
    binary = folder / program.name

    def make(_: Path) -> Cost:
        profile = instrument(program, strict="-strict" in flags, again=False).binary.with_name("profile.fdata")
        cost = measure(
            [llvm_tool("llvm-bolt"), program.with_relocations, "-data", profile, *flags, "-o", binary], binary
        )
        if run_once(program, binary, folder)[1] != run_once(program, program.binary, folder)[1]:
            raise BenchError("its output does not behave like the input")
        return cost

    return Product(binary, cached(folder, make, again=again))


def from_samples(program: Program, recording: Path) -> Path:
    """`recording` must be of the file with relocations."""
    binary, profile, output = program.with_relocations, recording.with_suffix(".fdata"), recording.with_suffix(".bolt")
    run([llvm_tool("perf2bolt"), "-nl", "-p", recording, "-o", profile, binary])
    run([llvm_tool("llvm-bolt"), binary, "-data", profile, *USUAL, "-o", output])
    return output


def reusing_old_text(program: Program) -> Path:
    """The smallest output that BOLT makes, for its size alone."""
    flags = [*USUAL, "-use-old-text"]
    folder = cache_entry(program, "bolt-old-text", flags)
    profile = instrument(program, strict=False, again=False).binary.with_name("profile.fdata")
    binary = folder / program.name
    command: Command = [llvm_tool("llvm-bolt"), program.with_relocations, "-data", profile, *flags, "-o", binary]
    cached(folder, lambda _: measure(command, binary), again=False)
    return binary


def rank_flag_sets(program: Program, work: Path, *, again: bool) -> dict[str, float | None]:
    """Each set's time over the input's, or None if BOLT or its output fails.

    The ranking has rounds of its own, so that a lucky series cannot both win and be reported.
    """
    alignments = BRANCH_ALIGNMENTS if needs_aligned_branches() else {}
    record = cache_entry(program, "bolt-ranking", (FLAG_SETS, alignments, program.timing.read_bytes()))
    if again or not record.exists():
        names = [
            name for name, flags in FLAG_SETS.items() if "-strict" not in flags or program.name not in NEVER_STRICT
        ]
        times = race(program, names, work)
        if alignments:
            times = race(program, [*names, *(f"{best(times)}+{name}" for name in alignments)], work)
        record.write_text(json.dumps(times))
    ranking: dict[str, float | None] = json.loads(record.read_text())
    return ranking


def race(program: Program, flag_sets: list[str], work: Path) -> dict[str, float | None]:
    variants = {"input": program.binary}
    for name in flag_sets:
        try:
            variants[name] = optimise(program, name, again=False).binary
        except BenchError as error:
            say(f"{program.name}: BOLT fails with the flag set '{name}': {error}")
    say(f"{program.name}: ranking BOLT's flag sets")
    seconds = time_variants(program, variants, CHOOSING_ROUNDS, work, together=True)
    ratios = {name: ratio((series, seconds["input"])).median for name, series in seconds.items()}
    return {name: ratios.get(name) for name in flag_sets}


def best(ranking: dict[str, float | None]) -> str:
    working = [(time, name) for name, time in ranking.items() if time is not None]
    if not working:
        raise BenchError("BOLT fails with every flag set")
    return min(working)[1]
