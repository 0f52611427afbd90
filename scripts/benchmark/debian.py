"""Unpacks Debian's packages into folders, without installing them or changing apt's own state."""

import platform
import re
import tempfile
from pathlib import Path

from .process import run


def as_released(package: str) -> str:
    """Security updates come and go, and their sources with them, so this names the release's own version."""
    return f"{package}/{platform.freedesktop_os_release()['VERSION_CODENAME']}"


def unpack(packages: list[str], root: Path) -> None:
    """With the libraries that the first one needs and that are not installed."""
    plan = run(["apt-get", "install", "--simulate", "--no-install-recommends", packages[0]]).decode()
    missing = set(re.findall(r"(?m)^Inst (lib\S+) \(", plan)) - set(packages)
    with tempfile.TemporaryDirectory() as folder:
        run(["apt-get", "download", *map(as_released, packages), *missing], Path(folder))
        for archive in Path(folder).glob("*.deb"):
            run(["dpkg-deb", "--extract", archive, root])


def source_of(package: str) -> tuple[str, str]:
    """The name and version of the source that the package was built from."""
    record = run(["apt-cache", "show", as_released(package)]).decode()
    fields = dict(re.findall(r"(?m)^(\w+): (.*)$", record))
    name, _, version = fields.get("Source", package).partition(" ")
    return name, version.strip("()") or fields["Version"]


def unpack_source(name: str, version: str, folder: Path, state: Path) -> None:
    """With Debian's patches. `state` keeps the lists of sources, from the archives that apt already uses."""
    settings = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "none", "State::Lists": "lists", "Cache": "."}
    apt = ["apt-get", *(f"-oDir::{key}={state / path}" for key, path in settings.items())]
    (state / "lists/partial").mkdir(parents=True, exist_ok=True)
    line = "deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)"
    (state / "sources.list").write_bytes(
        run(["apt-get", "indextargets", "--format", line, "Origin: Debian", "Identifier: Packages"])
    )
    run([*apt, "update"])
    with tempfile.TemporaryDirectory() as archives:
        run([*apt, "source", "--download-only", "--only-source", f"{name}={version}"], Path(archives))
        run(["dpkg-source", "--no-copy", "--extract", *Path(archives).glob("*.dsc"), folder])
