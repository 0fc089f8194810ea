"""How long a map was at each time, which dates its entries: they have no times of their own.

One thread looks at the size and the time of change of each map, four times a second. It opens none
of them, runs only while a sampled process has one, and waits for no filesystem.
"""

import contextlib
import threading
import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple
from weakref import WeakSet

from fleetprof_agent.process.files import Identity, describe, open_inside
from fleetprof_agent.runtimes.perfmap.entries import NEVER
from fleetprof_agent.runtimes.perfmap.location import CLOCK_SLACK_NS, JitProcess
from fleetprof_agent.system.host import monotonic_at

LOOK_EVERY_S = 0.25
_MAX_LOOKS_PER_S = 200
_MAX_MARKS = 256


class _Mark(NamedTuple):
    size: int
    reached_ns: int
    """From then on the map was at least this long."""
    seen_ns: int
    """Until then it was no longer."""


class Growth:
    """For any thread. Times are by the monotonic clock."""

    def __init__(self, process: JitProcess) -> None:
        self.process = process
        self._lock = threading.Lock()
        self._marks: tuple[_Mark, ...] = ()
        self.has_shrunk = False

    def look(self) -> Identity | None:
        """The map as it is now, if there is one and the kernel's caches can tell."""
        process, file = self.process, None
        with self._lock:
            now_ns = time.monotonic_ns()
            with contextlib.suppress(OSError):
                try:
                    if tmp := process.tmp:
                        file = open_inside(tmp.descriptor, process.map_name, only_cached=True)
                except FileNotFoundError:
                    file = process.map_file.descriptor if process.map_file else None
            if not (facts := describe(file) if file else None):
                return None
            written_ns = monotonic_at(facts.identity.modified_ns)
            if written_ns >= process.began_ns:
                reached_ns = min(written_ns + CLOCK_SLACK_NS, time.monotonic_ns())
                self._add(_Mark(facts.identity.size, reached_ns, now_ns))
        return facts.identity

    def start_over(self) -> None:
        """For a map that has been written anew."""
        with self._lock:
            self._marks, self.has_shrunk = (), False
        self.look()

    def least_size_at(self, time_ns: int) -> int:
        marks = self._marks
        after = bisect_right(marks, time_ns, key=attrgetter("reached_ns"))
        return marks[after - 1].size if after else 0

    def most_size_at(self, time_ns: int) -> int:
        marks = self._marks
        at = bisect_left(marks, time_ns, key=attrgetter("seen_ns"))
        return marks[at].size if at < len(marks) else NEVER

    @property
    def first_size(self) -> int:
        return marks[0].size if (marks := self._marks) else 0

    def _add(self, mark: _Mark) -> None:
        marks, last = self._marks, self._marks[-1] if self._marks else _Mark(-1, 0, 0)
        # Sizes of another content say nothing of the one that has been read.
        self.has_shrunk |= mark.size < last.size
        if self.has_shrunk:
            return
        if mark.size == last.size:
            self._marks = (*marks[:-1], last._replace(seen_ns=mark.seen_ns))
            return
        if len(marks) >= _MAX_MARKS:  # Fewer marks only make the bounds wider.
            marks = marks[: _MAX_MARKS // 2 : 2] + marks[_MAX_MARKS // 2 :]
        self._marks = (*marks, mark._replace(reached_ns=max(mark.reached_ns, last.seen_ns)))


class _Wait(NamedTuple):
    old: Identity | None
    latest: Identity | None
    deadline_s: float
    then: Callable[[], None]


class Watcher:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched = WeakSet[Growth]()
        self._waits: dict[Growth, _Wait] = {}
        self._is_running = False

    def watch(self, growth: Growth) -> None:
        with self._lock:
            self._watched.add(growth)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, name="perf-maps", daemon=True).start()

    def await_change(self, growth: Growth, wait_s: float, then: Callable[[], None]) -> None:
        """Calls `then` once the map has changed and come to rest, or the time is up."""
        old = growth.look()
        with self._lock:
            self._waits[growth] = _Wait(old, old, time.monotonic() + wait_s, then)
        self.watch(growth)

    def watch_none(self) -> None:
        with self._lock:
            self._watched = WeakSet(self._waits)

    def _run(self) -> None:
        while count := self._look_at_all():
            time.sleep(max(LOOK_EVERY_S, count / _MAX_LOOKS_PER_S))

    def _look_at_all(self) -> int:
        with self._lock:
            watched = list(self._watched)
            self._is_running = bool(watched)
        for growth in watched:
            now = growth.look()
            with self._lock:
                if not (wait := self._waits.pop(growth, None)):
                    continue
                if not wait.old != now == wait.latest and time.monotonic() < wait.deadline_s:
                    self._waits[growth] = wait._replace(latest=now)
                    continue
            wait.then()
        return len(watched)
