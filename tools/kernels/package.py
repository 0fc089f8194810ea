"""Fetches the distribution's current kernels into the cache. Nothing is installed on the host."""

import lzma
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host

DEFAULT = "default"
# What the guest needs to mount its root, and a container's. A name with no file is built in.
_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")


@dataclass(frozen=True)
class Kernel:
    release: str  # as `uname -r` gives it
    image: Path
    modules: tuple[Path, ...]  # in an order in which they load


def offered_series() -> dict[str, str]:
    """Each series that apt offers, such as 6.12, with its package. The default one is first."""
    architecture = host.run(["dpkg", "--print-architecture"]).stdout.strip()
    pattern = rf"^linux-image-([0-9]+\.[0-9]+-)?{architecture}$"
    records = host.run(["apt-cache", "show", "--no-all-versions", pattern], check=False).stdout
    return series_in(records)


def series_in(records: str) -> dict[str, str]:
    """From what `apt-cache show` says of the metapackages."""
    found = []
    for record in records.split("\n\n"):
        name = re.search(r"^Package: linux-image-(\d)?", record, re.MULTILINE)
        depends = re.search(
            r"^Depends:.*?(linux-image-(\d+)\.(\d+)\S+) \(= (\S+)\)", record, re.MULTILINE
        )
        if name and depends:
            package, major, minor, version = depends.groups()
            found.append((bool(name[1]), int(major), int(minor), f"{package}={version}"))
    return {f"{major}.{minor}": package for _, major, minor, package in sorted(found)}


def stock_kernels(wanted: Sequence[str] = ()) -> list[Kernel]:
    """Of these series, or of all that are offered. `default` is the distribution's own choice."""
    try:
        return _fetch(wanted)
    except FleetprofError:
        if os.geteuid() != 0:
            raise
        # The package lists are missing, or name a version that the mirror has dropped.
        host.run(["apt-get", "update"], check=False, timeout_s=300)
        return _fetch(wanted)


def stock_kernel() -> Kernel:
    return stock_kernels([DEFAULT])[0]


def _fetch(wanted: Sequence[str]) -> list[Kernel]:
    offered = offered_series()
    if not offered:
        raise FleetprofError("apt knows no linux-image package: this needs Debian's package lists")
    chosen = [next(iter(offered)) if series == DEFAULT else series for series in wanted or offered]
    if unknown := [series for series in chosen if series not in offered]:
        raise FleetprofError(f"apt offers no kernel {unknown[0]}, only {' and '.join(offered)}")
    return [_cached(offered[series]) for series in dict.fromkeys(chosen)]


def _cached(package: str) -> Kernel:
    name, _, version = package.partition("=")
    entry = f"{name}_{version}_{zlib.crc32(' '.join(_MODULES).encode()):08x}"
    folder = host.cached(entry, lambda folder: _unpack(package, folder))
    modules = tuple(sorted(folder.glob("*.ko")))
    return Kernel(name.removeprefix("linux-image-"), folder / "vmlinuz", modules)


def _unpack(package: str, folder: Path) -> None:
    print(f"Fetching {package} into {folder}", file=sys.stderr)
    folder.mkdir()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        tree = Path(scratch)
        # apt checks the download against the archive's signed lists.
        host.run(["apt-get", "download", package], cwd=tree, timeout_s=900)
        host.run(["dpkg-deb", "--extract", next(tree.glob("*.deb")), tree], timeout_s=900)
        images = list(tree.glob("boot/vmlinuz-*"))
        if not images:
            raise FleetprofError(f"{package} holds no boot/vmlinuz")
        shutil.copyfile(images[0], folder / "vmlinuz")
        for position, (name, code) in enumerate(modules_in_load_order(tree, _MODULES).items()):
            (folder / f"{position:02}-{name}.ko").write_bytes(code)


def modules_in_load_order(tree: Path, wanted: tuple[str, ...]) -> dict[str, bytes]:
    """The wanted modules, each after those it depends on. The package has no modules.dep."""
    files = {_module_name(path.name): path for path in tree.rglob("*.ko*")}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in ordered or name not in files:
            return
        code = files[name].read_bytes()
        if files[name].suffix == ".xz":
            code = lzma.decompress(code)
        if depends := re.search(rb"\0depends=([^\0]+)", code):
            for dependency in depends[1].decode().split(","):
                add(_module_name(dependency))
        ordered[name] = code

    for name in wanted:
        add(name)
    return ordered


def _module_name(file_name: str) -> str:
    return file_name.partition(".")[0].replace("-", "_")
