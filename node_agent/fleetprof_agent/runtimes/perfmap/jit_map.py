"""One process's map: what has been read of it, how far that holds, and what to read next."""

from dataclasses import dataclass, field
from enum import Enum

from fleetprof_agent.process.held_paths import serials
from fleetprof_agent.process.mappings import Owner
from fleetprof_agent.runtimes.perfmap.compilers import UNKNOWN
from fleetprof_agent.runtimes.perfmap.entries import NEVER, Entries, Progress
from fleetprof_agent.runtimes.perfmap.growth import Growth
from fleetprof_agent.runtimes.perfmap.history import Doubt, Log, Snapshots
from fleetprof_agent.runtimes.perfmap.location import CLOCK_SLACK_NS, JitProcess
from fleetprof_agent.system.pacing import Pace

MAX_READINGS = 32
MAX_READING_BYTES = 24 << 20
# A map is read again and again, so each has a pace of its own within the node's.
SHARE, BURST_S = 0.01, 3.0
_PAST_KEPT_NS = 900 * 10**9


class MapState(Enum):
    """With what a policy is told of code that has no name."""

    UNREAD = "It ended before its perf map could be found."
    MISSING = "It has no {path}. {how}"
    UNUSABLE = "Its {path} is not used, since {problem}. {how}"
    POSTPONED = "Its {path} was not read, since {problem}. It is tried again."
    LEFT_OVER = "Its {path} was left by an earlier process or program with the same PID. {how}"
    TAKEN = (
        "Another process or program with the same PID may have written to its {path}. Give each "
        "container a /tmp of its own."
    )
    READ = "Its {path} leaves some code out. {how}"


@dataclass
class JitMap:
    growth: Growth
    content: Log | Snapshots = field(default_factory=Log)
    serial: int = field(default_factory=lambda: next(serials))
    """Changes with its content."""
    current_at_ns: int = -1
    """The content has all that was written by then."""
    state: MapState = MapState.UNREAD
    problem: str = ""
    doubt: Doubt | None = None
    """The latest reason for which a name was withheld."""
    progress: Progress = field(default_factory=Progress)
    own_from: int = 0
    """What lies before this position was left by another."""
    seen_as: object = None
    used_at_s: float = 0.0
    owner: Owner | None = None
    pace: Pace = field(default_factory=lambda: Pace(SHARE, BURST_S))

    @property
    def process(self) -> JitProcess:
        return self.growth.process

    @property
    def size_bytes(self) -> int:
        return sum(each.size_bytes for each in self.content.readings)

    @property
    def has_snapshots(self) -> bool:
        return self.process.compiler.writes_snapshots or isinstance(self.content, Snapshots)

    def next_reading(self, now_ns: int) -> tuple[int, int, int, int]:
        """The arguments of `read_map`."""
        if self.has_snapshots:
            return 0, 0, 0, 0
        count, (_, _, fingerprint, seen, _) = len(self.content.readings), self.progress
        starts_over = count >= MAX_READINGS or (count > 1 and self.size_bytes > MAX_READING_BYTES)
        horizon = self.growth.least_size_at(now_ns - _PAST_KEPT_NS) or self.growth.first_size
        return seen, fingerprint, self.own_from if starts_over else seen, horizon

    def take(self, reading: Entries, written_ns: int) -> MapState:
        """`written_ns` is when the map had last been written, by the monotonic clock."""
        progress = self.progress = reading.progress
        has_shrunk = self.growth.has_shrunk
        was_written_over = has_shrunk or (progress.is_anew and bool(self.content.readings))
        if progress.is_anew or has_shrunk:
            self.own_from = 0
            self.growth.start_over()
        if written_ns < self.process.began_ns:
            self.content, self.own_from = Log(), progress.position
            return MapState.LEFT_OVER
        if self.has_snapshots or (was_written_over and self.process.compiler is UNKNOWN):
            earlier = self.content if isinstance(self.content, Snapshots) else Snapshots()
            self.content = earlier.plus(reading, range(written_ns, written_ns + CLOCK_SLACK_NS))
        elif isinstance(self.content, Log):
            # Someone has emptied it, and the code that it listed may run on.
            has_gaps = was_written_over or self.content.whole_from == NEVER
            log = self.content.plus(reading)
            self.content = log._replace(whole_from=NEVER) if has_gaps else log
        if len(reading) or not progress.continues:
            self.serial = next(serials)
        if any(map(len, self.content.readings)):
            return MapState.READ
        self.problem = "it has no sound entry"
        return MapState.UNUSABLE
