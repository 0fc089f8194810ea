"""Names generated code from /tmp/perf-PID.map, kept up to date and within a bound on memory.

A map is read at the end of each interval, from where the last reading stopped, and also after its
process has exited. Each reading gives a table of what was added. A lookup goes through them from
the latest, and once there are many the map is read whole again. A map has no times, so code that is
replaced within an interval gets the later name. It is not used unless it is a regular file of root
or of the process's user, written since the process started.
"""

import struct
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from dataclasses import dataclass, field
from enum import Enum

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.files import describe, open_inside
from fleetprof_agent.process.held_paths import serials
from fleetprof_agent.process.mappings import Owner, ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.interface import Runtime
from fleetprof_agent.runtimes.perfmap.location import JitProcess, has_successor, locate
from fleetprof_agent.runtimes.perfmap.parser import PROGRESS
from fleetprof_agent.runtimes.probe import Probe
from fleetprof_agent.symbols import causes
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.worker.jobs import JobKind, Outcome
from fleetprof_agent.worker.pending import Pending
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import Search

PERF_MAP = JobKind(
    "perf-map",
    1,
    "fleetprof_agent.runtimes.perfmap.parser:read_map",
    max_bytes=16 << 20,
    is_cached=False,
)
MAX_BYTES = 32 << 20
MAX_MAPS = 1024
MAX_READINGS = 32
KEPT_FOR_S = 900.0
# A map is read again and again, so each has a pace of its own within the node's.
SHARE, BURST_S = 0.01, 3.0
# File times come from a clock that moves only at each tick of the kernel.
_CLOCK_SLACK_NS = 20_000_000

_JVM = "libjvm"
_NODE = "Start Node.js with --perf-basic-prof --interpreted-frames-native-stack."
# By the file that gives a compiler away.
_HOW_TO_WRITE = {
    _JVM: "Start the JVM with -XX:+PreserveFramePointer, and run `jcmd PID Compiler.perfmap` in "
    "its container every minute or so.",
    **dict.fromkeys(("node", "nodejs", "libnode"), _NODE),
    "libcoreclr": "Start it with DOTNET_PerfMapEnabled=1.",
    "beam.smp": "Start it with +JPperf true.",
}


class MapState(Enum):
    """With what a policy is told of code that has no name."""

    UNREAD = "It ended before its perf map could be found."
    MISSING = "It has no {path}. {how}"
    UNUSABLE = "Its {path} is not used, since {problem}. {how}"
    POSTPONED = "Its {path} was not read, since {problem}. It is tried again."
    STALE = "Its {path} is that of another process with the same PID. {how}"
    READ = "Its {path} leaves some code out. {how}"


@dataclass
class JitMap:
    serial: int = field(default_factory=lambda: next(serials))
    """Changes with its content."""
    state: MapState = MapState.UNREAD
    problem: str = ""
    readings: tuple[SymbolTable, ...] = ()
    """The latest first."""
    position: int = 0
    fingerprint: int = 0
    seen_as: object = None
    used_at_s: float = 0.0
    owner: Owner | None = None
    pace: Pace = field(default_factory=lambda: Pace(SHARE, BURST_S))

    @property
    def size_bytes(self) -> int:
        return sum(len(each.packed) for each in self.readings)

    def find(self, address: int) -> str | None:
        readings = self.readings
        for age, table in enumerate(readings):
            if span := table.span(address):
                found = table.find(address)
                is_gone = any(later.overlaps(*span) for later in readings[:age])
                return None if is_gone or not found else found[0]
        return None


