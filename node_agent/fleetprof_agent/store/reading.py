"""Reads stored intervals, and joins them in bounded memory. Runs in a child process."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from fleetprof.errors import BadInputError
from fleetprof.profiles import merge, packed, pprof_reader
from fleetprof.profiles.labels import Labels
from fleetprof.profiles.model import Frame, Interval, LateNames, Profile, Stack
from fleetprof.profiles.packed.reader import PackedFile, Wanted, everything
from fleetprof.profiles.renaming import Rename, renaming, with_late_names
from fleetprof.profiles.resampling import FRAME_BYTES, STACK_BYTES, Resampler
from fleetprof_agent.store.folders import Source

MAX_WEIGHT = 96 << 20
_NEW_FRAME_WEIGHT = 900
_MAX_LATE_NAMES = 10_000
"""Past this many they are put in, which takes a pass over all stacks, and then let go."""
_PART_WEIGHT = 16 << 20
_NAMES_PRECISION_NS = 1000


class _SharedFrame(Frame):
    """There is one for each value, so its address will do as a hash, which is far cheaper."""

    __slots__ = ()
    __hash__ = object.__hash__


class _Frames(dict[tuple[Any, ...], Frame]):
    def __missing__(self, fields: tuple[Any, ...]) -> Frame:
        frame = self[fields] = _SharedFrame._make(fields)
        return frame


class JoinedIntervals:
    def __init__(self) -> None:
        self.intervals: list[Interval] = []
        self._frames = _Frames()
        self._stacks_weight = 0
        self._resampler = Resampler()
        self._late_names = LateNames()

    @property
    def is_full(self) -> bool:
        return self._weight > MAX_WEIGHT

    @property
    def is_resampled(self) -> bool:
        """From then on, what it reads has no timestamps."""
        return self._resampler.step > 1

    @property
    def _weight(self) -> int:
        return self._stacks_weight + len(self._frames) * _NEW_FRAME_WEIGHT

    def read(
        self, source: Source, skew_ns: int, timestamps: bool, wanted: Wanted = everything
    ) -> Profile:
        """Dated by today's wall clock, whatever it showed then. Raises OSError or BadInputError.

        Stacks that are not wanted may come without their frames.
        """
        frame_of = self._frames.__getitem__
        if source.stored.suffix == packed.SUFFIX:
            file, shift_ns = open_packed(source, skew_ns)
            profile = file.read(timestamps, MAX_WEIGHT, self._resampler, wanted, frame_of)
        else:
            with open(source.path, "rb") as stream:
                profile = pprof_reader.decode(stream, source.path, timestamps, frame_of)
            shift_ns = _redate(profile, source, skew_ns)
        _shift_timestamps(profile, shift_ns)
        if len(self._late_names) > _MAX_LATE_NAMES:
            self._rewrite(with_late_names(self._late_names, self._shared))
        for interval in profile.intervals:
            self._late_names.update(interval.late_names)
            interval.late_names = {}
        return profile

    def name_once(self, following: Iterable[Source]) -> None:
        """Call when all have been added. Later files are read only for frames that are waiting."""
        waiting = {(each.tag, each.offset) for each in self._frames.values() if each.tag}
        for source in following if waiting else ():
            with contextlib.suppress(OSError, BadInputError):
                for interval in open_packed(source, 0)[0].outline.intervals:
                    names = interval.late_names
                    self._late_names.update((key, names[key]) for key in waiting & names.keys())
        stacks = (stack for each in self.intervals for stack in each.counts)
        if rename := renaming(stacks, self._late_names, self._shared):
            self._rewrite(rename)

    def _rewrite(self, rename: Rename) -> None:
        """One at a time, to stay within memory."""
        for at, interval in enumerate(self.intervals):
            self.intervals[at] = interval.rewritten(rename)
        self._late_names = {}

    def _shared(self, frame: Frame) -> Frame:
        return self._frames[tuple(frame)]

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

    def shrink(self) -> None:
        """Frees half by resampling, as far as it can: each pod and process name keeps a stack."""
        self._weigh_again()
        if self._weight < MAX_WEIGHT * 0.75:
            return  # It was the frames of what a filter left out.
        self.drop_timestamps()
        while (before := self._weight) > MAX_WEIGHT / 2:
            counts = [amount for each in self.intervals for amount in each.counts.values()]
            self._resampler.fit(counts, len(counts) * MAX_WEIGHT // (3 * before))
            for interval in self.intervals:
                self._resampler.thin(interval)
            self._weigh_again()
            if self._weight == before:
                return

    def _weigh_again(self) -> None:
        stacks = [stack for each in self.intervals for stack in each.counts]
        used = set[Frame]().union(*(stack.frames for stack in stacks))
        self._frames = _Frames({tuple(frame): frame for frame in used})
        self._stacks_weight = sum(map(_weight_of, stacks))


def in_parts(source: Source, skew_ns: int, wanted: Callable[[Labels], bool]) -> Iterator[Interval]:
    """Every wanted stack of a packed file, exactly and in a fixed order. Raises as `open_packed`.

    Each interval comes at least once, and all its parts have its time and ledger. The first also
    has the owners that are not wanted, without frames. A file that is not merged has one part for
    each interval, with its timestamps.
    """
    file, shift_ns = open_packed(source, skew_ns)
    if not source.stored.level:
        profile = file.read(True, 1 << 62, Resampler(), lambda labels, _: wanted(labels))
        _shift_timestamps(profile, shift_ns)
        yield from profile.intervals
        return
    outline = file.outline.intervals
    parts = {
        number: Counter(
            {stack: n for stack, n in interval.counts.items() if not wanted(stack.labels)}
        )
        for number, interval in enumerate(outline)
    }
    weight = 0
    for number, stack, amount in file.each_stack(lambda labels, _: wanted(labels)):
        if weight > _PART_WEIGHT:
            yield from (replace(outline[at], counts=parts.pop(at)) for at in sorted(parts))
            weight = 0
        parts.setdefault(number, Counter())[stack] = amount
        weight += _weight_of(stack)
    yield from (replace(outline[at], counts=parts[at]) for at in sorted(parts))


def open_packed(source: Source, skew_ns: int) -> tuple[PackedFile, int]:
    """With what was added to its intervals' times. Raises OSError or BadInputError."""
    file = PackedFile(Path(source.path).read_bytes(), source.path)
    return file, _redate(file.outline, source, skew_ns)


def _redate(profile: Profile, source: Source, skew_ns: int) -> int:
    if not profile.intervals or profile.kind is not source.stored.kind:
        raise BadInputError(f"{source.path} does not hold what its name says.")
    shift_ns = source.stored.start_ns - span_of(profile.intervals, skew_ns)[0]
    if abs(shift_ns) < _NAMES_PRECISION_NS:
        return 0
    for interval in profile.intervals:
        interval.start_ns += shift_ns
    return shift_ns


def _shift_timestamps(profile: Profile, shift_ns: int) -> None:
    for interval in profile.intervals if shift_ns else ():
        for moments in interval.timeline.values():
            moments[:] = [(at_ns + shift_ns, *rest) for at_ns, *rest in moments]


def _weight_of(stack: Stack) -> int:
    return STACK_BYTES + FRAME_BYTES * len(stack.frames)


def span_of(intervals: Iterable[Interval], skew_ns: int) -> tuple[int, int]:
    """In the store's time."""
    spans = [(each.start_ns, each.start_ns + each.duration_ns) for each in intervals]
    return min(spans)[0] - skew_ns, max(end_ns for _, end_ns in spans) - skew_ns
