"""Stored intervals, read and joined in bounded memory. For the window's child process."""

from collections import Counter
from collections.abc import Iterable

from fleetprof.errors import BadInputError
from fleetprof.profiles import merge
from fleetprof.profiles.model import Frame, FrameKind, Interval, Profile, Stack
from fleetprof.profiles.pprof import decode
from fleetprof_agent.window.jobs import Source

MAX_WEIGHT = 96 << 20
RARE = Frame("[rare stacks]", FrameKind.MARKER)
# Roughly the bytes of memory that each takes, while it is held and then encoded.
_STACK_WEIGHT, _FRAME_WEIGHT, _NEW_FRAME_WEIGHT = 500, 16, 900
_NAMES_PRECISION_NS = 1000


def read(source: Source, skew_ns: int, timestamps: bool) -> Profile:
    """Dated by today's wall clock, whatever that showed then. Raises OSError or BadInputError."""
    with open(source.path, "rb") as file:
        profile = decode(file, source.path, timestamps)
    if not profile.intervals or profile.kind is not source.stored.kind:
        raise BadInputError(f"{source.path} does not hold what its name says.")
    shift_ns = source.stored.start_ns + skew_ns - min(each.start_ns for each in profile.intervals)
    if abs(shift_ns) >= _NAMES_PRECISION_NS:
        for interval in profile.intervals:
            interval.start_ns += shift_ns
            for moments in interval.timeline.values():
                moments[:] = [(at_ns + shift_ns, *rest) for at_ns, *rest in moments]
    return profile


class Pile:
    def __init__(self) -> None:
        self.intervals: list[Interval] = []
        self.exact_offsets = True
        self._frames: dict[Frame, Frame] = {}
        self._stacks_weight = 0

    @property
    def is_full(self) -> bool:
        return self._weight > MAX_WEIGHT

    @property
    def _weight(self) -> int:
        return self._stacks_weight + len(self._frames) * _NEW_FRAME_WEIGHT

    def add(self, interval: Interval) -> None:
        """Takes the interval over."""
        joins = bool(self.intervals) and merge.continues(self.intervals[-1], interval)
        known = self.intervals[-1].counts if joins else {}
        fresh = {stack: self._shared(stack) for stack in interval.counts if stack not in known}
        if fresh:
            counts, timeline = interval.counts, interval.timeline
            interval.counts = Counter({fresh.get(key, key): n for key, n in counts.items()})
            interval.timeline = {fresh.get(key, key): each for key, each in timeline.items()}
        merge.append(self.intervals, interval)

    def drop_timestamps(self) -> None:
        for interval in self.intervals:
            interval.timeline = {}

    def fold_rare(self) -> None:
        """Frees half of the room, if it can. Each process and pod keeps its total."""
        self.drop_timestamps()
        ranked = [(n, each, stack) for each in self.intervals for stack, n in each.counts.items()]
        ranked.sort(key=lambda entry: -entry[0])
        self._frames, self._stacks_weight = {}, 0
        for interval in self.intervals:
            interval.counts = Counter()
        for count, interval, stack in ranked:
            kept = stack if self._weight < MAX_WEIGHT / 2 else stack._replace(pid=0, frames=(RARE,))
            if kept in interval.counts:
                interval.counts[kept] += count
            else:
                interval.counts[self._shared(kept)] = count

    def _shared(self, stack: Stack) -> Stack:
        """Each file brings its own copy of every frame, and one is enough."""
        self._stacks_weight += _STACK_WEIGHT + _FRAME_WEIGHT * len(stack.frames)
        return stack._replace(
            frames=tuple(map(self._frames.setdefault, stack.frames, stack.frames))
        )


def span_of(intervals: Iterable[Interval], skew_ns: int) -> tuple[int, int]:
    """In the window's time."""
    spans = [(each.start_ns, each.start_ns + each.duration_ns) for each in intervals]
    return min(spans)[0] - skew_ns, max(end_ns for _, end_ns in spans) - skew_ns