class PerfMaps(Runtime):
    def __init__(self, scheduler: JobScheduler, probe: Probe) -> None:
        super().__init__(scheduler, probe)
        self._awaited = scheduler.awaited
        self._lock = threading.Lock()
        self._maps = OrderedDict[tuple[int, int, int], JitMap]()

    @property
    def size_bytes(self) -> int:
        with self._lock:
            return sum(each.size_bytes for each in self._maps.values())

    def note_process(self, key: ProcessKey, image: ProcessImage) -> None:
        names = {each.binary.path.rpartition("/")[2].partition(".so")[0] for each in image.mappings}
        compiler = next((name for name in _HOW_TO_WRITE if name in names), "")
        if compiler or image.has_generated_code:
            now = locate(key, compiler, image.root, self.scheduler.binaries.held_paths)
            # A process that is exiting has lost its root and its stack before the rest.
            if now and (self not in image.runtime_state or (now.root and now.start_stack)):
                image.runtime_state[self] = now

    def process_of(self, image: ProcessImage) -> JitProcess | None:
        return image.runtime_state.get(self)

    def has_compiler(self, image: ProcessImage) -> bool:
        return bool((process := self.process_of(image)) and process.compiler)

    def request_names(self, images: Collection[ProcessImage], pending: Pending) -> None:
        self._evict()
        found = {own.key: (own, each.owner) for each in images if (own := self.process_of(each))}
        for process, owner in found.values():
            self._refresh(process, owner)
            pending.add(process.key)

    def names_serial(self, image: ProcessImage) -> int:
        return known.serial if (known := self._map_of(image)) else 0

    def name_at(self, image: ProcessImage, address: int) -> str | None:
        return known.find(address) if (known := self._map_of(image)) else None

    def state_of(self, image: ProcessImage) -> MapState:
        process, known = self.process_of(image), self._map_of(image)
        is_settled = process and process.key not in self._awaited
        return known.state if known and is_settled else MapState.UNREAD

    def why_unnamed(self, image: ProcessImage, policy: str) -> Problem:
        state = self.state_of(image)
        detail = state.value
        if process := self.process_of(image):
            if state is MapState.UNREAD:
                return causes.waiting(self.scheduler, policy)
            detail = detail.format(
                path=f"/tmp/{process.map_name.decode()}",
                problem=(self._map_of(image) or JitMap()).problem,
                how=_HOW_TO_WRITE.get(process.compiler, "Have its runtime write one."),
            )
        is_missing = state is MapState.MISSING
        reason = StackReason.PERF_MAP_MISSING if is_missing else StackReason.PERF_MAP_INCOMPLETE
        return Problem(reason, f"Its generated code has no names. {detail}")

    def _map_of(self, image: ProcessImage) -> JitMap | None:
        return self._maps.get(process.key) if (process := self.process_of(image)) else None

    def _refresh(self, process: JitProcess, owner: Owner) -> None:
        """Its key is awaited until what the map holds by now has been read."""
        with self._lock:
            known = self._maps.setdefault(process.key, JitMap())
            self._maps.move_to_end(process.key)
            known.used_at_s, known.owner = time.monotonic(), owner
        if process.key in self._awaited or known.used_at_s < known.pace.next_start():
            return
        if has_successor(process):
            known.state = MapState.READ if known.readings else MapState.STALE
            return
        seen_as = _glance(process, known)
        if seen_as is None or seen_as != known.seen_as:
            self._awaited.add(process.key)
            self._read(process, known, seen_as, _searches(process, known))

    def _evict(self) -> None:
        """For between intervals, so that no map goes after it is read and before it is used."""
        size_bytes, oldest_s = self.size_bytes, time.monotonic() - KEPT_FOR_S
        with self._lock:
            for key, each in list(self._maps.items()):
                fits = len(self._maps) <= MAX_MAPS and size_bytes <= MAX_BYTES
                if fits and each.used_at_s > oldest_s:
                    break
                size_bytes -= self._maps.pop(key).size_bytes

    def _read(
        self, process: JitProcess, known: JitMap, seen_as: object, searches: list[Search]
    ) -> None:
        def done(outcome: Outcome) -> None:
            known.pace.charge(outcome.cpu_ns / 1e9, time.monotonic())
            if outcome.content is None and not outcome.problem and searches[1:]:
                self._read(process, known, seen_as, searches[1:])
                return
            try:
                known.seen_as = seen_as if outcome.is_final else None
                known.state, known.problem = self._take(process, known, outcome)
            finally:
                self._awaited.discard(process.key)

        if not (searches and self.scheduler.search(searches[0], PERF_MAP, done, known.owner)):
            if not known.problem:
                known.state, known.problem = MapState.POSTPONED, "its /tmp could not be reached"
            self._awaited.discard(process.key)

    def _take(self, process: JitProcess, known: JitMap, outcome: Outcome) -> tuple[MapState, str]:
        if not outcome.is_final:
            return MapState.POSTPONED, outcome.problem
        if outcome.content is None:
            return (MapState.UNUSABLE if outcome.problem else MapState.MISSING), outcome.problem
        if outcome.modified_ns < _started_ns(process) - _CLOCK_SLACK_NS or has_successor(process):
            return MapState.STALE, ""
        try:
            table = SymbolTable(outcome.content)
            continues, position, fingerprint = PROGRESS.unpack(table.metadata)
        except (ValueError, struct.error):
            return MapState.UNUSABLE, "reading it failed"
        added = (table,) if len(table) else ()
        readings = (*added, *known.readings) if continues else added
        # One interval's maps can't be evicted, so they have a bound of their own.
        growth_bytes = sum(len(each.packed) for each in readings) - known.size_bytes
        if self.size_bytes + growth_bytes > 2 * MAX_BYTES:
            known.seen_as = None
            return MapState.POSTPONED, f"the maps in use don't fit in {2 * MAX_BYTES >> 20} MB"
        known.readings, known.position, known.fingerprint = readings, position, fingerprint
        if added or not continues:
            known.serial = next(serials)
        return (MapState.READ, "") if readings else (MapState.UNUSABLE, "it has no sound entry")


def _searches(process: JitProcess, known: JitMap) -> list[Search]:
    # The JVM writes its whole map each time.
    starts_over = (
        process.compiler == _JVM
        or len(known.readings) >= MAX_READINGS
        or (len(known.readings) > 1 and known.size_bytes > PERF_MAP.max_bytes)
    )
    arguments = (0, 0) if starts_over else (known.position, known.fingerprint)
    path = process.map_name if process.tmp else b"tmp/" + process.map_name
    return [
        Search(held.descriptor, -held.serial, paths, False, process.owners, arguments)
        for held, paths in ((process.tmp or process.root, (path,)), (process.map_file, ()))
        if held
    ]


def _glance(process: JitProcess, known: JitMap) -> object:
    """Something that changes when the map does, if the kernel's caches can tell."""
    if process.tmp is None:
        return None
    try:
        return describe(open_inside(process.tmp.descriptor, process.map_name, only_cached=True))
    except OSError as error:
        if isinstance(error, FileNotFoundError):
            return describe(process.map_file.descriptor) if process.map_file else MapState.MISSING
    if process.map_file or known.state not in (MapState.UNREAD, MapState.MISSING):
        return None
    # A tmpfs remembers no failed lookup, but no file appears in it without changing the folder.
    folder = describe(process.tmp.descriptor)
    is_settled = folder and folder.identity.changed_ns < time.time_ns() - _CLOCK_SLACK_NS
    return folder if is_settled else None


def _started_ns(process: JitProcess) -> int:
    booted_ns = time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)
    return booted_ns + process.start_ticks * CLOCK_TICK_NS


RUNTIME = PerfMaps
