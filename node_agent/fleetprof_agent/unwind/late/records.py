"""What runtimes send during a late walk, such as the code objects of a sleeping thread's frames.

It must reach the table that the stack is in before that is named, though the table may have been
replaced or all sampling stopped. So the late program has a ring, and a map of what was sent, of its
own. The ring is made for the first stack whose heap can be read.
"""

import contextlib
import mmap
from collections.abc import Callable
from ctypes import c_uint64
from weakref import WeakMethod

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType
from fleetprof_agent.bpfload.ring import Ring

_RING_BYTES, _REMEMBERED = 1 << 20, 2048
_MAY_BE_CUT_BYTES = _RING_BYTES // 8

Sink = Callable[[bytes], None]
"""A method that takes a RECORD_RUNTIME."""


class RuntimeRecords:
    """For one thread. Its maps are closed with `resources`."""

    def __init__(self, resources: contextlib.ExitStack) -> None:
        self._resources = resources
        with contextlib.closing(Map("ring", MapType.RINGBUF, mmap.PAGESIZE)) as template:
            self._rings = self._keep(Map("rings", MapType.ARRAY_OF_MAPS, 1, inner=template))
        self._sent = self._keep(Map("sent", MapType.LRU_HASH, _REMEMBERED, key=c_uint64))
        self.maps = (self._rings, self._sent)
        self._ring: Ring | None = None
        self._last_sink: WeakMethod[Sink] | None = None

    def prepare(self, sink: Sink) -> None:
        """Call before a walk that can read the heap."""
        if not self._ring:
            ring = self._keep(Map("ring", MapType.RINGBUF, _RING_BYTES))
            self._rings.set(0, ring.fd)
            self._ring = self._resources.enter_context(contextlib.closing(Ring(ring)))
        if not self._last_sink or self._last_sink() != sink:
            self._sent.take_all()
            self._last_sink = WeakMethod(sink)

    def deliver(self, sink: Sink | None) -> bool:
        """Call after any. Says whether there was so much that another walk may send more."""
        records = self._ring.read() if self._ring else []
        for record in records:
            if sink and record[0] == shared.RECORD_RUNTIME:
                sink(record)
        return sum(map(len, records)) > _MAY_BE_CUT_BYTES

    def _keep(self, created: Map) -> Map:
        self._resources.callback(created.close)
        return created
