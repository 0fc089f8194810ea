"""Gives each frame one name, where samples are put together that were named at different times.

Nothing stored is ever changed. Whoever adds intervals up renames their frames, from two sources.

Late names. A frame that was written while its symbols were still to come has a tag, and a later
interval of the same agent says what the frames with that tag turned out to be. That needs no build
ID, which such a frame often lacks.

Other frames of the same build. An unnamed frame takes the name that another has at its offset, or
within its function's extent. A path alone proves nothing, so both must have one path and one build
ID. Since a build ID is only what a file claims, they must also be of one namespace.
"""

import functools
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fleetprof.profiles.model import Frame, FrameKind, Interval, LateNames, Stack, unnamed

Rename = Callable[[Stack], Stack]


def named_once(intervals: Sequence[Interval]) -> list[Interval]:
    """For a profile to which nothing more will be added."""
    late_names = {key: frame for each in intervals for key, frame in each.late_names.items()}
    rename = renaming((stack for each in intervals for stack in each.counts), late_names)
    return [each.rewritten(rename) if rename else each for each in intervals]


def renaming(
    stacks: Iterable[Stack],
    late_names: LateNames,
    shared: Callable[[Frame], Frame] = lambda frame: frame,
) -> Rename | None:
    """For these stacks, which it leaves no tag. None if they stay as they are.

    `shared` is for a caller that keeps one object for each frame.
    """
    namespace_of = functools.cache(lambda labels: labels.get("namespace"))
    met = defaultdict[str, set[Frame]](set)
    for frames, labels in stacks:
        met[namespace_of(labels)].update(frames)
    changes: dict[str, dict[Frame, Frame]] = {}
    for namespace, own in met.items():
        latest = {frame: frame.by_late_name(late_names).untagged for frame in own}
        lent = _lent_among(latest.values())
        best = ((old, lent.get(frame, frame)) for old, frame in latest.items())
        changes[namespace] = {old: shared(new) for old, new in best if new != old}

    def rename(stack: Stack) -> Stack:
        new, frames = changes.get(namespace_of(stack.labels), {}), stack.frames
        if new.keys().isdisjoint(frames):
            return stack
        return stack.with_frames(tuple(map(new.get, frames, frames)))

    return rename if any(changes.values()) else None


def with_late_names(
    late_names: LateNames, shared: Callable[[Frame], Frame] = lambda frame: frame
) -> Rename:
    """For stacks that more may be added to. A frame that has no late name keeps its tag."""
    latest = functools.cache(lambda frame: shared(frame.by_late_name(late_names)))
    return lambda stack: stack.with_frames(tuple(map(latest, stack.frames)))


def _lent_among(frames: Iterable[Frame]) -> dict[Frame, Frame]:
    builds = defaultdict[tuple[str, str], list[Frame]](list)
    for frame in frames:
        # One with a line may be of an inlined call, and one with no offset may be anywhere.
        if frame.build_id and frame.offset and not frame.line and frame.kind is FrameKind.NATIVE:
            builds[frame.binary, frame.build_id].append(frame)
    lent: dict[Frame, Frame] = {}
    for own in builds.values():
        if nameless := [each for each in own if not each.is_named]:
            build = _Build(own)
            lent.update(zip(nameless, map(build.best_for, nameless), strict=True))
    return lent


class _Build:
    """What the frames of one binary tell of its functions."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        named = sorted({(each.offset, each.name) for each in frames if each.is_named})
        self._offsets, self._names = [at for at, _ in named], [name for _, name in named]
        self._extents = sorted({extent for each in frames if (extent := each.extent)})
        self._name_within: dict[tuple[int, int], str] = {}

    def best_for(self, frame: Frame) -> Frame:
        extent = frame.extent or self._extent_at(frame.offset)
        name = self._only_name(frame.offset, frame.offset + 1)
        if name := name or (self._only_name(*extent) if extent else ""):
            return frame._replace(name=name, size=0)
        if extent:
            return frame._replace(name=unnamed(frame.binary, extent[0]), size=extent[1] - extent[0])
        return frame

    def _extent_at(self, offset: int) -> tuple[int, int] | None:
        index = bisect_right(self._extents, offset, key=lambda extent: extent[0]) - 1
        return self._extents[index] if index >= 0 and offset < self._extents[index][1] else None

    def _only_name(self, start: int, end: int) -> str:
        """Empty if there are several: assembly may have one unwind entry for many functions."""
        if (start, end) not in self._name_within:
            first, past = bisect_left(self._offsets, start), bisect_left(self._offsets, end)
            names = set(self._names[first:past])
            self._name_within[start, end] = names.pop() if len(names) == 1 else ""
        return self._name_within[start, end]
