"""Runs tools, and records what each run costs."""

import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
Command = Sequence[str | Path]


class BenchError(Exception):
    """A tool or a measured program failed."""


@dataclass(frozen=True)
class Cost:
    """One step of a tool."""

    wall_seconds: float
    cpu_seconds: float
    peak_mib: float
    output_bytes: int
    load: float  # The machine's load average at the start, which shows how far to trust the wall time.


def say(message: str) -> None:
    print(f"bench: {message}", file=sys.stderr, flush=True)


def run(command: Command, cwd: Path | None = None, env: Mapping[str, str] | None = None) -> bytes:
    """Returns the command's output. `env` adds to the environment."""
    words = shlex.join(map(str, command))
    try:
        done = subprocess.run(command, cwd=cwd, env={**os.environ, **(env or {})}, capture_output=True, check=False)
    except OSError as error:
        raise BenchError(f"cannot run {words}: {error.strerror}") from error
    if done.returncode:
        raise BenchError(f"exit status {done.returncode} from {words}\n{done.stderr[-2000:].decode(errors='replace')}")
    return done.stdout


def measure(command: Command, output: Path | None, env: Mapping[str, str] | None = None) -> Cost:
    """Runs a tool that writes `output`."""
    # A direct child would inherit this interpreter's peak memory, so GNU time stands in between.
    with tempfile.NamedTemporaryFile("r") as usage:
        load, before, start = os.getloadavg()[0], children_cpu(), time.perf_counter()
        run(["/usr/bin/time", "-f", "%M", "-o", usage.name, *command], env=env)
        wall, cpu = time.perf_counter() - start, children_cpu() - before
        return Cost(wall, cpu, int(usage.read()) / 1024, output.stat().st_size if output else 0, load)


def children_cpu() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def llvm_tool(name: str) -> Path:
    return Path(run(["llvm-config-22", "--bindir"]).decode().strip(), name)
