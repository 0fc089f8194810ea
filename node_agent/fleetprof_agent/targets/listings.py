"""The cgroups in a cgroup, remembered until inotify says that one was made or removed there.

A folder is watched before it is read, so a child is either in the listing or announced.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from fleetprof_agent.targets.watch import Inotify


class Folder(NamedTuple):
    path: str
    """As in /proc/PID/cgroup."""
    id: int

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


class Listings:
    def __init__(self, mount: Path) -> None:
        self._mount = mount
        self._inotify = Inotify()
        self.fd = self._inotify.fd
        self._watches: dict[Folder, int] = {}
        self._children: dict[int, Mapping[str, Folder]] = {}
        self._used: set[Folder] = set()
        self.revision = 0
        """While it stays the same, so do the listings that have been given."""
        self.is_blind = False
        """Whether the last pass read a folder that inotify had no room to watch."""

    @contextlib.contextmanager
    def one_pass(self) -> Iterator[None]:
        """Afterwards, only the folders that were asked for during it are watched."""
        self.changed()
        self._used, self.is_blind = set(), False
        try:
            yield
        finally:
            for folder in self._watches.keys() - self._used:
                watch = self._watches.pop(folder)
                self._children.pop(watch, None)
                self.revision += 1
                # A folder that was replaced as it was being listed shares its successor's watch.
                if watch not in self._watches.values():
                    self._inotify.remove(watch)

    @property
    def used(self) -> frozenset[Folder]:
        """So far in this pass."""
        return frozenset(self._used)

    def keep(self, folders: frozenset[Folder]) -> None:
        """As if they had been asked for."""
        self._used |= folders

    def children(self, folder: Folder) -> Mapping[str, Folder]:
        self._used.add(folder)
        where = f"{self._mount}{folder.path}"
        watch = self._watches.get(folder) or self._inotify.add(os.fsencode(where))
        if watch in self._children:
            self._watches[folder] = watch
            return self._children[watch]
        found, parent = {}, folder.path.rstrip("/")
        with contextlib.suppress(OSError), os.scandir(where) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    found[entry.name] = Folder(f"{parent}/{entry.name}", entry.inode())
        if watch is None:
            self.is_blind |= os.path.isdir(where)
            self.revision += 1
        else:
            self._watches[folder], self._children[watch] = watch, found
        return found

    def changed(self) -> bool:
        """Forgets what is out of date. Call when the descriptor is readable."""
        known = len(self._children)
        for watch, _ in self._inotify.events():
            if watch is None:
                self._children.clear()
            else:
                self._children.pop(watch, None)
        self.revision += len(self._children) < known
        return len(self._children) < known

    def close(self) -> None:
        self._inotify.close()
