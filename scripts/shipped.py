#!/usr/bin/env python3
"""Optimises programs and libraries as Debian ships them, and checks that they work as before.

Each has a workload in testdata/shipped, which trains it and must then print the same with the output as with
the input. No installed file is changed. The output must pass `restitch verify`, and at least 98% of the
profile's weight must be moved. A function that cannot be instrumented has no weight, so there is a second
measure: the share of the output's perf samples that fall in new code. `restitch diff` must find only
another layout, and all of the weight.
"""

import argparse
import difflib
import json
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from benchmark.process import ROOT, BenchError, run
from benchmark.programs import corpus

LIBRARIES = Path("/usr/lib/x86_64-linux-gnu")
LEAST_MOVED_PERCENT = 98
# Lower, because samples also fall on the jumps at old entries.
LEAST_SAMPLED_PERCENT = 95
LEAST_COMPARED_PERCENT = 99.9
# With so many, a share near the floor is known to about 0.7 points, 19 times in 20.
LEAST_SAMPLES = 4000
MOST_RUNS = 30


@dataclass(frozen=True)
class Subject:
    file: Path | None  # None stands for restitch itself.
    must_move: str | None = None
    needs_lua: bool = False
    mostly_assembly: bool = False


SUBJECTS = {
    "libsqlite3": Subject(LIBRARIES / "libsqlite3.so.0", "sqlite3VdbeExec"),
    "libcrypto": Subject(LIBRARIES / "libcrypto.so.3", mostly_assembly=True),
    "gdb": Subject(Path("/usr/bin/gdb"), needs_lua=True),
    "python": Subject(Path("/usr/bin/python3.11"), "_PyEval_EvalFrameDefault"),
    "libLLVM": Subject(LIBRARIES / "libLLVM.so.22.1"),
    "restitch": Subject(None, needs_lua=True),
}


def write_runner(name: str, folder: Path) -> Path:
    """A script that runs the workload on the file that is its argument, in an empty folder of a fixed name."""
    scratch = shlex.quote(str(folder / "scratch"))
    runner = folder / "workload.sh"
    runner.write_text(f"""set -euo pipefail
file=$1 corpus={shlex.quote(str(ROOT / "testdata/corpus"))}
lua={shlex.quote(str(corpus("lua")) if SUBJECTS[name].needs_lua else "")}
export LD_LIBRARY_PATH=${{file%/*}} PYTHONHASHSEED=0 PYTHONDONTWRITEBYTECODE=1
rm -rf {scratch} && mkdir {scratch} && cd {scratch}
source {shlex.quote(str(ROOT / f"testdata/shipped/{name}.sh"))}
""")
    return runner


def samples_by_section(data: Path, file: Path) -> Counter[str]:
    sections = [
        (name, int(offset, 16), int(size, 16))
        for name, offset, size in re.findall(
            r"\] (\S+) +PROGBITS +\w+ (\w+) (\w+) \w+ +AX", run(["readelf", "-SW", file]).decode()
        )
    ]
    script = run(["perf", "script", "-i", data, "--show-mmap-events", "-F", "ip,dso"]).decode(errors="replace")
    path = re.escape(str(file))
    mappings = {
        (int(start, 0), int(size, 0), int(offset, 0))
        for start, size, offset in re.findall(rf"(?m)\[(\w+)\((\w+)\) @ (\w+) .*\]: r-xp {path}$", script)
    }
    found: Counter[str] = Counter()
    for text, count in Counter(re.findall(rf"(?m)^ *(\w+) \({path}\)$", script)).items():
        address = int(text, 16)
        offsets = [address - start + offset for start, size, offset in mappings if 0 <= address - start < size]
        for name, start, size in sections:
            if offsets and 0 <= offsets[0] - start < size:
                found[name] += count
    return found


def sample(runner: Path, file: Path, data: Path) -> tuple[bytes, int, int]:
    """Runs the workload until there are enough samples. Gives what it printed, those in new code, and all."""
    perf: list[str | Path] = ["perf", "record", "-q", "--no-buildid-cache", "-e", "cpu-clock:u", "-F", "4000"]
    new = total = 0
    for _ in range(MOST_RUNS):
        printed = run([*perf, "-o", data, "--", "bash", runner, file])
        samples = samples_by_section(data, file)
        moved = sum(count for section, count in samples.items() if section.startswith(".text."))
        new, total = new + moved, total + moved + samples[".text"]
        if total >= LEAST_SAMPLES:
            return printed, new, total
    raise BenchError(f"{MOST_RUNS} runs gave only {total} samples")


