"""When the status writers look at each object.

A writer sweeps over all its objects each second, or sooner on a change, so it needs no timer for a
measurement that may go stale. In a large fleet a sweep is held to a share of a core, and is spread
over several rounds. Each round begins with the objects that can't wait for the sweep. Whatever the
work, the writer rests in proportion to it, so the loop stays free for reports and assignments.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from fleetprof.daemon.backoff import Backoff
from fleetprof.daemon.bucket import Bucket
from fleetprof_operator.state.fleet import Fleet

ROUND_S = 1.0
_GATHER_S = 0.05
_SLICE_S = 0.01
_LONGEST_WORK_S = 0.25
"""Anything longer was a pause of the whole process, which earns no rest."""
_REST_PER_WORK, _REST_WHILE_MANY_CONNECT = 3, 12
SWEEP_MS_PER_S, SWEEP_MS_AT_ONCE = 80, 250


class WorkQueue:
    """Which objects to look at, round by round."""

    def __init__(
        self, everything: Callable[[], Iterable[str]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._everything = everything
        self._clock = clock
        self._urgent: dict[str, None] = {}
        self._sweep: deque[str] = deque()
        self._time_limit = Bucket(SWEEP_MS_PER_S, SWEEP_MS_AT_ONCE)
        self._is_sweeping = False
        self.is_behind = False
        """The last round ran out of time, so the next should follow at once."""

    def prioritise(self, key: str) -> None:
        self._urgent[key] = None

    def charge(self, took_s: float) -> None:
        """What it cost to look at the latest object."""
        if self._is_sweeping:
            self._time_limit.borrow(1000 * took_s, self._clock())

    def round(self, only_urgent: bool = False) -> Iterator[str]:
        """No object comes twice."""
        urgent, self._is_sweeping, self.is_behind = list(self._urgent), False, False
        for key in urgent:
            del self._urgent[key]
            yield key
        if only_urgent:
            return
        self._is_sweeping, seen, end_s = True, set(urgent), self._clock() + ROUND_S
        if not self._sweep:
            self._sweep.extend(self._everything())
        while self._sweep and self._time_limit.has(now_s := self._clock()):
            if now_s > end_s:
                self.is_behind = True
                return
            if (key := self._sweep.popleft()) not in seen:
                yield key


class Pacer:
    def __init__(self, fleet: Fleet, queue: WorkQueue) -> None:
        self._fleet, self._queue = fleet, queue
        self._changed = asyncio.Event()
        self._worked_s = 0.0
        fleet.listeners.append(lambda _nodes: self._changed.set())

    async def next_round(self) -> None:
        if not self._queue.is_behind:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(ROUND_S):
                    await self._changed.wait()
        await asyncio.sleep(_GATHER_S)  # Assignments go first, and changes come in bursts.
        self._changed.clear()

    @contextlib.contextmanager
    def working(self, looking: bool = False) -> Iterator[None]:
        """`looking` is the work of finding out whether to write."""
        # Not CPU time: on a starved machine, that would let the writers take up the whole loop.
        began_s = time.monotonic()
        try:
            yield
        finally:
            took_s = min(time.monotonic() - began_s, _LONGEST_WORK_S)
            self._worked_s += took_s
            if looking:
                self._queue.charge(took_s)

    async def rest(self) -> None:
        if self._worked_s >= _SLICE_S:
            worked_s, self._worked_s = self._worked_s, 0.0
            are_many_connecting = self._fleet.are_many_connecting(time.monotonic())
            await asyncio.sleep(
                (_REST_WHILE_MANY_CONNECT if are_many_connecting else _REST_PER_WORK) * worked_s
            )


def write_backoff() -> Backoff:
    return Backoff(0.5, 10.0, jitter=False)
