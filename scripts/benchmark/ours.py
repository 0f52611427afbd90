"""restitch's side: its steps, its profiles with lines removed, and clang's relink from its profile."""

import math
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .process import Command, Cost, measure, run
from .programs import CORPUS_SCRIPT, ENVIRONMENT, Program, cache_entry, cached, corpus

SAMPLE_NANOSECONDS = 100_000
CLONE_ID = re.compile(r"\b(\d+)\.\d+\b")


@dataclass(frozen=True)
class Outcome:
    instrumented: Path
    counts: Path
    profile: Path
    output: Path
    costs: dict[str, Cost]


def optimise(restitch: Command, program: Program, folder: Path, *, verify: bool) -> Outcome:
    """Takes the steps of `restitch optimize` one by one, to learn the cost of each."""
    folder.mkdir()
    binary = program.binary
    instrumented, counts, profile, output = (folder / name for name in ("instrumented", "counts", "profile", "output"))
    costs = {"instrument": measure([*restitch, "instrument", binary, "-o", instrumented], instrumented)}
    program.train(instrumented, folder, counts)
    costs["profile"] = lay_out(restitch, program, counts, (), profile)
    costs["rewrite"] = rewrite(restitch, program, profile, output)
    if verify:
        costs["verify"] = measure([*restitch, "verify", binary, output], None)
    return Outcome(instrumented, counts, profile, output, costs)


def lay_out(restitch: Command, program: Program, counts: Path, flags: Sequence[str], profile: Path) -> Cost:
    return measure([*restitch, "profile", *flags, program.binary, counts, "-o", profile], profile)


def rewrite(restitch: Command, program: Program, profile: Path, output: Path) -> Cost:
    """With its verification, as users run it."""
    return measure([*restitch, "rewrite", program.binary, "--profile", profile, "-o", output], output)


def from_samples(restitch: Command, program: Program, folder: Path, wanted: int) -> tuple[Path, Path, int]:
    """An output made from about `wanted` plain samples of the training workload, their file and their exact number."""
    data, profile, output = (folder / f"sampled.{suffix}" for suffix in ("data", "profile", "out"))

    def record(runs: int, period: int) -> int:
        repeat = ["sh", "-c", 'for _ in $(seq "$0"); do "$@"; done', str(runs)]
        perf = ["perf", "record", "-q", "--no-buildid-cache", "-e", "cpu-clock:u", "-c", str(period), "-o", str(data)]
        run([*perf, "--", *repeat, *program.command(program.binary, program.training)], folder, ENVIRONMENT)
        return run(["perf", "script", "-F", "pid", "-i", data]).count(b"\n")

    per_run = record(1, SAMPLE_NANOSECONDS)
    runs = math.ceil(wanted / per_run)
    samples = record(runs, SAMPLE_NANOSECONDS * runs * per_run // wanted)
    lay_out(restitch, program, data, (), profile)
    rewrite(restitch, program, profile, output)
    return output, data, samples


def relink(program: Program, profile: Path, *, again: bool) -> tuple[Path, Cost]:
    """The program as clang and lld build it from the profile."""
    plain = re.sub(r"(?m)^@(?!order\.|address\.).*\n", "", profile.read_text())
    folder = cache_entry(program, "relink", plain)
    binary = folder / program.name

    def make(_: Path) -> Cost:
        (folder / "profile").write_text(plain)
        # An empty corpus with only the sources in it, so that the whole compilation is measured.
        scratch = folder / "corpus"
        scratch.mkdir()
        for sources in program.binary.parents[1].glob(f"{program.name}-source-*/"):
            (scratch / sources.name).symlink_to(sources)
        env = {"RESTITCH_CORPUS": str(scratch), "RESTITCH_PROFILE": str(folder / "profile")}
        cost = measure([CORPUS_SCRIPT, f"{program.name}-relink"], None, env)
        corpus(f"{program.name}-relink", env).rename(binary)
        shutil.rmtree(scratch)
        return replace(cost, output_bytes=binary.stat().st_size)

    return binary, cached(folder, make, again=again)


def without_lines(profile: str, pattern: str) -> str:
    """Removes the lines that match. A function that loses its paths has its clones folded into their originals."""
    entries: list[str] = []
    for entry in re.split(r"(?m)^(?=f )", profile):
        kept = [line for line in entry.splitlines() if not re.search(pattern, line)]
        entries += kept if any(line.startswith("p ") for line in kept) else fold_clones(kept)
    return "\n".join(entries) + "\n"


def fold_clones(lines: list[str]) -> list[str]:
    placed = {block for line in lines if line.startswith("c ") for block in line.split()[1:]}
    folded = []
    for line in lines:
        kind, *fields = line.split() or [""]
        if kind == "c":
            # A clone leaves its place to its original, if that has none.
            blocks = []
            for block in fields:
                original = block.partition(".")[0]
                if block == original or original not in placed:
                    blocks.append(original)
                    placed.add(original)
            folded += [" ".join(["c", *blocks])] if blocks else []
        elif kind == "g":
            folded.append(" ".join(["g", *fold_counts(fields)]))
        else:
            folded.append(line)
    return folded


def fold_counts(fields: list[str]) -> list[str]:
    blocks: Counter[str] = Counter()
    edges: dict[str, Counter[str]] = {}
    for field in fields:
        (block, count), *successors = (item.split(":") for item in CLONE_ID.sub(r"\1", field).split(","))
        blocks[block] += int(count)
        for successor, taken in successors:
            edges.setdefault(block, Counter())[successor] += int(taken)
    return [
        ",".join(f"{id_}:{count}" for id_, count in [(block, total), *edges.get(block, Counter()).items()])
        for block, total in blocks.items()
    ]
