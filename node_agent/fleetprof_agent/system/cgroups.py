"""The cgroup v2 hierarchy. A cgroup's id in the kernel is its directory's inode number."""

import contextlib
import itertools
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR

_MAX_FOLDERS_INSPECTED = 256
_DISSOLVE_ATTEMPTS = 50


@dataclass(frozen=True)
class CgroupTree:
    mount: Path

    @classmethod
    def find(cls) -> "CgroupTree | None":
        """Prefers a mount of the whole hierarchy to one of a cgroup namespace's part."""
        trees = map(cls, mounts_of(b"cgroup2"))
        # A mount that another one hides is still listed.
        visible = [tree for tree in trees if os.path.exists(tree.mount / "cgroup.controllers")]
        return max(visible, key=lambda tree: tree.is_whole, default=None)

    @property
    def is_whole(self) -> bool:
        """Every cgroup but the machine's root has a type."""
        return not os.path.exists(self.mount / "cgroup.type")

    def folder(self, path: str) -> Path:
        return self.mount / path.lstrip("/")

    def id_of(self, path: str) -> int | None:
        try:
            status = os.stat(f"{self.mount}{path}")
        except OSError:
            return None
        return status.st_ino if S_ISDIR(status.st_mode) else None

    def holds(self, path: str, pid: int) -> bool:
        return pid in processes_in(self.folder(path))

    def is_populated(self, path: str) -> bool:
        """Whether there is a process in it, or below it."""
        try:
            return b"populated 1" in (self.folder(path) / "cgroup.events").read_bytes()
        except OSError:
            return False

    def has_foreign_processes(self, path: str) -> bool:
        """Whether it holds processes outside our PID namespace, which are listed as PID 0."""
        folders = itertools.islice(os.walk(self.folder(path)), _MAX_FOLDERS_INSPECTED)
        return any(0 in processes_in(Path(folder)) for folder, _, _ in folders)

    def dissolve(self, path: str) -> None:
        """Removes a cgroup and those below it, and moves their processes to its parent."""
        top = self.folder(path)
        for _ in range(_DISSOLVE_ATTEMPTS):
            for folder, _, _ in os.walk(top, topdown=False):
                for pid in processes_in(Path(folder)):
                    with contextlib.suppress(OSError):
                        (top.parent / "cgroup.procs").write_text(str(pid))
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
            if not top.exists():
                return
            time.sleep(0.02)  # Processes may be forking, or on their way out.


def mounts_of(filesystem: bytes, option: bytes | None = None) -> list[Path]:
    found = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields, _, rest = line.partition(b" - ")
        kind, *_, options = rest.split()
        if kind == filesystem and (option is None or option in options.split(b",")):
            path = re.sub(rb"\\([0-7]{3})", _unescape, fields.split()[4])
            found.append(Path(os.fsdecode(path)))
    return found


def processes_in(folder: Path) -> list[int]:
    try:
        return [int(word) for word in (folder / "cgroup.procs").read_bytes().split()]
    except OSError:
        return []


def is_within(path: str, ancestor: str) -> bool:
    return ancestor == "/" or path == ancestor or path.startswith(f"{ancestor}/")


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)])
