"""Reads the ring of kept stacks, and pairs each with its RECORD_STACK.

A stack takes pages, so the ring can fill while the engine waits for the kernel to swap its maps.
A thread of its own therefore empties it too, and then wakes the engine.
"""

import contextlib
import ctypes
import os
import select
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map
from fleetprof_agent.bpfload.ring import Ring
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.unwind.late.finisher import Finisher, Kept
from fleetprof_agent.unwind.late.maps import RECENT_PAGES
from fleetprof_agent.unwind.late.memory import PAGE_BYTES, SecretMemory
from fleetprof_agent.unwind.late.records import Sink
from fleetprof_agent.unwind.late.stack import LateStack
from fleetprof_agent.unwind.stops import Stop

_MAX_UNCLAIMED_BYTES = 8 << 20
_UNCLAIMED_S = 1.0
"""A stack's own record follows at once, unless there was no room for it."""


class _Arrived:
    __slots__ = ("at_s", "pages", "start")

    def __init__(self) -> None:
        self.at_s, self.start = time.monotonic(), None
        self.pages: dict[int, tuple[Hashable, SecretMemory]] | None = {}
        """None if one could not be held."""


class KeptStacks:
    """For the engine's thread. Read this ring after the others, and then take their records."""

    def __init__(self, ring: Map, finisher: Finisher, meter: Meter) -> None:
        self._finisher, self._meter = finisher, meter
        self._ring = Ring(ring, self._take)
        self._arrived: dict[int, _Arrived] = {}
        self._recent = OrderedDict[int, SecretMemory]()
        """By hash, the pages that the kernel may refer to and not send again."""
        self._last_page_s, self._bytes_since_drain = 0.0, 0
        self._lock = threading.RLock()
        self.fd, self._closing = os.eventfd(0, os.EFD_CLOEXEC), os.eventfd(0, os.EFD_CLOEXEC)
        """The first is written to whenever stacks have come."""
        self._thread = threading.Thread(target=self._run, args=[ring.fd], name="kept", daemon=True)
        self._thread.start()

    def read(self) -> None:
        with self._lock:
            self._ring.read()

    def claim(
        self,
        header: Any,
        record: bytes,
        image: ProcessImage | None,
        uids: Sequence[str],
        sink: Sink,
    ) -> LateStack:
        """For a stack that is unfinished."""
        with self._lock:
            if not ((known := self._arrived.get(header.stack_id)) and known.start):
                self._ring.catch_up(self.read)
            arrived, stack = self._arrived.pop(header.stack_id, None), LateStack(record)
        has_room = self._finisher.room.has_room(header.cgroup_id)
        if image is None:
            stack.give_up(Stop.UNKNOWN_CODE)
        elif arrived and arrived.start and arrived.start.first_frame >= header.user_frames > 0:
            stack.is_finished = True  # Its policy's depth ends before the table was lacking.
        elif has_room and arrived and arrived.start and arrived.pages is not None:
            self._finisher.add(stack, Kept(arrived.start, arrived.pages, sink), image, uids)
        else:
            stack.give_up(Stop.NO_ROOM_TO_KEEP)
        return stack

    def forget_unclaimed(self, read_at_s: float) -> None:
        """Takes the time at which all rings were read."""
        with self._lock:
            if self._last_page_s < read_at_s - _UNCLAIMED_S:
                self._recent.clear()
            for stack_id, arrived in list(self._arrived.items()):
                if arrived.at_s < read_at_s - _UNCLAIMED_S:
                    del self._arrived[stack_id]
            self._bytes_since_drain = 0

    def close(self) -> None:
        os.eventfd_write(self._closing, 1)
        self._thread.join()
        self._ring.close()
        os.close(self.fd)
        os.close(self._closing)

    def _run(self, ring_fd: int) -> None:
        with select.epoll() as epoll:
            epoll.register(ring_fd, select.EPOLLIN | select.EPOLLET)
            epoll.register(self._closing, select.EPOLLIN)
            while all(fd != self._closing for fd, _ in epoll.poll()):
                if self._bytes_since_drain < _MAX_UNCLAIMED_BYTES:
                    with self._meter.preparing():
                        self.read()
                os.eventfd_write(self.fd, 1)

    def _take(self, record_at: int, size: int) -> bytes:
        """Pages go straight from the ring to where they are kept."""
        page = shared.kept_page.from_address(record_at)
        self._bytes_since_drain += size
        arrived = self._arrived.get(page.stack_id) or _Arrived()
        self._arrived[page.stack_id] = arrived
        if page.tag == shared.RECORD_KEPT_STACK:
            arrived.start = shared.kept_stack.from_buffer_copy(
                shared.kept_stack.from_address(record_at)
            )
        elif (copy := self._copy_of(page, size)) and arrived.pages is not None:
            arrived.pages[page.address] = (page.hash, copy)
        else:
            arrived.pages = None
        return b""

    def _copy_of(self, page: Any, size: int) -> SecretMemory | None:
        copy = self._recent.pop(page.hash, None)
        if copy is None and size > PAGE_BYTES:
            with contextlib.suppress(OSError):
                copy = SecretMemory()
                ctypes.memmove(copy.address, page.words, PAGE_BYTES)
        if copy:
            self._recent[page.hash], self._last_page_s = copy, time.monotonic()
            if len(self._recent) > 2 * RECENT_PAGES:
                self._recent.popitem(last=False)
        return copy
