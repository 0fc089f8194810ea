"""Reads the ring of kept stacks, and pairs each with its RECORD_STACK."""

import ctypes
import time
from collections.abc import Hashable, Sequence
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map
from fleetprof_agent.bpfload.ring import Ring
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.unwind.late.finisher import Finisher, Kept
from fleetprof_agent.unwind.late.memory import PAGE_BYTES, SecretMemory
from fleetprof_agent.unwind.late.stack import LateStack
from fleetprof_agent.unwind.stops import Stop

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

    def __init__(self, ring: Map, finisher: Finisher) -> None:
        self._finisher = finisher
        self._ring = Ring(ring, self._take)
        self._arrived: dict[int, _Arrived] = {}

    def read(self) -> None:
        self._ring.read()

    def claim(
        self, header: Any, record: bytes, image: ProcessImage | None, uids: Sequence[str]
    ) -> LateStack:
        """For a stack that is unfinished."""
        if not ((known := self._arrived.get(header.stack_id)) and known.start):
            self._ring.catch_up(self.read)
        arrived, stack = self._arrived.pop(header.stack_id, None), LateStack(record)
        has_room = self._finisher.room.has_room(header.cgroup_id)
        if image is None:
            stack.give_up(Stop.UNKNOWN_CODE)
        elif has_room and arrived and arrived.start and arrived.pages is not None:
            self._finisher.add(stack, Kept(arrived.start, arrived.pages), image, uids)
        else:
            stack.give_up(Stop.NO_ROOM_TO_KEEP)
        return stack

    def forget_unclaimed(self, read_at_s: float) -> None:
        """Takes the time at which the other rings were read."""
        for stack_id, arrived in list(self._arrived.items()):
            if arrived.at_s < read_at_s - _UNCLAIMED_S:
                del self._arrived[stack_id]

    def close(self) -> None:
        self._ring.close()

    def _take(self, record_at: int, _size: int) -> bytes:
        """Pages go straight from the ring to where they are kept."""
        page = shared.kept_page.from_address(record_at)
        arrived = self._arrived.get(page.stack_id) or _Arrived()
        self._arrived[page.stack_id] = arrived
        if page.tag == shared.RECORD_KEPT_STACK:
            arrived.start = shared.kept_stack.from_buffer_copy(
                shared.kept_stack.from_address(record_at)
            )
        elif arrived.pages is not None:
            try:
                copy = SecretMemory()
            except OSError:
                arrived.pages = None
            else:
                ctypes.memmove(copy.address, page.words, PAGE_BYTES)
                arrived.pages[page.address] = (page.hash, copy)
        return b""
