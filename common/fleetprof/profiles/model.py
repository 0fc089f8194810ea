"""A profile: named stacks, in intervals that each keep their own rate and ledger."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from operator import itemgetter
from typing import NamedTuple

from fleetprof.profiles.coverage import Coverage, Part
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind, Value
from fleetprof.profiles.labels import PID, PROCESS, STATE, VALUE, Label, Labels, Pod
from fleetprof.profiles.ledger import Ledger

SAMPLES = "samples"
_MAX_FRAME_KINDS = 256
_UNNAMED = re.compile(r"(.*)\+0x([0-9a-f]{1,16})", re.DOTALL)
_TAG_MARK = "?"
_build_id_of = itemgetter(3)


class FrameKind(StrEnum):
    """Open: a runtime names its own, as FrameKind("ruby"), and so may a later release's file."""

    NATIVE = "native"
    KERNEL = "kernel"
    MARKER = "marker"
    JIT = "jit"
    """Generated code of an unknown language, as a perf map names it."""
    PYTHON = "python"

    @classmethod
    def _missing_(cls, value: object) -> "FrameKind | None":
        if not isinstance(value, str):
            return None
        kind = str.__new__(cls, value)
        kind._name_ = kind._value_ = value
        # From now on it is the same object, as a member is. But a file may name any number.
        if len(cls._value2member_map_) < _MAX_FRAME_KINDS:
            cls._value2member_map_.setdefault(value, kind)
        return kind

    def __reduce_ex__(self, _protocol: object) -> tuple[type["FrameKind"], tuple[str]]:
        """By value. Debian 12's Python 3.11.2 would go by name, which finds only those above."""
        return FrameKind, (self.value,)

    @property
    def is_source(self) -> bool:
        """Its functions belong to a source file, and not to a binary."""
        return self not in _NOT_SOURCE


_NOT_SOURCE = frozenset({FrameKind.NATIVE, FrameKind.KERNEL, FrameKind.MARKER, FrameKind.JIT})


class Frame(NamedTuple):
    """One function in a stack. An unnamed one is called `file+0xoffset`.

    That offset is where its function begins, if that is known, and otherwise the frame's own.
    """

    name: str
    kind: FrameKind = FrameKind.NATIVE
    binary: str = ""
    build_id: str = ""
    """In an agent and its store, `?` and a tag follow if its symbols were still to come."""
    offset: int = 0
    """Of the instruction, in the binary's file. In a caller it lies within the call."""
    file: str = ""
    line: int = 0
    size: int = 0
    """Of its function in bytes, if it is called by that function's start."""

    @property
    def is_named(self) -> bool:
        return self.name != self.binary and self._offset_in_name is None

    @property
    def extent(self) -> tuple[int, int] | None:
        """Where its function starts and ends, if it is called by that start."""
        start = self._offset_in_name if self.size else None
        return None if start is None else (start, start + self.size)

    @property
    def _offset_in_name(self) -> int | None:
        parts = _UNNAMED.fullmatch(self.name) if "+0x" in self.name else None
        return int(parts[2], 16) if parts and parts[1] == self.binary.rpartition("/")[2] else None

    @property
    def tag(self) -> str:
        """By which a later interval can name it: see renaming.py."""
        return self.build_id.partition(_TAG_MARK)[2]

    def tagged(self, tag: str) -> "Frame":
        return self._replace(build_id=f"{self.build_id}{_TAG_MARK}{tag}")

    @property
    def untagged(self) -> "Frame":
        """As it is shown and exported. A kernel frame's offset meant something only to its tag."""
        if _TAG_MARK not in self.build_id:
            return self
        offset = 0 if self.kind is FrameKind.KERNEL else self.offset
        return self._replace(build_id=self.build_id.partition(_TAG_MARK)[0], offset=offset)

    def by_late_name(self, late_names: "LateNames") -> "Frame":
        return late_names.get((self.tag, self.offset), self)

    @property
    def function(self) -> "Frame":
        """What all frames of one function have in common."""
        file = self.file if self.kind.is_source else ""
        return Frame(self.name, self.kind, self.binary, self.build_id, file=file)


LateNames = dict[tuple[str, int], Frame]
"""What frames turned out to be, by the tag and the offset that they were written with."""


