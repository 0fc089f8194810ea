"""Fetches a single program into the cache: from conda-forge, or else its official release."""

import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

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
        host.Source("conda-forge", f"{name}-{version}-conda", install),
        host.Source("the official release", f"{name}-{version}", partial(_download, name, release)),
    ]
    failure = f"could not get {name} {version}. Put it on PATH."
    return host.cached_from(sources, failure) / "bin" / name


def _download(name: str, release: Release, folder: Path) -> None:
    print(f"Downloading {name} into {folder}", file=sys.stderr)
    (folder / "bin").mkdir(parents=True)
    archive = folder / release.archive_url.rpartition("/")[2]
    releases.fetch_verified(release.archive_url, release.checksums_url, archive)
    releases.unpack_program(archive, release.member, folder / "bin" / name)
