"""One policy's folder, with its profiles of both kinds."""

import contextlib
import functools
import os
import re
import stat

from fleetprof.coverage.record import namespace_of
from fleetprof.profiles.model import ProfileKind
from fleetprof.profiles.stored import Loss, Stored, leftovers, parse_name, start_of_unnumbered
from fleetprof.short_names import short_name

_BLOCK_BYTES = 4096
_LONGEST_INTERVAL_NS = 330 * 10**9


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
        """As an agent without the coverage record left them."""
        self.ends_ns: dict[ProfileKind, int] = {}
        """Up to when each kind is accounted for."""
        self._least_bytes = least_bytes
        self._file_bytes = 0
        self._next = 0
        self._unnumbered: dict[Stored, str] = {}

    @property
    def used_bytes(self) -> int:
        return self._least_bytes + self._file_bytes if self.files else 0

    def path_of(self, stored: Stored) -> str:
        return f"{self.path}/{self._unnumbered.get(stored) or stored.name}"

    def load(self) -> None:
        """Also finishes a merge that was cut short."""
        for name, facts in self._listing():
            parsed = parse_name(name)
            if isinstance(parsed, Stored):
                self._enter(parsed, facts.st_size)
            elif parsed:
                self.marks.append(parsed)
                self.reach(parsed)
            elif name.endswith(".partial"):
                _unlink(f"{self.path}/{name}")
        for each in leftovers(self.files):
            self.remove(each)

    def adopt_unnumbered(self, skew_ns: int, now_ns: int) -> None:
        """Takes in what an agent without merging wrote. Each file was written as it ended."""
        for name, facts in self._listing():
            if (start_ns := start_of_unnumbered(name)) is None:
                continue
            lasted_ns = facts.st_mtime_ns - start_ns
            lasted_ns = lasted_ns if 0 < lasted_ns < _LONGEST_INTERVAL_NS else _LONGEST_INTERVAL_NS
            start_ns = max(min(start_ns - skew_ns, now_ns), 0)
            stored = self.numbered(ProfileKind.ON_CPU, start_ns, min(start_ns + lasted_ns, now_ns))
            stored = stored._replace(suffix=".pb.gz")
            try:
                os.rename(f"{self.path}/{name}", self.path_of(stored))
            except OSError:
                self._unnumbered[stored] = name
            self._enter(stored, facts.st_size)

    @property
    def can_merge(self) -> bool:
        """A file without its number could not be told for a leftover."""
        return not self._unnumbered

    def numbered(self, kind: ProfileKind, start_ns: int, end_ns: int) -> Stored:
        return Stored(kind, start_ns, end_ns, self._next, self._next)

    def write(self, stored: Stored, content: bytes) -> None:
        """Raises OSError. A merged file is on the disk before this returns, and its sources go."""
        partial, flags = f"{self.path}/.partial", os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            try:
                fd = os.open(partial, flags, 0o600)
            except FileNotFoundError:
                self.make()
                fd = os.open(partial, flags, 0o600)
            try:
                left = memoryview(content)
                while left:
                    left = left[os.write(fd, left) :]
                if stored.level:
                    os.fsync(fd)
            finally:
                os.close(fd)
            os.rename(partial, self.path_of(stored))
        except OSError:
            _unlink(partial)
            raise
        self._enter(stored, len(content))
        if stored.level:
            self._sync_folder()
            for each in leftovers(self.files):
                self.remove(each)

    def make(self) -> None:
        os.makedirs(os.path.dirname(self.path), mode=0o700, exist_ok=True)
        os.makedirs(self.path, mode=0o700, exist_ok=True)

    def remove(self, stored: Stored) -> None:
        _unlink(self.path_of(stored))
        self._file_bytes -= self.files.pop(stored)
        self._unnumbered.pop(stored, None)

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

    def _listing(self) -> list[tuple[str, os.stat_result]]:
        found = []
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(self.path)):
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((facts := os.lstat(f"{self.path}/{name}")).st_mode):
                        found.append((name, facts))
        return found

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


def _unlink(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)
