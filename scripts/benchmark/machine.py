"""The processor that the benchmark runs on."""

import re
from pathlib import Path

# Intel's models from Skylake to Comet Lake.
SKYLAKE_MODELS = (0x4E, 0x55, 0x5E, 0x8E, 0x9E, 0xA5, 0xA6)


def processor(field: str) -> str:
    return str(re.findall(rf"(?m)^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text())[0])


def needs_aligned_branches() -> bool:
    """Whether branches at 32-byte boundaries are slow here, so that both tools are told to avoid them."""
    is_intel = (processor("vendor_id"), processor("cpu family")) == ("GenuineIntel", "6")
    return is_intel and int(processor("model")) in SKYLAKE_MODELS
