"""Stored intervals, read and joined in bounded memory. For the window's child process."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError

from fleetprof.errors import BadInputError
from fleetprof.profiles import merge, pprof_pb2
from fleetprof.profiles.model import Frame, FrameKind, Interval, Profile, Stack
from fleetprof.profiles.pprof_reader import content_of, from_message
from fleetprof_agent.window.jobs import Source

MAX_WEIGHT = 96 << 20
RARE = Frame("[rare stacks]", FrameKind.MARKER)
# Roughly the bytes of memory that each takes, while it is held and then encoded.
_STACK_WEIGHT, _FRAME_WEIGHT, _NEW_FRAME_WEIGHT = 500, 16, 900
_NAMES_PRECISION_NS = 1000


class _SharedFrame(Frame):
    """There is one for each value, so its address will do as a hash, which is far cheaper."""

    __slots__ = ()
    __hash__ = object.__hash__


class _Frames(dict[tuple[Any, ...], Frame]):
    def __missing__(self, fields: tuple[Any, ...]) -> Frame:
        frame = self[fields] = _SharedFrame._make(fields)
        return frame


class Pile:
    def __init__(self) -> None:
        self.intervals: list[Interval] = []
        self._frames = _Frames()
        self._stacks_weight = 0

    @property
    def is_full(self) -> bool:
        return self._weight > MAX_WEIGHT

    @property
    def _weight(self) -> int:
        return self._stacks_weight + len(self._frames) * _NEW_FRAME_WEIGHT

    def read(self, source: Source, skew_ns: int, timestamps: bool) -> Profile:
        """Dated by today's wall clock, whatever it showed then. Raises OSError or BadInputError."""
        with open(source.path, "rb") as file:
            content = content_of(file, source.path)
        try:
            message = pprof_pb2.Profile.FromString(content)
        except DecodeError:
            raise BadInputError(f"{source.path} holds no pprof data.") from None
        del content
        profile = from_message(message, source.path, timestamps, self._frames.__getitem__)
        if not profile.intervals or profile.kind is not source.stored.kind:
            raise BadInputError(f"{source.path} does not hold what its name says.")
        shift_ns = source.stored.start_ns - span_of(profile.intervals, skew_ns)[0]
        if abs(shift_ns) >= _NAMES_PRECISION_NS:
            for interval in profile.intervals:
                interval.start_ns += shift_ns
                for moments in interval.timeline.values():
                    moments[:] = [(at_ns + shift_ns, *rest) for at_ns, *rest in moments]
        return profile

    def add(self, interval: Interval) -> None:
        """Takes one that `read` gave, or a part of it."""
        joins = bool(self.intervals) and merge.continues(self.intervals[-1], interval)
        known = len(self.intervals[-1].counts) if joins else 0
        merge.append(self.intervals, interval)
        counts = self.intervals[-1].counts
        self._stacks_weight += sum(map(_weight_of, islice(reversed(counts), len(counts) - known)))

    def drop_timestamps(self) -> None:
        for interval in self.intervals:
            interval.timeline = {}

    def make_room(self) -> bool:
        """Frees half, if it can. Returns whether stacks were folded for it.

        Each pod and process name keeps its total.
        """
        used = {frame for each in self.intervals for stack in each.counts for frame in stack.frames}
        self._frames = _Frames({tuple(frame): frame for frame in used})
        if self._weight < MAX_WEIGHT * 0.75:
            return False  # It was the frames of what a filter left out.
        self.drop_timestamps()
        ranked = [(n, each, stack) for each in self.intervals for stack, n in each.counts.items()]
        ranked.sort(key=lambda entry: -entry[0])
        self._frames, self._stacks_weight = _Frames(), 0
        for interval in self.intervals:
            interval.counts = Counter()
        for count, interval, stack in ranked:
            kept = stack if self._weight < MAX_WEIGHT / 2 else stack._replace(pid=0, frames=(RARE,))
            if kept not in interval.counts:
                self._stacks_weight += _weight_of(kept)
                self._frames.update(zip(map(tuple, kept.frames), kept.frames, strict=True))
            interval.counts[kept] += count
        return True


def _weight_of(stack: Stack) -> int:
    return _STACK_WEIGHT + _FRAME_WEIGHT * len(stack.frames)


def span_of(intervals: Iterable[Interval], skew_ns: int) -> tuple[int, int]:
    """In the window's time."""
    spans = [(each.start_ns, each.start_ns + each.duration_ns) for each in intervals]
    return min(spans)[0] - skew_ns, max(end_ns for _, end_ns in spans) - skew_ns
