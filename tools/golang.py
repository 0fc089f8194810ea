"""Finds a Go toolchain, which builds test workloads, and fetches one when the machine has none."""

import re
import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import conda, host
from tools.debian import unpack


def find_go() -> Path:
    """Try PATH, the cache, the distribution's packages, then conda-forge."""
    if found := shutil.which("go"):
        return Path(found).absolute()
    sources = [
        host.Source("the distribution", "go-debian", _unpack_packages),
        host.Source("conda-forge", "go-conda", partial(conda.install, ["go-nocgo"])),
    ]
    return (host.cached_from(sources, "could not get Go. Put it on PATH.") / "bin/go").resolve()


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
