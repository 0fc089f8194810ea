"""Names generated code from /tmp/perf-PID.map, kept up to date and within a bound on memory.

A map is read at the end of each interval, from where the last reading stopped, and also after its
process has exited. history.py decides what it proves of the time of a sample, and a sample that is
later than the last reading gets no name from it. A map is not used unless it is a regular file of
root or of the process's user, written since the program began.
"""

import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from functools import partial
from weakref import WeakValueDictionary

from fleetprof.api.reasons import StackReason
from fleetprof.profiles import map_names
from fleetprof.profiles.model import Frame
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.interface import Runtime
from fleetprof_agent.runtimes.perfmap.compilers import UNKNOWN, compiler_of
from fleetprof_agent.runtimes.perfmap.growth import Growth, Watcher
from fleetprof_agent.runtimes.perfmap.history import Doubt, Past
from fleetprof_agent.runtimes.perfmap.jit_map import JitMap, MapState
from fleetprof_agent.runtimes.perfmap.location import Program, locate
from fleetprof_agent.runtimes.perfmap.reader import MapReader
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.generated import CodeNames, Sampled
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler

MAX_BYTES = 32 << 20
MAX_MAPS = 1024
KEPT_FOR_S = 900.0
_MAX_ADDRESSES = 10_000
_REASONS: dict[MapState | Doubt, StackReason] = {
    MapState.MISSING: StackReason.PERF_MAP_MISSING,
    **dict.fromkeys((MapState.LEFT_OVER, MapState.TAKEN, *Doubt), StackReason.PERF_MAP_STALE),
}


class PerfMaps(Runtime):
    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._lock = threading.Lock()
        self._maps = OrderedDict[Program, JitMap]()
        self._growths = WeakValueDictionary[Program, Growth]()
        self._pasts: dict[tuple[int, int], Past] = {}
        """By a map's serial and an address."""
        self._watcher = Watcher()
        # One interval's maps can't be evicted, so they have a bound of their own.
        self._reader = MapReader(scheduler, self._watcher, lambda: 2 * MAX_BYTES - self.size_bytes)

    @property
    def size_bytes(self) -> int:
        with self._lock:
            return sum(each.size_bytes for each in self._maps.values())

    def note_process(self, key: ProcessKey, image: ProcessImage) -> None:
        compiler = compiler_of(image)
        if compiler is UNKNOWN and not image.has_generated_code:
            return
        now = locate(key, compiler, image.root, self.scheduler.binaries.held_paths)
        # A process that is exiting has lost its root and its stack before the rest.
        if now and (self not in image.runtime_state or (now.root and now.key.start_stack)):
            growth = image.runtime_state[self] = self._growths.setdefault(now.key, Growth(now))
            growth.process = now if now.root else growth.process
            if now.map_file and growth.look():
                self._watcher.watch(growth)

    def has_compiler(self, image: ProcessImage) -> bool:
        return bool((growth := self._growth_of(image)) and growth.process.compiler is not UNKNOWN)

    def request_names(self, images: Collection[ProcessImage], pending: Pending) -> None:
        self._evict()
        owners = {growth: each.owner for each in images if (growth := self._growth_of(each))}
        for growth, owner in owners.items():
            with self._lock:
                known = self._maps.setdefault(growth.process.key, JitMap(growth))
                self._maps.move_to_end(growth.process.key)
                known.used_at_s, known.owner, known.doubt = time.monotonic(), owner, None
            self._reader.refresh(known, pending)

    def names_of(self, image: ProcessImage, sampled: Sampled) -> CodeNames | None:
        known = self._map_of(image)
        if known is None or known.current_at_ns < sampled.until_ns:
            return None
        # In this order, since a reading may come meanwhile: a serial is never given older content.
        serial, content, compiler = known.serial, known.content, known.process.compiler
        if not content.readings:
            return None
        verdict_on = content.judge(sampled, known.growth)
        frame_for = partial(map_names.frame_for, dialects=compiler.dialects)

        def frame_at(address: int) -> Frame | None:
            if (past := self._pasts.get((serial, address))) is None:
                past = content.past_of(address, frame_for)
                remember(self._pasts, (serial, address), past, _MAX_ADDRESSES)
            if isinstance(verdict := verdict_on(past), Doubt):
                known.doubt = verdict
                return None
            return verdict

        return CodeNames(frame_at, compiler.entries)

    def state_of(self, image: ProcessImage) -> MapState | Doubt:
        known = self._map_of(image)
        if known is None or known.process.key in self.scheduler.awaited:
            return MapState.UNREAD
        return (known.state is MapState.READ and known.doubt) or known.state

    def why_unnamed(self, image: ProcessImage, policy: str) -> Problem:
        state, known = self.state_of(image), self._map_of(image)
        detail = state.value
        if growth := self._growth_of(image):
            if state is MapState.UNREAD:
                return causes.waiting(self.scheduler, policy)
            detail = detail.format(
                path=f"/tmp/{growth.process.map_name.decode()}",
                problem=known and known.problem,
                how=growth.process.compiler.advice,
            )
        reason = _REASONS.get(state, StackReason.PERF_MAP_INCOMPLETE)
        return Problem(reason, f"Its generated code has no names. {detail}")

    def review(self, is_sampling: bool) -> None:
        if not is_sampling:
            self._watcher.watch_none()

    def _growth_of(self, image: ProcessImage) -> Growth | None:
        return image.runtime_state.get(self)

    def _map_of(self, image: ProcessImage) -> JitMap | None:
        return self._maps.get(growth.process.key) if (growth := self._growth_of(image)) else None

    def _evict(self) -> None:
        """For between intervals, so that no map goes after it is read and before it is used."""
        size_bytes, oldest_s = self.size_bytes, time.monotonic() - KEPT_FOR_S
        with self._lock:
            for key, each in list(self._maps.items()):
                fits = len(self._maps) <= MAX_MAPS and size_bytes <= MAX_BYTES
                if fits and each.used_at_s > oldest_s:
                    break
                size_bytes -= self._maps.pop(key).size_bytes


RUNTIME = PerfMaps
