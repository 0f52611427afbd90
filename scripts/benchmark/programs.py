"""The measured programs, and the cache of what is made from them."""

import fcntl
import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from .process import ROOT, Cost, llvm_tool, run, say

CORPUS_SCRIPT = ROOT / "scripts/corpus.sh"
EXTENSIONS = {
    "sqlite": "sql",
    "lua": "lua",
    "zstd": "jobs",
    "python": "py",
    "clang": "cpp",
    "rhai": "rhai",
    "redis": "awk",
}
# These can be built again with PGO and LTO, and NAME-pgo is then a program too.
WITH_PGO = ("sqlite", "lua", "zstd", "rhai", "redis")
NAMES = (*EXTENSIONS, *(f"{name}-pgo" for name in WITH_PGO))
WITH_ADDRESS_MAP = ("sqlite", "lua", "zstd")
# The whole environment of a measured run. Hashing is seeded, so that each run does the same work.
ENVIRONMENT = {"PYTHONHASHSEED": "0", "RESTITCH_COUNTS": "timing.counts"}


@dataclass(frozen=True)
class Program:
    name: str
    binary: Path
    with_relocations: Path
    training: Path
    timing: Path
    launcher: tuple[str | Path, ...] = ()

    def command(self, binary: Path, workload: Path) -> list[str | Path]:
        return [*self.launcher, binary, workload]

    def train(self, binary: Path, folder: Path, counts: Path | None = None) -> None:
        environment = ENVIRONMENT | ({"RESTITCH_COUNTS": str(counts)} if counts else {})
        run(self.command(binary, self.training), folder, environment)


def corpus(name: str, env: dict[str, str] | None = None) -> Path:
    return Path(run([CORPUS_SCRIPT, name], env=env).decode().strip())


def build(name: str) -> Program:
    project, binary = name.removesuffix("-pgo"), corpus(name)
    workloads = [ROOT / f"testdata/corpus/{kind}.{EXTENSIONS[project]}" for kind in ("train", "time")]
    launcher: tuple[str | Path, ...] = ()
    if project == "redis":
        launcher = ("/bin/sh", ROOT / "testdata/corpus/redis-run.sh")
        for at, script in enumerate(workloads):
            workloads[at] = binary.with_name(f"{script.stem}.commands")
            workloads[at].write_bytes(run(["awk", "-f", script]))
    return Program(name, binary, corpus(f"{name}-relocs"), workloads[0], workloads[1], launcher)


def text_bytes(binary: Path) -> int:
    rows = (line.split() for line in run([llvm_tool("llvm-size"), "-A", binary]).decode().splitlines())
    return sum(int(row[1]) for row in rows if row and row[0] == ".text")


def cache_entry(program: Program, step: str, recipe: object) -> Path:
    """A path that changes with the program, its training workload and the recipe."""
    facts = repr((program.with_relocations.parent.name, program.training.read_bytes(), recipe))
    folder = program.binary.parents[1] / "bench"
    folder.mkdir(exist_ok=True)
    return folder / f"{program.name}-{step}-{hashlib.sha256(facts.encode()).hexdigest()[:12]}"


def cached(folder: Path, make: Callable[[Path], Cost], *, again: bool) -> Cost:
    """Lets `make` fill the folder unless it has done so before, and returns what that cost."""
    record = folder / "cost.json"
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if again or not record.exists():
            say(f"making {folder.name}")
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            record.write_text(json.dumps(asdict(make(folder))))
        return Cost(**json.loads(record.read_text()))
