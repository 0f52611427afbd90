"""Times variants of one program against each other.

A few long runs cannot resolve small differences on a shared machine. So there are many rounds of short runs,
pinned to one core and shuffled, and only runs of the same round are compared.
"""

import math
import os
import random
import shutil
import statistics
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .process import BenchError, children_cpu
from .programs import ENVIRONMENT, Program

RESAMPLES = 2000
# Where a file lies in memory moves its time by a percent or two, so no one copy is trusted.
ROUNDS_PER_COPY = 5

Run = tuple[float, tuple[int, bytes]]
Pairing = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class Ratio:
    """A median of paired ratios, with its 95% bootstrap interval."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.3f} ({self.low:.3f} to {self.high:.3f})"


def ratio(*pairings: Pairing) -> Ratio:
    """The first series over the second. Several pairings give their geometric mean."""
    groups = [[math.log(a / b) for a, b in zip(*pairing, strict=True)] for pairing in pairings]
    dice = random.Random(1)

    def centre(samples: list[list[float]]) -> float:
        return math.exp(statistics.fmean(map(statistics.median, samples)))

    resampled = sorted(centre([dice.choices(group, k=len(group)) for group in groups]) for _ in range(RESAMPLES))
    return Ratio(centre(groups), resampled[RESAMPLES // 40], resampled[-RESAMPLES // 40])


def stage(binary: Path, index: int, folder: Path) -> Path:
    """A copy that is not cached: the length of its path and the way its pages came in both affect speed."""
    copy = folder / f"variant{index:02}"
    copy.unlink(missing_ok=True)
    with binary.open("rb") as source, copy.open("wb") as target:
        shutil.copyfileobj(source, target)
        target.flush()
        os.fsync(target.fileno())
        os.posix_fadvise(target.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    copy.chmod(0o755)
    return copy


def run_once(program: Program, binary: Path, folder: Path) -> Run:
    """The processor seconds of one run, then its exit status and output."""
    before = children_cpu()
    command = program.command(binary, program.timing)
    done = subprocess.run(command, cwd=folder, env=ENVIRONMENT, capture_output=True, check=False)
    return children_cpu() - before, (done.returncode, done.stdout)


def run_together(program: Program, binaries: Sequence[Path], folder: Path) -> list[Run]:
    """Like `run_once` for each, but all at once. On one core they take turns, and so meet the same noise."""
    printed = [binary.with_suffix(".printed") for binary in binaries]
    children = []
    for binary, path in zip(binaries, printed, strict=True):
        with path.open("wb") as output:
            command = program.command(binary, program.timing)
            children.append(
                subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, stdout=output, stderr=subprocess.DEVNULL)
            )
    runs = []
    for child, path in zip(children, printed, strict=True):
        before = children_cpu()
        status = child.wait()
        runs.append((children_cpu() - before, (status, path.read_bytes())))
    return runs


def time_variants(
    program: Program, variants: Mapping[str, Path], rounds: int, folder: Path, *, together: bool = False
) -> dict[str, list[float]]:
    """The seconds of each variant in each round. Every run must print what the input prints."""
    _, expected = run_once(program, program.binary, folder)
    if expected[0] or not expected[1]:
        raise BenchError(f"{program.binary} fails on {program.timing}")
    seconds: dict[str, list[float]] = {name: [] for name in variants}

    def run_round(copies: list[tuple[str, Path]]) -> dict[str, float]:
        random.shuffle(copies)
        paths = [path for _, path in copies]
        runs = run_together(program, paths, folder) if together else [run_once(program, it, folder) for it in paths]
        for (name, _), (_, result) in zip(copies, runs, strict=True):
            if result != expected:
                raise BenchError(f"{name} ({variants[name]}) differs from the input, with exit status {result[0]}")
        return {name: spent for (name, _), (spent, _) in zip(copies, runs, strict=True)}

    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        for done in range(rounds):
            if done % ROUNDS_PER_COPY == 0:
                copies = [(name, stage(binary, index, folder)) for index, (name, binary) in enumerate(variants.items())]
                run_round(copies)
            for name, spent in run_round(copies).items():
                seconds[name].append(spent)
    finally:
        os.sched_setaffinity(0, cores)
    return seconds
