"""Many nodes' profiles as one, within a bound on its size, and so on memory.

While it fits, every interval of every node is kept as it came. Past the bound, detail is given up a
step at a time: first nodes share their stacks, then frames stand for whole functions, then the
rare stacks are resampled. No step cuts a stack, or changes a total, or a node's ledger, rate or
count of replicas.
"""

import functools
from collections import Counter
from dataclasses import replace

from fleetprof.profiles.coverage import Part
from fleetprof.profiles.labels import PID, POD_LABELS, VALUE, Labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.merge import add_figures, without_snapshots
from fleetprof.profiles.model import Frame, Interval, Profile, Stack
from fleetprof.profiles.resampling import Resampler

MAX_BYTES = 64 << 20
"""Of the file before compression, as estimated here. A reader opens twice as much."""

_POOLED, _BY_FUNCTION, _RESAMPLED = 1, 2, 3
_LABELS_GIVEN_UP = ((), (PID, "pod"), (PID, *POD_LABELS), (PID, *POD_LABELS))
"""By step."""
_PART_BYTES, _STACK_BYTES, _FRAME_BYTES, _MOMENT_BYTES = 400, 100, 40, 48
_MAX_TOTAL_NS = 1 << 62
"""pprof's values have 63 bits."""


class _Pool:
    """The intervals of any nodes that have one rate, and drops in all or in none."""

    def __init__(self, first: Interval) -> None:
        self.interval = replace(first, ledger=Ledger(), counts=Counter(), timeline={}, parts=())
        self.parts: dict[str, Part] = {}
        self.total_ns = 0

    def account(self, other: Interval) -> None:
        """Everything but the stacks."""
        add_figures(self.interval, other)
        self.total_ns += total_ns(other)
        for part in other.parts:
            had = self.parts.get(part.node, Part(part.node, 0, 0, Ledger()))
            self.parts[part.node] = Part(
                part.node,
                had.duration_ns + part.duration_ns,
                had.replica_ns + part.replica_ns,
                had.ledger + part.ledger,
            )