def comparison_faults(restitch: Path, before: Path, after: Path, profile: Path) -> list[str]:
    comparison = json.loads(run([restitch, "diff", before, after, "--profile", profile, "--fail-if-worse", "--json"]))
    counts = {status: comparison["statuses"][status] for status in ("changed", "added", "removed")}
    faults = [f"diff finds {count} functions {status}" for status, count in counts.items() if count]
    if comparison["compared_percent"] < LEAST_COMPARED_PERCENT:
        faults.append(f"diff finds only {comparison['compared_percent']:.2f}% of the weight")
    return faults


def check(name: str, restitch: Path, folder: Path) -> tuple[str, list[str]]:
    """A row of the table, and what is wrong."""
    subject = SUBJECTS[name]
    file = subject.file or restitch
    # Both run from alike folders, so that neither finds anything beside it.
    before, after = folder / "old" / file.name, folder / "new" / file.name
    before.parent.mkdir(parents=True)
    after.parent.mkdir()
    shutil.copy(file, before)
    runner, profile, data = write_runner(name, folder), folder / "profile", folder / "perf.data"
    training: list[str | Path] = ["bash", "-c", 'bash "$@" >/dev/null', "train", runner, "{}"]
    summary = json.loads(
        run([restitch, "optimize", before, "-o", after, "--json", "--save-profile", profile, "--", *training])
    )
    run([restitch, "verify", before, after])

    expected = run(["bash", runner, before])
    actual, new, total = sample(runner, after, data)
    moved, sampled = summary["applied_percent"], 100 * new / total

    faults = comparison_faults(restitch, before, after, profile)
    if not expected or actual != expected:
        old, now = (output.decode(errors="replace").splitlines() for output in (expected, actual))
        faults.append("\n".join(["the output differs:", *list(difflib.unified_diff(old, now, lineterm=""))[:40]]))
    if not new:
        faults.append("no sample fell in new code")
    if not subject.mostly_assembly and (moved < LEAST_MOVED_PERCENT or sampled < LEAST_SAMPLED_PERCENT):
        faults.append("too little was moved")
    if subject.must_move and (
        not re.search(rf"(?m)^f .*\b{subject.must_move}\b", profile.read_text())
        or any(skip["function"] == subject.must_move for skip in summary["skipped"])
    ):
        faults.append(f"{subject.must_move} was not moved")
    cells = [name, f"{summary['rewritten']:,}", f"{moved:.2f}%", f"{sampled:.1f}% of {total:,}", expected.count(b"\n")]
    return "| " + " | ".join(map(str, cells)) + " |", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("subjects", nargs="*", metavar="SUBJECT", help=f"{', '.join(SUBJECTS)} (default: all)")
    add("--restitch", type=Path, default=os.getenv("RESTITCH_BIN"), help="default: $RESTITCH_BIN, or a release build")
    add("--no-suite", action="store_true", help="do not run the test suite on the optimised restitch")
    add("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and keep it")
    options = parser.parse_args()
    if unknown := set(options.subjects) - set(SUBJECTS):
        parser.error(f"unknown subject {min(unknown)!r}: choose from {', '.join(SUBJECTS)}")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists: give --keep a new folder")
    if options.restitch is None:
        run(["cargo", "build", "--quiet", "--release"], ROOT)
        options.restitch = ROOT / "target/release/restitch"

    failed = False
    print(
        "| | functions moved | of the profile's weight | samples in new code | lines compared |\n|---|---|---|---|---|"
    )
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as work:
        for name in options.subjects or SUBJECTS:
            folder = Path(work, name).resolve()
            try:
                row, faults = check(name, options.restitch.resolve(), folder)
                print(row, flush=True)
                if SUBJECTS[name].file is None and not options.no_suite:
                    optimised = folder / "new" / options.restitch.resolve().name
                    run(["sh", "-c", "cargo test --quiet --test suite >&2"], ROOT, {"RESTITCH_BIN": str(optimised)})
            except (BenchError, OSError) as error:
                faults = [str(error)]
            for fault in faults:
                print(f"shipped: {name}: {fault}", file=sys.stderr)
            failed |= bool(faults)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
