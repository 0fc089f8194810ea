"""Finds promtool, which checks the alert rules, and fetches it when the machine has none.

conda-forge's `prometheus` has only the server. Debian's package is unpacked and not installed,
since installing it starts a Prometheus.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host, releases

VERSION = "2.53.0"
OFFICIAL_SITE = "https://github.com/prometheus/prometheus/releases/download"

_PACKAGES = ("promtool", "prometheus")
"""Some releases of Debian give it a package of its own."""


def find_promtool(site: str = OFFICIAL_SITE) -> Path:
    """Try PATH, the cache, the distribution's package, then the official release."""
    if found := shutil.which("promtool"):
        return Path(found).absolute()
    sources = [
        host.Source("the distribution", "promtool-debian", _unpack_package),
        host.Source("the official release", f"promtool-{VERSION}", partial(_download, site)),
    ]
    return host.cached_from(sources, "could not get promtool. Put it on PATH.") / "promtool"


def _unpack_package(folder: Path) -> None:
    if not shutil.which("apt-get"):
        raise FleetprofError("this system has no apt")
    print(f"Fetching promtool into {folder}", file=sys.stderr)
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tree = Path(scratch)
        package = _download_package(tree)
        if package is None and os.geteuid() == 0:
            # The package lists are missing, or name a version that the mirror has dropped.
            host.run(["apt-get", "update"], check=False, timeout_s=300)
            package = _download_package(tree)
        if package is None:
            raise FleetprofError(f"apt-get could not download {' or '.join(_PACKAGES)}")
        host.run(["dpkg-deb", "--extract", package, tree], timeout_s=900)
        if not (tree / "usr/bin/promtool").is_file():
            raise FleetprofError(f"{package.name} holds no promtool")
        (tree / "usr/bin/promtool").rename(folder / "promtool")


def _download_package(folder: Path) -> Path | None:
    """apt checks the download against the archive's signed lists."""
    for name in _PACKAGES:
        run = host.run(["apt-get", "download", name], cwd=folder, check=False, timeout_s=900)
        if not run.returncode and (package := next(folder.glob("*.deb"), None)):
            return package
    return None


def _download(site: str, folder: Path) -> None:
    stem = f"prometheus-{VERSION}.{sys.platform}-{releases.go_architecture()}"
    print(f"Downloading promtool {VERSION} into {folder}", file=sys.stderr)
    folder.mkdir()
    archive, release = folder / f"{stem}.tar.gz", f"{site}/v{VERSION}"
    releases.fetch_verified(f"{release}/{archive.name}", f"{release}/sha256sums.txt", archive)
    releases.unpack_program(archive, f"{stem}/promtool", folder / "promtool")
