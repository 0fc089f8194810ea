"""Folders and files of a process that are held so that they can be read after it has gone.

They go with its last image, some minutes after its last sample. Until then they keep the space of a
deleted file or a removed container in use.
"""

import itertools
import threading
from weakref import WeakValueDictionary

from fleetprof_agent.process.files import Descriptor, describe

serials = itertools.count(1)
"""For all that is cached by number, so that no two things ever have the same one."""


class HeldPath:
    """An O_PATH descriptor, shared by the processes that have the same folder or file."""

    __slots__ = ("__weakref__", "descriptor", "serial")

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor, self.serial = descriptor, next(serials)


class HeldPaths:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._held = WeakValueDictionary[tuple[int, int, int], HeldPath]()

    def share(self, descriptor: Descriptor, by_mount: bool = False) -> HeldPath | None:
        """None past the limit. One folder has other things under it in each mount of it."""
        facts = describe(descriptor)
        if facts is None:
            return None
        key = (facts.identity.device, facts.identity.inode, facts.mount_id if by_mount else -1)
        with self._lock:
            held = self._held.get(key)
            if held is None and len(self._held) < self._limit:
                held = self._held[key] = HeldPath(descriptor)
            return held