def untagged(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Quick where none has a tag."""
    has_tag = _TAG_MARK in "".join(map(_build_id_of, frames))
    return tuple(each.untagged for each in frames) if has_tag else frames


def unnamed(binary: str, offset: int) -> str:
    return f"{binary.rpartition('/')[2]}+{offset:#x}"


TRUNCATED = Frame("[truncated]", FrameKind.MARKER)
INCOMPLETE = Frame("[incomplete]", FrameKind.MARKER)


class Stack(NamedTuple):
    frames: tuple[Frame, ...]
    """Leaf first: kernel frames, user frames, then TRUNCATED or INCOMPLETE where one applies."""
    labels: Labels = Labels()

    @property
    def process(self) -> str:
        return self.labels.text(PROCESS)

    @property
    def pid(self) -> int:
        return int(self.labels.get(PID) or 0)

    @property
    def pod(self) -> Pod | None:
        return self.labels.pod

    @property
    def state(self) -> str:
        return self.labels.text(STATE)

    def with_frames(self, frames: tuple[Frame, ...]) -> "Stack":
        """Several times faster than `_replace`."""
        return tuple.__new__(Stack, (frames, self[1]))

    def labelled(self, **labels: Label) -> "Stack":
        return Stack(self.frames, self.labels.updated(labels))


@dataclass(slots=True)
class Interval:
    """A span of time at one rate.

    Of a periodic kind, its counts are samples, and add up to `ledger.recorded`. Otherwise they are
    weights in the value's unit, already multiplied by `one_in`. A long block is in the ledger of
    one interval and in the counts of many, so there may be counts where `ledger.recorded` is zero.
    """

    start_ns: int
    """Since the Unix epoch."""
    duration_ns: int
    frequency_hz: int
    """Zero unless the kind is periodic."""
    ledger: Ledger
    counts: Counter[Stack] = field(default_factory=Counter)
    timeline: dict[Stack, list[tuple[int, ...]]] = field(default_factory=dict)
    """In Stream mode, each sample's time (ns since the Unix epoch) and thread id.

    It is either empty, or has as many entries for every stack as that stack's count.
    Unless the kind is periodic: an entry has a third number, its weight, and these add up to it.
    """
    cpu_tax: float | None = None
    """The policy's tax on the node, as last measured when the interval was written."""
    kind: ProfileKind = DEFAULT_KIND
    min_block_ns: int = 0
    """Shorter events are left out."""
    one_in: int = 1
    """Under throttling, one event in this many was looked at."""
    pod_ns: dict[tuple[str, str], int] = field(default_factory=dict, compare=False)
    """In a joined interval, for how much of it a pod had samples, by its namespace and name.

    Where it is empty, each had them throughout.
    """
    parts: tuple[Part, ...] = ()
    """In a fetched profile, the nodes whose samples it holds."""
    at_risk: frozenset[Pod] | None = None
    """Where there are drops, the pods that were targets, and so may have lost them, if known."""
    node_tax: float | None = None
    """All that fleetprof cost the node in the minute before. Not for a tenant's eyes."""
    late_names: LateNames = field(default_factory=dict)
    """For frames of earlier intervals. Only an agent's own files hold them."""

    @property
    def rate(self) -> tuple[int, ...]:
        """How densely it was sampled. Intervals that differ in it are never joined."""
        return tuple(getattr(self, name) for name in self.kind.type.rate_fields)

    def label_sets(self) -> set[Labels]:
        return set(map(itemgetter(1), self.counts))

    def pods(self) -> set[Pod]:
        shared = {labels.split()[2] for labels in self.label_sets()}
        return {pod for labels in shared if (pod := labels.pod)}

    def presence_ns(self) -> dict[tuple[str, str], int]:
        """`pod_ns` for just the pods that are in `counts`, and for all of those."""
        pods = sorted({pod[:2] for pod in self.pods()})
        return {pod: self.pod_ns.get(pod, self.duration_ns) for pod in pods}

    def value_of(self, labels: Labels) -> Value:
        return self.kind.type.value_named(labels.get(VALUE))

    def where(self, keeps: Callable[[Labels], bool]) -> "Interval":
        """Only some samples. The ledger is left as it is, for the caller to share out."""
        kept = set(filter(keeps, self.label_sets()))
        counts = Counter({stack: n for stack, n in self.counts.items() if stack.labels in kept})
        timeline = {stack: self.timeline[stack] for stack in counts} if self.timeline else {}
        return replace(self, counts=counts, timeline=timeline)

    def relabelled(self, relabel: Callable[[Labels], Labels]) -> "Interval":
        """Groups the samples by their new labels. If none changes, it is the same interval."""
        new = {old: relabel(old) for old in self.label_sets()}
        if all(old == labels for old, labels in new.items()):
            return self
        return self.rewritten(lambda stack: Stack(stack.frames, new[stack.labels]))

    def rewritten(self, rewrite: Callable[[Stack], Stack]) -> "Interval":
        """Stacks that become equal are added up."""
        result = replace(self, counts=Counter(), timeline={})
        for old, count in self.counts.items():
            result.counts[new := rewrite(old)] += count
            if self.timeline:
                result.timeline.setdefault(new, []).extend(self.timeline[old])
        return result


@dataclass(slots=True)
class Profile:
    policy: str
    node: str
    intervals: list[Interval] = field(default_factory=list)
    exact_offsets: bool = True
    """False where a named frame has just some offset in its function, as in format version 1."""
    has_ledger: bool = True
    """False for another tool's file, whose loss is unknown, and whose rate may be: it is then 0."""
    unit: str = SAMPLES
    """What another tool's file counts. In our own, `kind` tells."""
    kind_if_empty: ProfileKind = field(default=DEFAULT_KIND, compare=False)
    coverage: Coverage = field(default_factory=Coverage)
    decimals: int = 0
    """Of the counts in another tool's file, which may be fractions."""

    @property
    def kind(self) -> ProfileKind:
        """That of all of its intervals."""
        return self.intervals[0].kind if self.intervals else self.kind_if_empty

    @property
    def ledger(self) -> Ledger:
        return sum((interval.ledger for interval in self.intervals), Ledger())

    def rewritten(self, rewrite: Callable[[Stack], Stack]) -> "Profile":
        return replace(self, intervals=[each.rewritten(rewrite) for each in self.intervals])


def totals_by(counts: Mapping[Stack, int], name: str) -> Counter[Label]:
    """What the samples add up to, for each value of a label."""
    totals, value_in = Counter[Label](), functools.cache(lambda labels: labels.get(name))
    for stack, count in counts.items():
        totals[value_in(stack.labels)] += count
    return totals
