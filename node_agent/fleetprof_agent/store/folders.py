"""The store's files, and their index in memory: a folder for each policy, with all its kinds.

A file or folder counts as whole blocks, and as at least 1/32,768 of the ceiling, which bounds the
index however many bytes are allowed.
"""

import contextlib
import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

from fleetprof.base.private_files import write_privately
from fleetprof.base.short_names import short_name
from fleetprof.coverage.record import namespace_of
from fleetprof.coverage.stored import Loss, Stored, leftovers, parse_name
from fleetprof.profiles.kinds import ProfileKind

_BLOCK_BYTES = 4096
_MAX_FILES = 32_768

Key = tuple[str, ProfileKind]
"""A policy's name, as NAME or NAMESPACE/NAME, and a kind."""


class Source(NamedTuple):
    path: str
    stored: Stored


def age_order(stored: Stored) -> tuple[int, int]:
    return stored.start_ns, stored.first


@functools.lru_cache(256)
def folder_name(policy: str) -> str:
    """The name came over the network, and this process is root.

    A tenant's NAMESPACE/NAME becomes NAMESPACE_NAME, which no policy can be called.
    """
    return short_name(re.sub(r"^\.|[^a-z0-9.-]", "_", policy), 253) or "_"


class PolicyFolder:
    def __init__(self, parent: str, name: str, least_bytes: int) -> None:
        """Every file, and the folder, counts as `least_bytes` or more."""
        self.name, self.path, self.namespace = name, f"{parent}/{name}", namespace_of(name)
        self.files: dict[Stored, int] = {}
        """With the bytes that each takes."""
        self.marks: list[Loss] = []
        """As the first release left them."""
        self.ends_ns: dict[ProfileKind, int] = {}
        """Up to when each kind is accounted for."""
        self._least_bytes = least_bytes
        self._file_bytes = 0
        self._next = 0

    @property
    def used_bytes(self) -> int:
        return self._least_bytes + self._file_bytes if self.files else 0

    def path_of(self, stored: Stored) -> str:
        return f"{self.path}/{stored.name}"

    def source(self, stored: Stored) -> Source:
        return Source(self.path_of(stored), stored)

    def load(self) -> None:
        """Also finishes a merge that was cut short."""
        with contextlib.suppress(OSError), os.scandir(self.path) as entries:
            for entry in sorted(entries, key=lambda each: each.name):
                with contextlib.suppress(OSError):
                    if entry.is_file(follow_symlinks=False):
                        self._load_file(entry)
        for each in leftovers(self.files):
            self.remove(each)

    def numbered(self, kind: ProfileKind, start_ns: int, end_ns: int) -> Stored:
        return Stored(kind, start_ns, end_ns, self._next, self._next)

    def write(self, stored: Stored, content: bytes) -> None:
        """Raises OSError. A merged file is on the disk before this returns, and its sources go."""
        try:
            os.stat(self.path)
        except FileNotFoundError:
            os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
            os.mkdir(self.path, mode=0o700)
        write_privately(self.path_of(stored), content, sync=bool(stored.level))
        self._enter(stored, len(content))
        if stored.level:
            self._sync_folder()
            for each in leftovers(self.files):
                self.remove(each)

    def remove(self, stored: Stored) -> None:
        _unlink(self.path_of(stored))
        self._file_bytes -= self.files.pop(stored)

    def expire(self, horizon_ns: int) -> None:
        for each in [each for each in self.files if each.end_ns < horizon_ns]:
            self.remove(each)

    def vanished(self) -> list[Stored]:
        """The files that something else has deleted."""
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            names = []
        except OSError:
            return []
        if len(names) >= len(self.files):
            return []
        return [each for each in self.files if not os.path.lexists(self.path_of(each))]

    def remove_marks(self) -> None:
        while self.marks:
            _unlink(f"{self.path}/{self.marks.pop().name}")

    def delete(self) -> None:
        """For one that has no profiles left."""
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def reach(self, span: Stored | Loss) -> None:
        self.ends_ns[span.kind] = max(self.ends_ns.get(span.kind, 0), span.end_ns)

    def _load_file(self, entry: os.DirEntry[str]) -> None:
        parsed = parse_name(entry.name)
        if isinstance(parsed, Stored):
            self._enter(parsed, entry.stat().st_size)
        elif parsed:
            self.marks.append(parsed)
            self.reach(parsed)
        elif entry.name.endswith(".partial"):
            os.unlink(entry.path)

    def _enter(self, stored: Stored, size: int) -> None:
        self.files[stored] = max(size + -size % _BLOCK_BYTES, self._least_bytes)
        self._file_bytes += self.files[stored]
        self._next = max(self._next, stored.last + 1)
        self.reach(stored)

    def _sync_folder(self) -> None:
        with contextlib.suppress(OSError):
            fd = os.open(self.path, os.O_RDONLY)
            try:
                os.fsync(fd)
            finally:
                os.close(fd)


class Folders(dict[str, PolicyFolder]):
    """By name. Indexing makes one that is missing, though not yet on the disk."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self.max_bytes = os.fspath(path), max_bytes
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    self[entry.name].load()

    def __missing__(self, name: str) -> PolicyFolder:
        least_bytes = max(_BLOCK_BYTES, self.max_bytes // _MAX_FILES)
        folder = self[name] = PolicyFolder(self._path, name, least_bytes)
        return folder

    @property
    def used_bytes(self) -> int:
        return sum(each.used_bytes for each in self.values())

    def ends_ns(self) -> dict[tuple[str, str], int]:
        """By folder and kind."""
        return {(name, kind): ns for name, own in self.items() for kind, ns in own.ends_ns.items()}

    def sources(self, policy: str, kind: ProfileKind) -> list[Source]:
        """Oldest first."""
        if (folder := self.get(folder_name(policy))) is None:
            return []
        files = sorted((each for each in folder.files if each.kind is kind), key=age_order)
        return list(map(folder.source, files))


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
