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
