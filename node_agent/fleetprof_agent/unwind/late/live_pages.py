"""Copies of what a running process has outside its stacks, for the late walks of those.

A JIT compiler's frames can be unwound only with its descriptions of its code. Those seldom change,
and its runtime checks that they still fit. All of the stacks that are walked together share the
copies, which must be no older than any of them.
"""

import bisect
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import LiveMemory, ReadError
from fleetprof_agent.unwind.late.memory import PAGE_BYTES, SecretMemory

MAX_PAGES: int = shared.MAX_KEPT_SPANS - 16
"""A stack's own memory takes a few spans."""

Span = tuple[int, int, int]
"""A struct kept_span."""
Read = Callable[[Callable[[LiveMemory], None]], Future[None]]


class LivePages:
    """For one thread. Each page comes with the next, since a read may cross into that."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self.since_s = time.monotonic()
        self._copies: dict[int, SecretMemory | None] = {}
        self._spans: list[Span] = []

    @property
    def is_full(self) -> bool:
        return len(self._copies) >= MAX_PAGES

    def spans_outside(self, stack: range) -> list[Span]:
        """Sorted. The stack has moved on since it was sampled."""
        first = bisect.bisect_left(self._spans, (stack.start - 2 * PAGE_BYTES + 1,))
        return self._spans[:first] + self._spans[bisect.bisect_left(self._spans, (stack.stop,)) :]

    def fetch(self, pages: Collection[int]) -> bool:
        """Waits for those that it has not tried. Says whether it got any."""
        wanted = [at for at in pages if at not in self._copies][: MAX_PAGES - len(self._copies)]
        self._copies |= dict.fromkeys(wanted)
        copied: list[tuple[int, int, SecretMemory]] = []
        if not wanted or self._read(partial(_copy, wanted, copied)).exception():
            return False
        for address, size, copy in copied:
            self._copies[address] = copy
            bisect.insort(self._spans, (address, size, copy.address))
        return bool(copied)


def _copy(
    pages: list[int], copied: list[tuple[int, int, SecretMemory]], memory: LiveMemory
) -> None:
    for address in pages:
        try:
            copy = SecretMemory(2 * PAGE_BYTES)
            size = memory.read_into(copy, address)
        except (OSError, ReadError):
            continue
        if size:
            copied.append((address, size, copy))