class Merger:
    def __init__(self, is_narrowed: bool, max_bytes: int = MAX_BYTES) -> None:
        self._is_narrowed, self._max_bytes = is_narrowed, max_bytes
        self._step, self._resampler = 0, Resampler()
        self._offsets_are_exact = True
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._apart: list[Interval] = []
        self._pools: dict[tuple[int, ...], list[_Pool]] = {}
        self._frames: dict[Frame, Frame] = {}
        self._offsets: dict[Frame, int] = {}
        self._labels: dict[Labels, Labels] = {}
        self._texts: dict[str, str] = {}
        self._bytes = 0

    def add(self, node: str, profile: Profile) -> None:
        self._offsets_are_exact &= profile.exact_offsets
        intervals = profile.intervals
        if profile.kind.type.has_snapshots:
            intervals = [*map(without_snapshots, intervals[:-1]), *intervals[-1:]]
        for interval in intervals:
            # Where a filter left nothing, no replica of what was asked for ran.
            whole_ns = interval.duration_ns if interval.counts or not self._is_narrowed else 0
            replica_ns = sum(interval.presence_ns().values()) or whole_ns
            part = Part(node, interval.duration_ns, replica_ns, interval.ledger)
            self._take(replace(interval, parts=(part,), pod_ns={}))
            while (before := self._bytes) > self._max_bytes:
                was_last_step = self._step == _RESAMPLED
                self._coarsen()
                if was_last_step and self._bytes >= before:
                    break  # What is left is the nodes' ledgers.
        self._labels.clear()  # It holds on to what the steps give up.

    @property
    def intervals(self) -> list[Interval]:
        pooled = (
            replace(pool.interval, parts=tuple(pool.parts[node] for node in sorted(pool.parts)))
            for pools in self._pools.values()
            for pool in pools
        )
        return sorted([*self._apart, *pooled], key=lambda i: (i.parts[0].node, i.start_ns))

    @property
    def exact_offsets(self) -> bool:
        return self._offsets_are_exact and self._step < _BY_FUNCTION

    @property
    def note(self) -> str | None:
        """What was given up."""
        losses = (
            "samples don't say their node, pod, process ID or time",
            "frames have no exact offset or line, and samples no workload",
            "the rare stacks are a random sample, which biases no function's share",
        )
        if not self._step:
            return None
        return (
            f"to keep the profile within {self._max_bytes / (1 << 20):.3g} MB, "
            f"{'; '.join(losses[: self._step])}. A narrower fetch keeps more"
        )

    def _coarsen(self) -> None:
        waiting = self.intervals
        self._step = min(self._step + 1, _RESAMPLED)
        if self._step == _RESAMPLED:
            self._halve(waiting)
        self._start_afresh()
        while waiting:  # Each is freed as it is taken.
            self._take(waiting.pop())

    def _halve(self, intervals: list[Interval]) -> None:
        counts = [count for each in intervals for count in each.counts.values()]
        self._resampler.fit(counts, len(counts) // 2)
        for interval in intervals:
            exact = (VALUE, interval.kind.type.leaf_label)
            self._resampler.thin(interval, functools.partial(Labels.only, names=exact))

    def _take(self, interval: Interval) -> None:
        if self._step >= _POOLED:
            pool = self._pool_for(interval)
            self._bytes += _PART_BYTES * sum(part.node not in pool.parts for part in interval.parts)
            pool.account(interval)
            into = pool.interval
        else:
            self._bytes += _PART_BYTES
            self._apart.append(into := replace(interval, counts=Counter(), timeline={}))
        for old, count in interval.counts.items():
            stack, known = self._reduced(old), len(into.counts)
            into.counts[stack] += count
            if len(into.counts) > known:
                self._bytes += _STACK_BYTES + 3 * len(stack.frames)
            if interval.timeline and not self._step:
                into.timeline[stack] = interval.timeline[old]
                self._bytes += _MOMENT_BYTES * len(into.timeline[stack])

    def _pool_for(self, interval: Interval) -> _Pool:
        pools = self._pools.setdefault((*interval.rate, bool(interval.ledger.dropped)), [])
        if not pools or pools[-1].total_ns + total_ns(interval) > _MAX_TOTAL_NS:
            pools.append(_Pool(interval))
        return pools[-1]

    def _reduced(self, stack: Stack) -> Stack:
        known = self._frames
        frames = tuple([known.get(frame) or self._new_frame(frame) for frame in stack.frames])
        return Stack(frames, self._labels.get(stack.labels) or self._new_labels(stack.labels))

    def _new_labels(self, old: Labels) -> Labels:
        names, values = old.without(*_LABELS_GIVEN_UP[self._step]) if self._step else old
        shared = (self._shared(each) if isinstance(each, str) else each for each in values)
        labels = Labels(names, tuple(shared))
        self._labels[old] = labels = self._labels.setdefault(labels, labels)
        return labels

    def _new_frame(self, frame: Frame) -> Frame:
        if self._step >= _BY_FUNCTION and frame.is_named:
            # One offset stays, by which a node that lacked the name can still be given it.
            function = frame.function
            frame = function._replace(offset=self._offsets.setdefault(function, frame.offset))
        if frame not in self._frames:
            self._bytes += _FRAME_BYTES
            texts = {
                key: self._shared(getattr(frame, key)) for key in ("binary", "build_id", "file")
            }
            frame = frame._replace(name=self._shared(frame.name), **texts)  # type: ignore[arg-type]
            self._frames[frame] = frame
        return self._frames[frame]

    def _shared(self, text: str) -> str:
        if text not in self._texts:
            self._texts[text] = text
            self._bytes += len(text.encode(errors="replace"))
        return self._texts[text]


def total_ns(interval: Interval) -> int:
    """What its counts come to in the largest of pprof's columns."""
    total = interval.counts.total()
    return total * 10**9 // interval.frequency_hz if interval.frequency_hz else total
