"""Debian packages, unpacked and not installed: that needs no root, and starts no service."""

import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host


def unpacked_package(name: str) -> Path:
    """The root of its files, in the cache."""
    return host.cached(f"{name}-debian", lambda folder: unpack([name], folder))


def unpack(packages: Sequence[str], folder: Path) -> None:
    """Makes `folder`. apt checks the downloads against the archive's signed lists."""
    if not shutil.which("apt-get"):
        raise FleetprofError("this system has no apt")
    print(f"Fetching {' and '.join(packages)} into {folder}", file=sys.stderr)
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        download, may_update = ["apt-get", "download", *packages], os.geteuid() == 0
        if host.run(download, cwd=Path(scratch), check=not may_update, timeout_s=900).returncode:
            # The package lists are missing, or name a version that the mirror has dropped.
            host.run(["apt-get", "update"], check=False, timeout_s=300)
            host.run(download, cwd=Path(scratch), timeout_s=900)
        for package in Path(scratch).glob("*.deb"):
            host.run(["dpkg-deb", "--extract", package, folder], timeout_s=900)


def unpack_from(suite: str, packages: Sequence[str], folder: Path) -> None:
    """The same for another release of Debian."""
    with tempfile.TemporaryDirectory() as scratch:
        _fetch_from(suite, "deb", ["download", *packages], Path(scratch))
        for package in Path(scratch).glob("*.deb"):
            host.run(["dpkg-deb", "--extract", package, folder], timeout_s=900)


def unpack_source(suite: str, package: str, folder: Path) -> None:
    """Makes `folder`, with the source as its authors released it."""
    with tempfile.TemporaryDirectory() as scratch:
        _fetch_from(suite, "deb-src", ["source", "--download-only", package], Path(scratch))
        (archive,) = Path(scratch).glob("*.orig.tar.?z")
        folder.mkdir(parents=True)
        host.run(["tar", "-xf", archive, "--strip-components=1", "-C", folder], timeout_s=900)


def _fetch_from(suite: str, kind: str, command: Sequence[str], folder: Path) -> None:
    """From this system's mirror, with lists of its own, so that the system's stay as they are."""
    asked = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    if not (mirrors := host.run(asked).stdout.split()):
        raise FleetprofError("apt knows no mirror of Debian; run `apt-get update`")
    print(f"Fetching from Debian's {suite}: {' '.join(command)}", file=sys.stderr)
    (folder / "lists" / "partial").mkdir(parents=True)
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (folder / "sources.list").write_text(f"{kind} [signed-by={keys}] {mirrors[0]} {suite} main\n")
    own = {
        "Etc::SourceList": folder / "sources.list",
        "Etc::SourceParts": "-",
        "State::Lists": folder / "lists",
        "State::status": os.devnull,
        "Cache": folder,
    }
    apt = ["apt-get", *(f"-oDir::{name}={value}" for name, value in own.items())]
    host.run([*apt, "update"], timeout_s=300)
    host.run([*apt, *command], cwd=folder, timeout_s=900)
