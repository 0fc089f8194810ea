"""Finds the programs that a cluster with kubelets adds to the control plane's, or fetches them."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import conda, debian, host, releases
from tools.localcluster.binaries import KUBERNETES_VERSION, OFFICIAL_SITES, Binaries

COREDNS_VERSION = "1.12.1"
COREDNS_SITE = "https://github.com/coredns/coredns/releases/download"

_KUBERNETES = ("kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy")
_CONTAINERD = ("containerd", "containerd-shim-runc-v2", "ctr")
_INSTALLED = ("runc", "iptables", "conntrack", "gcc")
_CNI_FOLDERS = ("/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin")


@dataclass(frozen=True)
class NodePrograms:
    paths: dict[str, Path]
    cni_folder: Path


def find_node_programs(control_plane: Binaries) -> NodePrograms:
    cni = next((Path(each) for each in _CNI_FOLDERS if Path(each, "ptp").exists()), None)
    missing = [name for name in _INSTALLED if not host.find_program(name)]
    if missing or not cni:
        names = ", ".join(missing if cni else [*missing, "the CNI plugins"])
        raise FleetprofError(f"not installed: {names}; run `make setup-kubelets`")
    # Only those beside the API server are sure to be of its version.
    nodes = f"kubernetes-{KUBERNETES_VERSION}-nodes"
    paths = _find(
        _KUBERNETES,
        str(control_plane.api_server.parent),
        host.Source("the official release", nodes, _download_kubernetes),
    )
    path = os.environ["PATH"]
    paths |= _find(
        _CONTAINERD, path, host.Source("the distribution", "containerd-debian", _unpack_containerd)
    )
    paths |= _find(
        ["coredns"],
        path,
        host.Source("conda-forge", "coredns-conda", _install_coredns),
        host.Source("the official release", f"coredns-{COREDNS_VERSION}", _download_coredns),
    )
    return NodePrograms(paths, cni)


def _find(names: Sequence[str], search_path: str, *sources: host.Source) -> dict[str, Path]:
    found = {name: shutil.which(name, path=search_path) for name in names}
    if all(found.values()):
        return {name: Path(str(path)).absolute() for name, path in found.items()}
    folder = host.cached_from(sources, f"could not get {', '.join(names)}.")
    return {name: folder / "bin" / name for name in names}


def _download_kubernetes(folder: Path) -> None:
    print(f"Downloading the rest of Kubernetes {KUBERNETES_VERSION} into {folder}", file=sys.stderr)
    (folder / "bin").mkdir(parents=True)
    release = f"{OFFICIAL_SITES.kubernetes}/v{KUBERNETES_VERSION}"
    for name in _KUBERNETES:
        url = f"{release}/bin/linux/{releases.go_architecture()}/{name}"
        releases.fetch_verified(url, f"{url}.sha256", folder / "bin" / name)
        (folder / "bin" / name).chmod(0o755)


def _unpack_containerd(folder: Path) -> None:
    """Unpacked and not installed, since installing it starts a containerd for the machine."""
    debian.unpack(["containerd"], folder)
    (folder / "bin").symlink_to("usr/bin")


def _install_coredns(folder: Path) -> None:
    conda.install(["coredns"], folder)


def _download_coredns(folder: Path) -> None:
    print(f"Downloading CoreDNS {COREDNS_VERSION} into {folder}", file=sys.stderr)
    (folder / "bin").mkdir(parents=True)
    archive = folder / f"coredns_{COREDNS_VERSION}_linux_{releases.go_architecture()}.tgz"
    url = f"{COREDNS_SITE}/v{COREDNS_VERSION}/{archive.name}"
    releases.fetch_verified(url, f"{url}.sha256", archive)
    releases.unpack_program(archive, "coredns", folder / "bin" / "coredns")
