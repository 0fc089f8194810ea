"""The maps of bpf/unwind/keep.c."""

from collections.abc import Callable
from ctypes import c_uint64

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType

RECENT_PAGES = 512
"""How many the kernel remembers having sent."""


class KeepingMaps:
    """Kept stacks have a ring of their own, so that they never crowd out a sample."""

    def __init__(self, add: Callable[[Map], Map], ring_bytes: int) -> None:
        self.ring = add(Map("kept_ring", MapType.RINGBUF, ring_bytes))
        self.refused = add(Map("keeping_refused", MapType.ARRAY, 1, c_uint64))
        add(Map("kept_pages", MapType.LRU_HASH, RECENT_PAGES, key=c_uint64))
        add(Map("keeping", MapType.PERCPU_ARRAY, 1, shared.keeping))
