"""Finds a Go toolchain, which builds test workloads, and fetches one when the machine has none."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import conda, host
from tools.debian import unpack

_DEBIAN_ENTRY = "go-debian"
_CONDA_ENTRY = "go-conda"


def find_go() -> Path:
    """Try PATH, the cache, the distribution's packages, then conda-forge."""
    if found := shutil.which("go"):
        return Path(found).absolute()
    sources = [
        ("the distribution", _DEBIAN_ENTRY, _unpack_packages),
        ("conda-forge", _CONDA_ENTRY, _install_with_conda),
    ]
    failures = []
    for source, entry, fill in sorted(sources, key=lambda source: not host.is_cached(source[1])):
        try:
            return (host.cached(entry, fill) / "bin" / "go").resolve()
        except FleetprofError as error:
            failures.append(f"\n  from {source}: {error}")
    raise FleetprofError(f"could not get Go. Put it on PATH.{''.join(failures)}")


def build_go(source: Path, output: Path, flags: Sequence[str] = ()) -> Path:
    """Builds one file that imports only the standard library, into a static program."""
    settings = [f"GOCACHE={host.cache_folder() / 'go-build'}", "CGO_ENABLED=0", "GOFLAGS="]
    command: list[str | Path] = [find_go(), "build", *flags, "-o", output, source]
    host.run(["env", "-u", "GOROOT", *settings, *command], cwd=output.parent, timeout_s=600)
    return output


def _unpack_packages(folder: Path) -> None:
    needs = host.run(["apt-cache", "depends", "golang-go"], check=False).stdout
    if not (named := re.search(r"golang-([\d.]+)-go\b", needs)):
        raise FleetprofError("apt knows no golang-go; run `apt-get update`")
    unpack([f"golang-{named[1]}-{part}" for part in ("go", "src")], folder)
    (folder / "bin").symlink_to(f"usr/lib/go-{named[1]}/bin")


def _install_with_conda(folder: Path) -> None:
    conda.install(["go-nocgo"], folder)
