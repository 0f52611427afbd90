#!/usr/bin/env python3
"""Runs real projects' own test suites on their optimised binaries, and compares the results test by test.

Binaries and sources come from Debian and are unpacked in the cache, never installed. Each project has a script in
testdata/suites. A small part of the suite trains the binary, so the rest also takes paths that were cold. The results
of the unoptimised binary are cached until the script changes. Servers listen only on loopback or Unix sockets.
"""

import argparse
import hashlib
import json
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmark import debian
from benchmark.process import ROOT, BenchError, run

CACHE = Path(os.getenv("RESTITCH_CORPUS") or ROOT / "target/corpus").resolve() / "suites"
LEAST_MOVED_PERCENT = 95
LEAST_PASSED_SHARE = 0.8


@dataclass(frozen=True)
class Project:
    binary: str
    packages: list[str]  # The first holds the binary.
    needs_source: bool = True


# The slowest come first.
PROJECTS = {
    "python": Project(
        "usr/bin/python3.11",
        ["python3.11-minimal", "libpython3.11-minimal", "libpython3.11-stdlib", "libpython3.11-testsuite"],
        needs_source=False,
    ),
    "php": Project("usr/bin/php8.2", ["php8.2-cli"]),
    "postgres": Project(
        "usr/lib/postgresql/15/bin/postgres", ["postgresql-15", "postgresql-client-15", "postgresql-server-dev-15"]
    ),
    "redis": Project("usr/bin/redis-check-rdb", ["redis-tools"]),
    "perl": Project("usr/bin/perl", ["perl-base", "libperl5.36", "perl-modules-5.36"]),
}


def fetch(name: str) -> Path:
    """The folder with the project's `root` and `source`, and its `version`."""
    project, folder = PROJECTS[name], CACHE / name
    if not (folder / "version").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        debian.unpack(project.packages, folder / "root")
        source, version = debian.source_of(project.packages[0])
        if project.needs_source:
            debian.unpack_source(source, version, folder / "source", CACHE / "apt")
        (folder / "version").write_text(version)
    return folder


def suite_command(name: str, binary: Path | str, part: str, work: Path) -> list[str | Path]:
    """Puts `binary` in the project's place, in a copy of its files, and runs the `training` part or `all`."""
    script = """set -euo pipefail
        cache=$1 work=$2 part=$3 root=$2/root source=$1/source
        mkdir -m 755 "$work" && cp -a "$cache/root" "$root" && install "$4" "$root/$5" && cd "$work"
        export LD_LIBRARY_PATH=$root/usr/lib/x86_64-linux-gnu HOME=$work LC_ALL=C.UTF-8
        source "$6" >"$work.results" 2>"$work.log" </dev/null || { tail -n 20 "$work.log" >&2; exit 1; }"""
    # A job in the background inherits ignored signals, which tests notice.
    shell = ["env", "--default-signal", "timeout", "1800", "bash", "-c", script, name]
    return [*shell, CACHE / name, work, part, binary, PROJECTS[name].binary, script_of(name)]


def script_of(name: str) -> Path:
    return ROOT / f"testdata/suites/{name}.sh"


def run_suite(name: str, binary: Path, work: Path) -> str:
    """A line for each test: `ok` or another word, and its name."""
    run(suite_command(name, binary, "all", work))
    return work.with_suffix(".results").read_text(errors="replace")


def unoptimised_results(name: str, binary: Path, folder: Path, is_fresh: bool) -> str:
    saved = CACHE / name / f"results-{hashlib.sha256(script_of(name).read_bytes()).hexdigest()[:16]}"
    if is_fresh or not saved.exists():
        saved.write_text(run_suite(name, binary, folder / "old"))
    return saved.read_text()


def check(name: str, restitch: Path | None, folder: Path, is_fresh: bool) -> tuple[str, list[str]]:
    """A row of the table, and what is wrong."""
    folder.mkdir(mode=0o755)
    # A copy, since the training reads the cached file, which would draw a warning.
    before, after = folder / "input", folder / "optimised"
    shutil.copy(CACHE / name / "root" / PROJECTS[name].binary, before)
    expected = Counter(unoptimised_results(name, before, folder, is_fresh).splitlines())
    passed = sum(count for line, count in expected.items() if line.startswith("ok "))
    cells = [name, (CACHE / name / "version").read_text(), f"{expected.total():,}", f"{passed:,}"]
    faults = ["too few tests pass unoptimised"] if passed <= LEAST_PASSED_SHARE * expected.total() else []

    if restitch:
        start, training = time.monotonic(), suite_command(name, "{}", "training", folder / "training")
        summary = json.loads(run([restitch, "optimize", before, "-o", after, "--json", "--", *training]))
        actual = Counter(run_suite(name, after, folder / "new").splitlines())
        differences = [f"only unoptimised: {line}" for line in expected - actual]
        differences += [f"only optimised: {line}" for line in actual - expected]
        faults += differences[:40]
        # Such as a function that the verifier rejects. Debian's debug files are not fetched.
        faults += [warning for warning in summary["warnings"] if not warning.startswith(".gnu_debuglink")]
        if summary["applied_percent"] < LEAST_MOVED_PERCENT:
            faults.append("too little was moved")
        cells += [f"{len(differences):,}", f"{summary['rewritten']:,}", f"{time.monotonic() - start:.0f}"]
    return "| " + " | ".join(cells) + " |", faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("projects", nargs="*", metavar="PROJECT", help=f"{', '.join(PROJECTS)} (default: all)")
    add("--restitch", type=Path, default=os.getenv("RESTITCH_BIN"), help="default: $RESTITCH_BIN, or a release build")
    add("--prepare", action="store_true", help="only fetch the projects and cache their unoptimised results")
    add("--fresh", action="store_true", help="run the unoptimised binaries again")
    add("--jobs", type=int, default=os.cpu_count(), help="how many projects run at once (default: one a processor)")
    options = parser.parse_args()
    if unknown := set(options.projects) - set(PROJECTS):
        parser.error(f"unknown project {min(unknown)!r}: choose from {', '.join(PROJECTS)}")
    names = list(dict.fromkeys(options.projects or PROJECTS))
    try:
        for name in names:
            fetch(name)
        if options.restitch is None and not options.prepare:
            run(["cargo", "build", "--quiet", "--release"], ROOT)
            options.restitch = ROOT / "target/release/restitch"
    except BenchError as error:
        print(f"suites: {error}", file=sys.stderr)
        return 2

    work = Path(tempfile.mkdtemp(prefix="suites-"))
    work.chmod(0o755)  # PostgreSQL does not run as root.

    def is_sound(name: str) -> bool:
        try:
            row, faults = check(
                name, None if options.prepare else options.restitch.resolve(), work / name, options.fresh
            )
            print(row, flush=True)
        except (BenchError, OSError) as error:
            faults = [str(error)]
        for fault in faults:
            print(f"suites: {name}: {fault}", file=sys.stderr)
        return not faults

    print("| | version | tests | pass | results that differ | functions moved | seconds |\n" + "|---" * 7 + "|")
    with ThreadPoolExecutor(options.jobs) as pool:
        verdicts = list(pool.map(is_sound, names))
    if all(verdicts):
        shutil.rmtree(work)
    else:
        print(f"suites: the files are kept in {work}", file=sys.stderr)
    return int(not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
