"""Copies of processes' memory, which are secrets.

They are kept out of Python's heap, in pages that are never swapped, are left out of core dumps, and
go back to the kernel with their last reference. A walk is shown one stack's pages and no others.
"""

import ctypes
import mmap
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable
from weakref import WeakValueDictionary

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map

PAGE_BYTES: int = shared.KEPT_PAGE_BYTES
MAX_BYTES = 32 << 20
_BYTES_PER_STACK = 2048
"""What waits beside its pages."""
_MOST_OF_THE_FREE = 3
_MAP_LOCKED = 0x2000


class SecretMemory(mmap.mmap):
    """Raises OSError where no more may be locked."""

    address: int

    def __new__(cls, size_bytes: int = PAGE_BYTES) -> "SecretMemory":
        made = super().__new__(cls, -1, size_bytes, mmap.MAP_PRIVATE | _MAP_LOCKED)
        made.madvise(mmap.MADV_DONTDUMP)
        made.address = ctypes.addressof(ctypes.c_char.from_buffer(made))
        return made


Pages = dict[int, SecretMemory]
"""By their addresses in the process."""


class Room:
    """Bounds what is kept, and has the kernel keep nothing for which there is no room.

    A cgroup may hold three times what is still free, so it leaves a quarter for the next.
    """

    def __init__(self, refused: Map) -> None:
        self._refused_map, self._refused = refused, 0
        self._lock = threading.Lock()
        self._pages = defaultdict[int, WeakValueDictionary[Hashable, SecretMemory]](
            WeakValueDictionary
        )
        self._stacks = Counter[int]()

    @property
    def bytes(self) -> int:
        with self._lock:
            return sum(self._bytes_by_group().values())

    def has_room(self, cgroup_id: int) -> bool:
        return not self._refused >> _group_of(cgroup_id) & 1

    def share(self, cgroup_id: int, key: Hashable, page: SecretMemory) -> SecretMemory:
        """Counts a page, or returns the one that is held under this key: callers seldom change."""
        with self._lock:
            return self._pages[_group_of(cgroup_id)].setdefault((cgroup_id, key), page)

    def count(self, cgroup_id: int, stacks: int) -> None:
        """Call with 1 once a stack's pages are counted, and with -1 once they are let go."""
        with self._lock:
            self._stacks[_group_of(cgroup_id)] += stacks
            held = self._bytes_by_group()
            free, refused = MAX_BYTES - sum(held.values()), 0
            for group in range(shared.KEEPING_GROUPS) if free <= 0 else held:
                refused |= (held.get(group, 0) >= _MOST_OF_THE_FREE * free) << group
            if refused != self._refused:
                self._refused = refused
                self._refused_map.set(0, ctypes.c_uint64(refused))

    def _bytes_by_group(self) -> dict[int, int]:
        return {
            group: len(self._pages[group]) * PAGE_BYTES + stacks * _BYTES_PER_STACK
            for group, stacks in self._stacks.items()
            if stacks
        }


def _group_of(cgroup_id: int) -> int:
    return int(cgroup_id % shared.KEEPING_GROUPS)
