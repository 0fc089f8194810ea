"""Finds etcd, kube-apiserver and kubectl, and fetches them when the machine has none.

All three come from one source. A lone kubectl on PATH is not used: it may be far from the
server's version, or a cloud SDK's wrapper that picks and downloads another.
"""

import os
import shutil
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tools import conda, host, releases

KUBERNETES_VERSION = "1.34.3"
ETCD_VERSION = "3.5.21"

_NAMES = ("etcd", "kube-apiserver", "kubectl")
_CONDA_ENTRY = f"kubernetes-{KUBERNETES_VERSION}-conda"
_RELEASE_ENTRY = f"kubernetes-{KUBERNETES_VERSION}-etcd-{ETCD_VERSION}"


@dataclass(frozen=True)
class Binaries:
    etcd: Path
    api_server: Path
    kubectl: Path


@dataclass(frozen=True)
class ReleaseSites:
    kubernetes: str = "https://dl.k8s.io/release"
    etcd: str = "https://github.com/etcd-io/etcd/releases/download"


OFFICIAL_SITES = ReleaseSites()


def find_binaries(sites: ReleaseSites = OFFICIAL_SITES) -> Binaries:
    """Try PATH, KUBEBUILDER_ASSETS, the cache, conda-forge, then the official releases."""
    for search_path in (_path_from_api_server(), os.environ.get("KUBEBUILDER_ASSETS", "")):
        if found := _in(search_path):
            return found
    folder = host.cached_from(
        [
            host.Source("conda-forge", _CONDA_ENTRY, _install_with_conda),
            host.Source("the official releases", _RELEASE_ENTRY, partial(_download, sites)),
        ],
        "could not get etcd, kube-apiserver and kubectl. Put all three on PATH, or in a folder "
        "that KUBEBUILDER_ASSETS names.",
    )
    return Binaries(*(folder / "bin" / name for name in _NAMES))


def _path_from_api_server() -> str:
    """PATH, led by the API server's folder so that the kubectl beside it wins."""
    api_server = shutil.which("kube-apiserver")
    return f"{Path(api_server).parent}:{os.environ['PATH']}" if api_server else ""


def _in(search_path: str) -> Binaries | None:
    found = [shutil.which(name, path=search_path) for name in _NAMES]
    paths = [Path(path).absolute() for path in found if path]
    return Binaries(*paths) if len(paths) == len(_NAMES) else None


def _install_with_conda(folder: Path) -> None:
    packages = [f"kubernetes-{part}={KUBERNETES_VERSION}" for part in ("server", "client")]
    conda.install([*packages, "etcd"], folder)


def _download(sites: ReleaseSites, folder: Path) -> None:
    architecture = releases.go_architecture()
    print(f"Downloading Kubernetes {KUBERNETES_VERSION} and etcd into {folder}", file=sys.stderr)
    binaries = folder / "bin"
    binaries.mkdir(parents=True)
    for name in ("kube-apiserver", "kubectl"):
        url = f"{sites.kubernetes}/v{KUBERNETES_VERSION}/bin/linux/{architecture}/{name}"
        releases.fetch_verified(url, f"{url}.sha256", binaries / name)

    release = f"{sites.etcd}/v{ETCD_VERSION}"
    stem = f"etcd-v{ETCD_VERSION}-linux-{architecture}"
    archive = folder / f"{stem}.tar.gz"
    releases.fetch_verified(f"{release}/{archive.name}", f"{release}/SHA256SUMS", archive)
    releases.unpack_program(archive, f"{stem}/etcd", binaries / "etcd")
    for name in _NAMES:
        (binaries / name).chmod(0o755)
