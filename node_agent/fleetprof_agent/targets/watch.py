"""Wakes the agent when a cgroup that a policy names is made or removed, so that it need not poll.

Every existing ancestor is watched, from the top down. A folder that appears meanwhile is thus
either found on the way down or announced by its parent.
"""

import contextlib
import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

_CREATE_OR_DELETE = 0x100 | 0x200
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None, use_errno=True)


class Inotify:
    """Tells of entries that are made in, or removed from, the folders that it watches."""

    def __init__(self) -> None:
        fd: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self.fd = fd if fd >= 0 else None

    def add(self, folder: bytes) -> int | None:
        """None where the folder is gone, or the user's limits are used up."""
        if self.fd is None:
            return None
        watch: int = _libc.inotify_add_watch(self.fd, folder, _CREATE_OR_DELETE)
        return watch if watch >= 0 else None

    def remove(self, watch: int) -> None:
        _libc.inotify_rm_watch(self.fd, watch)

    def events(self) -> list[tuple[int | None, bytes]]:
        """Each has its watch and the entry's name. No watch means that events were lost."""
        events = []
        with contextlib.suppress(BlockingIOError):
            while self.fd is not None:
                data, at = os.read(self.fd, 1 << 16), 0
                while at < len(data):
                    watch, mask, _, length = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + length
                    name = data[at - length : at].rstrip(b"\0")
                    events.append((None if mask & _OVERFLOW else watch, name))
        return events

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)


class CgroupWatch:
    """Where the user's inotify limits are used up, changes are seen at the next interval."""

    def __init__(self) -> None:
        self._inotify = Inotify()
        self.fd = self._inotify.fd
        self._awaited: set[tuple[int, bytes]] = set()

    def watch_only(self, mount: Path, paths: Iterable[str]) -> None:
        watches: dict[bytes, int | None] = {}
        awaited = set()
        for path in paths:
            folder = bytes(mount)
            for name in filter(None, os.fsencode(path).split(b"/")):
                if folder not in watches:
                    watches[folder] = self._inotify.add(folder)
                if (watch := watches[folder]) is None:
                    break
                awaited.add((watch, name))
                folder += b"/" + name
        for stale in {watch for watch, _ in self._awaited}.difference(watches.values()):
            self._inotify.remove(stale)
        self._awaited = awaited

    def changed(self) -> bool:
        """Call when the descriptor is readable."""
        return any(event[0] is None or event in self._awaited for event in self._inotify.events())

    def close(self) -> None:
        self._inotify.close()
