"""What was measured, as Markdown tables and as JSON."""

import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field

from .callgrind import Counts
from .machine import processor
from .process import Cost
from .timing import Ratio, ratio

INPUT, BOLT, RESTITCH, PGO = "input", "BOLT", "restitch", "PGO and LTO"
RIVAL_STEPS = (
    (("profile", "rewrite"), "BOLT rewrite"),
    (("profile", "rewrite"), "BOLT rewrite, best flags"),
    (("instrument",), "BOLT instrument"),
)


@dataclass
class Result:
    """One program. The keys are the names of variants, except in `costs` (steps) and `bolt_ranking` (flag sets)."""

    text_bytes: int
    input_bytes: int
    stripped_bytes: dict[str, int] = field(default_factory=dict)
    bolt_flags: str = ""
    bolt_ranking: dict[str, float | None] = field(default_factory=dict)
    samples: int | None = None
    costs: dict[str, Cost] = field(default_factory=dict)
    seconds: dict[str, list[float]] = field(default_factory=dict)
    counts: dict[str, Counts] = field(default_factory=dict)


Results = dict[str, Result]
Scaling = dict[str, dict[str, Cost]]


def hardware() -> str:
    model = processor("model name")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{model}, {len(os.sched_getaffinity(0))} cores, {memory:.0f} GiB, load average {os.getloadavg()[1]:.1f}"


def ratios_to(results: Results, base: str) -> dict[str, dict[str, Ratio]]:
    """For each variant, its ratio on each program, and their mean if it ran on all."""
    table: dict[str, dict[str, Ratio]] = {}
    for variant in dict.fromkeys(name for result in results.values() for name in result.seconds):
        if variant == base or (base != INPUT and (variant in (INPUT, "copy") or "instrumented" in variant)):
            continue
        pairings = {
            program: (result.seconds[variant], result.seconds[base])
            for program, result in results.items()
            if {variant, base} <= result.seconds.keys()
        }
        table[variant] = {program: ratio(pairing) for program, pairing in pairings.items()}
        if len(pairings) == len(results) > 1:
            table[variant]["geometric mean"] = ratio(*pairings.values())
    return {variant: row for variant, row in table.items() if row}


def section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    body = ["| " + " | ".join(str(cell).replace("|", r"\|") for cell in row) + " |" for row in [header, *rows]]
    rule = "|" + "---|" * len(header)
    return "\n".join([f"### {title}", "", body[0], rule, *body[1:], "", ""]) if body[1:] else ""


def time_section(results: Results, base: str) -> str:
    columns = [*results, *(["geometric mean"] if len(results) > 1 else [])]
    rows = [[name, *(row.get(column, "") for column in columns)] for name, row in ratios_to(results, base).items()]
    return section(f"Time relative to {base} (median of paired ratios, 95% interval)", ["", *columns], rows)


def cost_cells(cost: Cost) -> list[str]:
    size = f"{cost.output_bytes / 2**20:.2f}" if cost.output_bytes else ""
    return [f"{cost.wall_seconds:.2f}", f"{cost.cpu_seconds:.2f}", f"{cost.peak_mib:.0f}", size, f"{cost.load:.1f}"]


def advantage_cells(result: Result, ours: tuple[str, ...], theirs: str) -> list[str]:
    steps, bolt = [result.costs[f"restitch {step}"] for step in ours], result.costs[theirs]
    wall, peak = sum(step.wall_seconds for step in steps), max(step.peak_mib for step in steps)
    per_mib = wall * 1000 / (result.text_bytes / 2**20)
    return [f"{bolt.wall_seconds / wall:.1f}x", f"{peak / bolt.peak_mib:.0%}", f"{per_mib:.0f}"]


def markdown(results: Results, scaling: Scaling) -> str:
    cost_header = ["step", "wall s", "CPU s", "peak MiB", "output MiB", "load"]
    text = f"{hardware()}\n\n" + section(
        "Programs",
        ["", "code MiB", "file MiB", "run ms", "rounds", "samples", "BOLT's flag sets (time relative to input)"],
        (
            [
                name,
                f"{it.text_bytes / 2**20:.2f}",
                f"{it.input_bytes / 2**20:.2f}",
                f"{statistics.median(it.seconds[INPUT]) * 1000:.0f}",
                len(it.seconds[INPUT]),
                it.samples or "",
                ", ".join(f"{flags} {f'{time:.3f}' if time else 'fails'}" for flags, time in it.bolt_ranking.items()),
            ]
            for name, it in results.items()
        ),
    )
    text += "".join(time_section(results, base) for base in (INPUT, BOLT, RESTITCH))
    text += section(
        "Growth, stripped against stripped",
        ["", "variant", "MiB", "growth"],
        (
            [name, variant, f"{size / 2**20:.2f}", f"{size / it.stripped_bytes[INPUT] - 1:.1%}"]
            for name, it in results.items()
            for variant, size in it.stripped_bytes.items()
        ),
    )
    text += section(
        "Callgrind, in thousands",
        ["", "variant", "instructions", "taken jumps and calls", "L1 instruction misses"],
        (
            [name, variant, *(f"{number // 1000:,}" for number in asdict(counts).values())]
            for name, it in results.items()
            for variant, counts in it.counts.items()
        ),
    )
    text += section(
        "Cost of each step",
        ["", *cost_header],
        ([name, step, *cost_cells(cost)] for name, it in results.items() for step, cost in it.costs.items()),
    )
    text += section(
        "restitch's cost against BOLT's",
        ["", "ours", "against", "speed", "memory", "ms/MiB"],
        (
            [name, " and ".join(ours), theirs, *advantage_cells(it, ours, theirs)]
            for name, it in results.items()
            if {BOLT, RESTITCH} <= it.seconds.keys()
            for ours, theirs in RIVAL_STEPS
        ),
    )
    return text + section(
        "Cost on other inputs",
        ["", *cost_header],
        ([name, step, *cost_cells(cost)] for name, costs in scaling.items() for step, cost in costs.items()),
    )


def document(results: Results, scaling: Scaling) -> dict[str, object]:
    return {
        "schema": 1,
        "hardware": hardware(),
        "programs": {name: asdict(result) for name, result in results.items()},
        "time_relative_to": {
            base: {
                variant: {program: asdict(value) for program, value in row.items()}
                for variant, row in ratios_to(results, base).items()
            }
            for base in (INPUT, BOLT, RESTITCH)
        },
        "scaling": {blocks: {step: asdict(cost) for step, cost in costs.items()} for blocks, costs in scaling.items()},
    }
