"""Growth as users ship it: stripped against stripped."""

from pathlib import Path

from .process import run


def stripped_bytes(binary: Path, folder: Path) -> int:
    stripped = folder / "stripped"
    run(["llvm-strip-22", binary, "-o", stripped])
    return stripped.stat().st_size
