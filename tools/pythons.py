"""Real CPython builds with their headers, from conda-forge, for the tests of Python frames."""

import shutil
import sys
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host

SUPPORTED = ("3.10", "3.11", "3.12", "3.13", "3.14")


def find_python(version: str) -> Path:
    """The interpreter of `version`: 3.12, 3.12.4, or 3.13t for a free-threaded build."""
    folder = host.cached(f"python-{version}-conda", lambda folder: _install(version, folder))
    return (folder / "bin" / "python3").resolve()


def _install(version: str, folder: Path) -> None:
    conda = shutil.which("micromamba") or shutil.which("conda")
    if not conda:
        raise FleetprofError(f"CPython {version} needs micromamba or conda; neither is installed")
    print(f"Installing CPython {version} into {folder}", file=sys.stderr)
    number = version.removesuffix("t")
    package = f"python={number}" if number == version else f"python={number}=*t"
    options = ["--quiet", "--yes", "--override-channels", "--channel=conda-forge"]
    host.run([conda, "create", *options, "--prefix", folder, package], timeout_s=900)
