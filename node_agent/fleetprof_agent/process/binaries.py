"""The files that processes have mapped, with a bounded number of descriptors and tables.

A Binary lives as long as some process image refers to it, and holds a descriptor until its table
is built and no other job waits for it. Tables are kept apart, by file identity, so that a
command that runs again and again is read once. Whatever a bound pushes out can be opened again
through a process that still maps it.
"""

import itertools
import resource
import threading
import time
from collections import Counter, OrderedDict
from dataclasses import dataclass
from weakref import WeakValueDictionary

from fleetprof_agent.process.files import Descriptor, Identity
from fleetprof_agent.process.held_paths import HeldPath, HeldPaths, serials
from fleetprof_agent.process.symbol_table import SymbolTable, text

MAX_DESCRIPTORS = 2048
MAX_HELD_PATHS = 1024
MAX_TABLES = 4096
MAX_CACHE_BYTES = 32 << 20
UNUSED_S = 300.0

# Stand-ins for code that has no file. No real file has inode 0.
VDSO = Identity(0, 0, 0, 0, 1)
KERNEL = Identity(0, 0, 0, 0, 2)

ANONYMOUS, VDSO_PATH = b"[anon]", b"[vdso]"

TableKey = Identity | tuple[Identity | None, int]
"""A file's identity; and for the table of its debug file, also the root that it is under."""


class Binary:
    """One version of a file under one path and root. With no identity, it could not be opened."""

    __slots__ = (
        "__weakref__",
        "descriptor",
        "identity",
        "path",
        "pathless",
        "raw_path",
        "root",
        "serial",
    )

    def __init__(
        self, raw_path: bytes, identity: Identity | None, root: HeldPath | None = None
    ) -> None:
        self.raw_path = raw_path
        self.path = text(raw_path.removesuffix(b" (deleted)"))
        self.identity = identity
        self.root = root
        self.serial = next(serials)
        self.descriptor: Descriptor | None = None
        self.pathless: HeldPath | None = None
        """The file, where no path leads back to it: it is deleted, or on a network filesystem."""

    @property
    def debug_key(self) -> TableKey:
        return self.identity, self.root.serial if self.root else 0


@dataclass(slots=True)
class _Kept:
    table: SymbolTable
    namespace: str
    used_at_s: float


class BinaryCache:
    """Shared by the sampling thread and the symbolizer. No I/O is done under its lock."""

    def __init__(
        self, max_descriptors: int | None = None, max_bytes: int = MAX_CACHE_BYTES
    ) -> None:
        allowed, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.held_paths = HeldPaths(min(MAX_HELD_PATHS, allowed // 8))
        if max_descriptors is None:
            max_descriptors = min(MAX_DESCRIPTORS, allowed // 4)
        self._max_descriptors = max_descriptors
        self.max_bytes = max_bytes
        self._lock = threading.Lock()
        self._binaries = WeakValueDictionary[tuple[bytes, Identity | None, int], Binary]()
        self._holding = WeakValueDictionary[int, Binary]()
        self._tables = OrderedDict[TableKey, _Kept]()
        # Containers of one image give a file a device each. Equal tables are stored once.
        self._distinct: dict[bytes, tuple[SymbolTable, int]] = {}
        self.table_bytes = 0
        self._pins = Counter[Identity | None]()

    def binary(
        self, raw_path: bytes, identity: Identity | None, root: HeldPath | None = None
    ) -> Binary:
        key = (raw_path, identity, root.serial if root else 0)
        with self._lock:
            binary = self._binaries.get(key)
            if binary is None:
                binary = self._binaries[key] = Binary(raw_path, identity, root)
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

    def table(self, key: TableKey) -> SymbolTable | None:
        with self._lock:
            kept = self._tables.get(key)
            if kept is None:
                return None
            self._tables.move_to_end(key)
            kept.used_at_s = time.monotonic()
            return kept.table

    def store(self, key: TableKey, table: SymbolTable, namespace: str = "") -> None:
        """Keeps a table, at the cost of unused ones, and then of the namespace that has most."""
        hash(table.packed)  # Computed once and remembered, so do it before taking the lock.
        with self._lock:
            self._forget(key)
            table, users = self._distinct.get(table.packed, (table, 0))
            self._distinct[table.packed] = (table, users + 1)
            self._tables[key] = _Kept(table, namespace, time.monotonic())
            if not users:
                self.table_bytes += len(table.packed)
            while len(self._tables) > MAX_TABLES or self.table_bytes > self.max_bytes:
                self._forget(self._next_to_go())
        if isinstance(key, Identity):
            self.release(key)

    def discard(self, key: TableKey) -> None:
        with self._lock:
            self._forget(key)

    def _next_to_go(self) -> TableKey:
        """Not the latest, unless it is alone: it has not been used yet."""
        *older, _ = self._tables.items()
        if not older or older[0][1].used_at_s < time.monotonic() - UNUSED_S:
            return next(iter(self._tables))
        held = Counter[str]()
        for kept in self._tables.values():
            held[kept.namespace] += max(len(kept.table.packed), self.max_bytes // MAX_TABLES)
        return max(older, key=lambda each: held[each[1].namespace])[0]

    def _forget(self, key: TableKey) -> None:
        kept = self._tables.pop(key, None)
        if kept is None:
            return
        table = kept.table
        _, users = self._distinct.pop(table.packed)
        if users > 1:
            self._distinct[table.packed] = (table, users - 1)
        else:
            self.table_bytes -= len(table.packed)
