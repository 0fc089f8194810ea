"""Packages from conda-forge, each set in an environment of its own."""

import fcntl
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host


def install(packages: Sequence[str], folder: Path) -> None:
    conda = shutil.which("micromamba") or shutil.which("conda")
    if not conda:
        raise FleetprofError("neither micromamba nor conda is installed")
    print(f"Installing {' '.join(packages)} into {folder}", file=sys.stderr)
    options = ["--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
    # Environments share conda's own cache of packages, which two runs can't fill at once.
    with (host.cache_folder() / "conda.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        host.run([conda, "create", *options, "--prefix", folder, *packages], timeout_s=900)
