"""The files that processes have mapped, with a bounded number of descriptors and tables.

A Binary lives as long as some process image refers to it, and holds a descriptor until its table
is built and no other product waits for it. Tables are kept apart, by file identity, so that a
command that runs again and again is read once. Whatever a bound pushes out can be opened again
through a process that still maps it.
"""

import itertools
import resource
import threading
from collections import Counter, OrderedDict
from weakref import WeakValueDictionary

from fleetprof_agent.symbols.files import Descriptor, Identity
from fleetprof_agent.symbols.table import SymbolTable, text

MAX_DESCRIPTORS = 2048
MAX_TABLES = 4096
MAX_CACHE_BYTES = 32 << 20

# Stand-ins for code that has no file. No real file has inode 0.
VDSO = Identity(0, 0, 0, 0, 1)
KERNEL = Identity(0, 0, 0, 0, 2)

_serials = itertools.count(1)


class Binary:
    """One version of a file under one path. Without an identity, it could not be opened."""

    __slots__ = ("__weakref__", "descriptor", "identity", "path", "raw_path", "serial")

    def __init__(self, raw_path: bytes, identity: Identity | None) -> None:
        self.raw_path = raw_path
        self.path = text(raw_path.removesuffix(b" (deleted)"))
        self.identity = identity
        self.serial = next(_serials)
        self.descriptor: Descriptor | None = None


class BinaryCache:
    """Shared by the sampling thread and the symbolizer. No I/O is done under its lock."""

    def __init__(
        self, max_descriptors: int | None = None, max_bytes: int = MAX_CACHE_BYTES
    ) -> None:
        if max_descriptors is None:
            allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            max_descriptors = min(MAX_DESCRIPTORS, allowed // 4)
        self._max_descriptors = max_descriptors
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._binaries = WeakValueDictionary[tuple[bytes, Identity | None], Binary]()
        self._holding = WeakValueDictionary[int, Binary]()
        self._tables = OrderedDict[Identity, SymbolTable]()
        # Containers of one image give a file a device each. Equal tables are stored once.
        self._distinct: dict[bytes, tuple[SymbolTable, int]] = {}
        self._bytes = 0
        self._pins = Counter[Identity | None]()

    @property
    def descriptors(self) -> int:
        return len(self._holding)

    @property
    def table_bytes(self) -> int:
        return self._bytes

    def binary(self, raw_path: bytes, identity: Identity | None) -> Binary:
        with self._lock:
            binary = self._binaries.get((raw_path, identity))
            if binary is None:
                binary = self._binaries[raw_path, identity] = Binary(raw_path, identity)
            return binary

    def offer(self, binary: Binary, descriptor: Descriptor) -> None:
        """Keeps the descriptor if the binary needs one, at the cost of the oldest if need be."""
        with self._lock:
            if binary.identity in self._tables and binary.identity not in self._pins:
                return
            self._holding.pop(binary.serial, None)
            self._holding[binary.serial] = binary
            binary.descriptor = binary.descriptor or descriptor
            excess = len(self._holding) - self._max_descriptors
            oldest = list(itertools.islice(self._holding.values(), max(excess, 0)))
        self._release(oldest)

    def pin(self, identity: Identity) -> None:
        """Until `unpin`, only the bound on descriptors closes those of this file."""
        with self._lock:
            self._pins[identity] += 1

    def unpin(self, identity: Identity) -> None:
        with self._lock:
            self._pins[identity] -= 1
            if not self._pins[identity]:
                del self._pins[identity]
            is_done = identity in self._tables
        if is_done:
            self.release(identity)

    def release(self, identity: Identity) -> None:
        """Closes the descriptors of a file, under whatever paths it is known."""
        with self._lock:
            if identity in self._pins:
                return
            holders = [held for held in self._holding.values() if held.identity == identity]
        self._release(holders)

    def _release(self, binaries: list[Binary]) -> None:
        for binary in binaries:
            with self._lock:
                self._holding.pop(binary.serial, None)
                descriptor, binary.descriptor = binary.descriptor, None
            # Outside the lock: the last close of a deleted file frees its blocks.
            del descriptor

    def table(self, identity: Identity) -> SymbolTable | None:
        with self._lock:
            table = self._tables.get(identity)
            if table is not None:
                self._tables.move_to_end(identity)
            return table

    def store(self, identity: Identity, table: SymbolTable) -> None:
        """Keeps a table, at the cost of those that were used longest ago."""
        hash(table.packed)  # Computed once and remembered, so do it before taking the lock.
        with self._lock:
            self._forget(identity)
            table, users = self._distinct.get(table.packed, (table, 0))
            self._distinct[table.packed] = (table, users + 1)
            self._tables[identity] = table
            if not users:
                self._bytes += len(table.packed)
            while len(self._tables) > MAX_TABLES or self._bytes > self.max_bytes:
                self._forget(next(iter(self._tables)))
        self.release(identity)

    def discard(self, identity: Identity) -> None:
        with self._lock:
            self._forget(identity)

    def _forget(self, identity: Identity) -> None:
        table = self._tables.pop(identity, None)
        if table is None:
            return
        _, users = self._distinct.pop(table.packed)
        if users > 1:
            self._distinct[table.packed] = (table, users - 1)
        else:
            self._bytes -= len(table.packed)
