"""Fetches a single program into the cache: from conda-forge, or else its official release."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import conda, host, releases


@dataclass(frozen=True)
class Release:
    archive_url: str
    checksums_url: str
    member: str
    """The program's path in the archive."""


def fetch(name: str, version: str, conda_package: str, release: Release) -> Path:
    install = partial(conda.install, [f"{conda_package}={version}"])
    sources = [
        ("conda-forge", f"{name}-{version}-conda", install),
        ("the official release", f"{name}-{version}", partial(_download, name, release)),
    ]
    failures = []
    for source, entry, fill in sorted(sources, key=lambda source: not host.is_cached(source[1])):
        try:
            return host.cached(entry, fill) / "bin" / name
        except FleetprofError as error:
            failures.append(f"\n  from {source}: {error}")
    raise FleetprofError(f"could not get {name} {version}. Put it on PATH.{''.join(failures)}")


def _download(name: str, release: Release, folder: Path) -> None:
    print(f"Downloading {name} into {folder}", file=sys.stderr)
    (folder / "bin").mkdir(parents=True)
    archive = folder / release.archive_url.rpartition("/")[2]
    releases.fetch_verified(release.archive_url, release.checksums_url, archive)
    releases.unpack_program(archive, release.member, folder / "bin" / name)
