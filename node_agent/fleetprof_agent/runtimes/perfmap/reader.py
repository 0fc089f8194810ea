"""Has the worker read a map when it has changed. The map's key is awaited meanwhile."""

import time
from collections.abc import Callable
from functools import partial

from fleetprof_agent.process.files import Identity, describe, open_inside
from fleetprof_agent.runtimes.perfmap.entries import Entries
from fleetprof_agent.runtimes.perfmap.growth import Watcher
from fleetprof_agent.runtimes.perfmap.history import Snapshots
from fleetprof_agent.runtimes.perfmap.jit_map import MAX_READING_BYTES, JitMap, MapState
from fleetprof_agent.runtimes.perfmap.location import CLOCK_SLACK_NS, has_successor
from fleetprof_agent.system.host import monotonic_at
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import Search

PERF_MAP = JobKind(
    "perf-map",
    2,
    "fleetprof_agent.runtimes.perfmap.parser:read_map",
    max_bytes=MAX_READING_BYTES,
    is_cached=False,
)
SNAPSHOT_WAIT_S = 12.0
"""How old a snapshot may be for the next to be waited for. An interval waits 15 s for names."""


class MapReader:
    def __init__(
        self, scheduler: JobScheduler, watcher: Watcher, spare_bytes: Callable[[], int]
    ) -> None:
        self._scheduler, self._awaited = scheduler, scheduler.awaited
        self._watcher, self._spare_bytes = watcher, spare_bytes

    def refresh(self, known: JitMap, pending: Pending) -> None:
        """For the thread that names stacks, which then waits for all that the map has by now."""
        key = known.process.key
        if known.has_snapshots:
            self._catch_up(known, pending)
            pending.add(key, partial(self._await_snapshot, known, time.monotonic_ns()))
        elif key in self._awaited:  # That reading began too early.
            pending.add(key, partial(self._catch_up, known))
        else:
            self._catch_up(known, pending)

    def _catch_up(self, known: JitMap, pending: Pending) -> None:
        pending.add(key := known.process.key)
        if key not in self._awaited:
            self._awaited.add(key)
            self._read_if_changed(known)

    def _await_snapshot(self, known: JitMap, asked_ns: int, pending: Pending) -> None:
        """Only the next one can show that the code has stayed where it was."""
        pending.add(key := known.process.key)
        taken = known.content.taken if isinstance(known.content, Snapshots) else ()
        if taken and taken[-1].start < asked_ns and key not in self._awaited and key.is_running:
            left_s = SNAPSHOT_WAIT_S - (time.monotonic_ns() - taken[-1].start) / 1e9
            if left_s > 0:
                self._awaited.add(key)
                then = partial(self._read_if_changed, known)
                self._watcher.await_change(known.growth, left_s, then)

    def _read_if_changed(self, known: JitMap) -> None:
        now_ns, process = time.monotonic_ns(), known.process
        if identity := known.growth.look():
            self._watcher.watch(known.growth)
        seen_as = identity or _sign_of_no_map(known)
        if has_successor(process) or (process.is_shared and identity):
            known.state = MapState.TAKEN
        elif seen_as is not None and seen_as == known.seen_as:
            known.current_at_ns = now_ns
        elif now_ns / 1e9 < known.pace.next_start():
            known.state, known.problem = MapState.POSTPONED, "reading it so often costs too much"
        else:
            self._read(known, now_ns, seen_as, _searches(known, now_ns))
            return
        self._awaited.discard(process.key)

    def _read(self, known: JitMap, asked_ns: int, seen_as: object, searches: list[Search]) -> None:
        def done(outcome: Outcome) -> None:
            known.pace.charge(outcome.cpu_ns / 1e9, time.monotonic())
            if outcome.content is None and not outcome.problem and searches[1:]:
                self._read(known, asked_ns, seen_as, searches[1:])
                return
            try:
                known.state = self._take(known, outcome, seen_as)
                # What was read of a map that can't be read any more says nothing of later code.
                is_current = known.state is MapState.READ
                is_settled = known.state is not MapState.POSTPONED and not known.content.readings
                known.seen_as = seen_as if is_current or is_settled else None
                known.current_at_ns = asked_ns if is_current else known.current_at_ns
            finally:
                self._awaited.discard(known.process.key)

        if not (searches and self._scheduler.search(searches[0], PERF_MAP, done, known.owner)):
            if not known.problem:
                known.state, known.problem = MapState.POSTPONED, "its /tmp could not be reached"
            self._awaited.discard(known.process.key)

    def _take(self, known: JitMap, outcome: Outcome, seen_as: object) -> MapState:
        known.problem = outcome.problem
        if not outcome.is_final:
            return MapState.POSTPONED
        if outcome.content is None:
            return MapState.UNUSABLE if outcome.problem else MapState.MISSING
        if has_successor(known.process) or known.process.is_shared:
            return MapState.TAKEN
        try:
            reading = Entries(outcome.content)
        except ValueError:
            known.problem = "reading it failed"
            return MapState.UNUSABLE
        # Its time is taken after it has been read, and may be that of other content by then.
        before_ns = seen_as.modified_ns if isinstance(seen_as, Identity) else outcome.modified_ns
        was_left_over = monotonic_at(before_ns) < known.process.began_ns
        if before_ns != outcome.modified_ns and (known.has_snapshots or was_left_over):
            known.problem = "it was being written anew"
            return MapState.POSTPONED
        is_added = reading.progress.continues or known.has_snapshots
        if reading.size_bytes > self._spare_bytes() + (0 if is_added else known.size_bytes):
            known.problem = "the maps in use don't fit in the agent's memory for them"
            return MapState.POSTPONED
        return known.take(reading, monotonic_at(outcome.modified_ns))


def _searches(known: JitMap, now_ns: int) -> list[Search]:
    process, arguments = known.process, known.next_reading(now_ns)
    path = process.map_name if process.tmp else b"tmp/" + process.map_name
    return [
        Search(held.descriptor, -held.serial, paths, False, process.owners, arguments)
        for held, paths in ((process.tmp or process.root, (path,)), (process.map_file, ()))
        if held
    ]


def _sign_of_no_map(known: JitMap) -> object:
    """Something that changes when a map appears, if the kernel's caches can tell."""
    process = known.process
    if process.tmp is None or process.map_file:
        return None
    try:
        open_inside(process.tmp.descriptor, process.map_name, only_cached=True)
    except FileNotFoundError:
        return MapState.MISSING
    except OSError:
        # A tmpfs remembers no failed lookup, but no file appears in it without changing the folder.
        folder = describe(process.tmp.descriptor)
        is_settled = folder and folder.identity.changed_ns < time.time_ns() - CLOCK_SLACK_NS
        if is_settled and known.state in (MapState.UNREAD, MapState.MISSING):
            return folder
    return None
