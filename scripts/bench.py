#!/usr/bin/env python3
"""Measures restitch beside BOLT and a clang relink, on real programs, and prints Markdown tables.

Each program is trained on one workload and timed on another, and every timed run must print what the input
prints. BOLT's and clang's products are cached beside the corpus, with their cost.

  scripts/bench.py --remeasure --callgrind          everything, on a quiet machine
  scripts/bench.py lua --quick --without clones='^p '
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from benchmark import bolt, callgrind, ours, programs, report, reversal, scaling
from benchmark.process import ROOT, BenchError, run, say
from benchmark.programs import Program
from benchmark.report import BOLT, INPUT, PGO, RESTITCH, Result
from benchmark.sizes import stripped_bytes
from benchmark.timing import time_variants

PARTS = ("restitch", "bolt", "pgo", "relink", "instrumented", "samples", "verify", "scaling", "reversal")
QUICK_PARTS = ("restitch", "bolt", "pgo")


def named(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals) or name in (INPUT, BOLT, RESTITCH, "copy", "relink", PGO):
        raise argparse.ArgumentTypeError("expected NAME=VALUE, with a name that no standard variant has")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("programs", nargs="*", metavar="PROGRAM", help=f"{', '.join(programs.NAMES)}, or none (default: all but -pgo)")
    add("--parts", default=",".join(PARTS), help="what to measure besides the input (default: %(default)s)")
    add("--quick", dest="parts", action="store_const", const=",".join(QUICK_PARTS), help="--parts %(const)s")
    add("--rounds", type=int, help="runs of each variant (default: 60, or 20 with --quick)")
    add("--restitch", type=Path, default=os.getenv("RESTITCH_BIN"), help="default: $RESTITCH_BIN, or a release build")
    add("--relocs", action="store_true", help="give restitch the file linked with --emit-relocs, as BOLT needs it")
    add("--samples", type=int, default=100_000, help="how many the part samples takes (default: %(default)s)")
    add("--together", action="store_true", help="run a round's variants at once, for narrower intervals")
    add("--callgrind", action="store_true", help="also count instructions, taken branches and cache misses")
    add("--remeasure", action="store_true", help="make the cached products again, for their cost")
    add("--rerank", action="store_true", help="time BOLT's flag sets again to find the best")
    add("--json", type=Path, metavar="FILE", help="also write the results, with every run's time, to this file")
    add("--keep", type=Path, metavar="FOLDER", help="work in this new folder, and keep it")
    extra = parser.add_argument_group("more variants (repeatable; {} in a path is the program's name)")
    for flag, value, meaning in [
        ("--binary", "PATH", "this binary"),
        ("--profile", "PATH", "a rewrite by this profile"),
        ("--without", "REGEX", "a rewrite by restitch's profile without the lines that match"),
        ("--flags", "FLAGS", "a layout with these flags for `profile`"),
        ("--build", "COMMAND", "all steps by another restitch, such as 'old/restitch' or 'env X=1 restitch'"),
    ]:
        extra.add_argument(flag, type=named, action="append", default=[], metavar=f"NAME={value}", help=meaning)

    options = parser.parse_args()
    options.parts = tuple(options.parts.split(","))
    options.programs = [name for name in options.programs or programs.EXTENSIONS if name != "none"]
    if options.rounds is None:
        options.rounds = 20 if options.parts == QUICK_PARTS else 60
    for kind, chosen, known in ("part", options.parts, PARTS), ("program", options.programs, programs.NAMES):
        if unknown := set(chosen) - set(known):
            parser.error(f"unknown {kind} {min(unknown)!r}: choose from {', '.join(known)}")
    if min(options.rounds, options.samples) < 1:
        parser.error("--rounds and --samples must be at least 1")
    if options.keep and options.keep.exists():
        parser.error(f"{options.keep} exists: give --keep a new folder")
    needy_parts = {"relink", "verify"} & set(options.parts)
    if "restitch" not in options.parts and (options.without or options.flags or needy_parts):
        parser.error("--without, --flags and the parts relink and verify need the part restitch")
    return options


def bolt_variants(program: Program, options: argparse.Namespace, work: Path, result: Result) -> dict[str, Path]:
    instrumented = bolt.instrument(program, strict=False, again=options.remeasure)
    result.costs["BOLT instrument"] = instrumented.cost
    result.costs["BOLT rewrite"] = bolt.optimise(program, "usual", again=options.remeasure).cost
    result.bolt_ranking = bolt.rank_flag_sets(program, work, again=options.rerank)
    best = bolt.best(result.bolt_ranking)
    result.bolt_flags = " ".join(bolt.flags_of(program, best))
    fastest = bolt.optimise(program, best, again=options.remeasure and best != "usual")
    result.costs["BOLT rewrite, best flags"] = fastest.cost
    variants = {BOLT: fastest.binary}
    return variants | ({"BOLT instrumented": instrumented.binary} if "instrumented" in options.parts else {})


def our_variants(program: Program, options: argparse.Namespace, work: Path, result: Result) -> dict[str, Path]:
    restitch = [options.restitch]
    outcome = ours.optimise(restitch, program, work / RESTITCH, verify="verify" in options.parts)
    result.costs |= {f"restitch {step}": cost for step, cost in outcome.costs.items()}
    variants = {RESTITCH: outcome.output}
    if "instrumented" in options.parts:
        variants["restitch instrumented"] = outcome.instrumented
    if "relink" in options.parts and program.name in programs.WITH_ADDRESS_MAP:
        variants["relink"], result.costs["relink"] = ours.relink(program, outcome.profile, again=options.remeasure)
    for index, (name, pattern) in enumerate(options.without):
        whole, profile = outcome.profile.read_text(), work / f"without{index}.profile"
        profile.write_text(ours.without_lines(whole, pattern))
        if profile.read_text() == whole:
            say(f"{program.name}: no line of the profile matches {pattern!r}")
        variants[f"without {name}"] = profile.with_suffix(".out")
        ours.rewrite(restitch, program, profile, profile.with_suffix(".out"))
    for index, (name, flags) in enumerate(options.flags):
        profile, variants[name] = work / f"flags{index}.profile", work / f"flags{index}.out"
        ours.lay_out(restitch, program, outcome.counts, shlex.split(flags), profile)
        ours.rewrite(restitch, program, profile, variants[name])
    return variants


def given_variants(program: Program, options: argparse.Namespace, work: Path) -> dict[str, Path]:
    variants = {name: Path(path.replace("{}", program.name)) for name, path in options.binary}
    for index, (name, path) in enumerate(options.profile):
        variants[name] = work / f"given{index}.out"
        ours.rewrite([options.restitch], program, Path(path.replace("{}", program.name)), variants[name])
    for index, (name, command) in enumerate(options.build):
        variants[name] = ours.optimise(shlex.split(command), program, work / f"build{index}", verify=False).output
    return variants


def measure_program(name: str, options: argparse.Namespace, work: Path) -> Result:
    work.mkdir(parents=True)
    say(f"{name}: making the variants")
    program = programs.build(name)
    our_input = replace(program, binary=program.with_relocations) if options.relocs else program
    result = Result(programs.text_bytes(program.binary), program.binary.stat().st_size)
    variants = {INPUT: program.binary, "copy": program.binary}
    if "bolt" in options.parts:
        variants |= bolt_variants(program, options, work, result)
    if "restitch" in options.parts:
        variants |= our_variants(our_input, options, work, result)
    if "pgo" in options.parts and name in programs.WITH_PGO:
        variants[PGO] = programs.corpus(f"{name}-pgo")
    if "samples" in options.parts:
        output, recording, result.samples = ours.from_samples([options.restitch], our_input, work, options.samples)
        variants["restitch from samples"] = output
        if options.relocs:
            variants["BOLT from samples"] = bolt.from_samples(program, recording)
    variants |= given_variants(our_input, options, work)

    old_text = {}
    if "bolt" in options.parts:
        try:
            old_text["BOLT -use-old-text"] = bolt.reusing_old_text(program)
        except BenchError as error:
            say(f"{name}: BOLT fails with -use-old-text: {error}")
    shipped = {name: path for name, path in (variants | old_text).items() if "instrumented" not in name}
    result.stripped_bytes = {name: stripped_bytes(path, work) for name, path in shipped.items() if name != "copy"}

    say(f"{name}: timing {len(variants)} variants in {options.rounds} rounds")
    result.seconds = time_variants(program, variants, options.rounds, work, together=options.together)
    if options.callgrind and not program.launcher:
        say(f"{name}: running callgrind")
        counted = [variant for variant in variants if variant != "copy" and "instrumented" not in variant]
        result.counts = {variant: callgrind.count(program, variants[variant], work) for variant in counted}
    return result


def main() -> int:
    options = parse_arguments()
    results: report.Results = {}
    sizes: report.Scaling = {}
    status = 0
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as folder:
        work = Path(folder).resolve()
        try:
            if options.restitch is None:
                run(["cargo", "build", "--quiet", "--release"], ROOT)
                options.restitch = ROOT / "target/release/restitch"
            for name in options.programs:
                results[name] = measure_program(name, options, work / name)
            work.mkdir(parents=True, exist_ok=True)
            for blocks in scaling.SIZES if "scaling" in options.parts else ():
                say(f"a function of {blocks} blocks")
                sizes[f"one function of {blocks:,} blocks"] = scaling.measure_size([options.restitch], blocks, work)
            if "reversal" in options.parts:
                say("reversing SQLite")
                sizes |= reversal.measure_all([options.restitch], work)
        except (BenchError, OSError) as error:
            # What was measured before the failure took long, so it is still reported.
            say(f"stopped: {error}")
            status = 1
    print(report.markdown(results, sizes), end="")
    if options.json:
        options.json.write_text(json.dumps(report.document(results, sizes), indent=1) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
