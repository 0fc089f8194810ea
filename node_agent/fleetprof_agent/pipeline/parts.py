"""Gathers what is read of a policy into the parts that the writer is given.

An interval is usually written as one part for each kind of profile. It takes more where it grows
large, or where a query asks for what it has so far.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval
from fleetprof_agent.accounting.receipt import Receipt, Written
from fleetprof_agent.collectors.plan import PolicyReading, Timeline
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.collectors.usage import add_ledgers

_MAX_WEIGHT = 50_000


@dataclass
class IntervalPart:
    """An interval of one policy's profile, before its stacks have names."""

    uid: str
    policy: str
    interval: Interval
    counts: Counter[RawStack] = field(default_factory=Counter)
    timeline: Timeline = field(default_factory=lambda: defaultdict(list))
    weight: int = 0
    """A measure of the memory that it holds: its stacks, or in Stream mode its samples."""
    exported: Counter[RawStack] = field(default_factory=Counter)
    exported_timeline: Timeline = field(default_factory=lambda: defaultdict(list))
    """The part of the counts and the timeline that is for the destinations."""
    ledgers: dict[int, Ledger] = field(default_factory=dict)
    """By CPU."""

    def add(self, reading: PolicyReading) -> None:
        self.add_ledgers(reading.ledgers)
        self.counts.update(reading.counts)
        for stack, samples in reading.timeline.items():
            self.timeline[stack] += samples
        self.weight += reading.weight
        for stack in reading.exported:
            self.exported[stack] = self.exported.get(stack, 0) + reading.counts[stack]
            if reading.timeline:
                self.exported_timeline[stack] += reading.timeline[stack]

    def merge_late_stacks(self) -> None:
        """A pool's threads are each found asleep on their own, and turn out to have one stack."""
        first_of: dict[object, RawStack] = {}
        for raw in list(self.counts):
            if not (raw.late and raw.late.is_finished):
                continue
            first = first_of.setdefault((raw.late.record, raw.labels, *raw.covered_by), raw)
            if first is not raw:
                for counts in (self.counts, self.exported):
                    if raw in counts:
                        counts[first] += counts.pop(raw)
                for timeline in (self.timeline, self.exported_timeline):
                    if raw in timeline:
                        timeline[first] += timeline.pop(raw)

    def add_ledgers(self, ledgers: Mapping[int, Ledger]) -> None:
        self.ledgers = add_ledgers(self.ledgers, ledgers)


class Queue(Protocol):
    """The writer, as those who feed it see it."""

    @property
    def has_room(self) -> bool: ...

    @property
    def takes_empty_parts(self) -> bool: ...

    def submit(self, part: IntervalPart) -> Future[Written]: ...


class OpenParts:
    """One policy's parts that the writer has not been given yet."""

    def __init__(self, uid: str, policy: str, queue: Queue) -> None:
        self._uid, self._policy, self._queue = uid, policy, queue
        self.by_kind: dict[ProfileKind, IntervalPart] = {}

    @property
    def is_large(self) -> bool:
        return any(part.weight > _MAX_WEIGHT for part in self.by_kind.values())

    def add(self, span: Interval, reading: PolicyReading) -> None:
        """`span` has no samples: it says when, and at what settings, they were taken."""
        if part := self.by_kind.get(span.kind):
            part.interval.duration_ns += span.duration_ns
        else:
            part = self.by_kind[span.kind] = IntervalPart(self._uid, self._policy, span)
        part.add(reading)

    def submit(self, cpu_tax: float | None, node_tax: float | None) -> list[Receipt]:
        parts = [self.by_kind.pop(kind) for kind in ProfileKind if kind in self.by_kind]
        for part in parts:
            part.interval.cpu_tax, part.interval.node_tax = cpu_tax, node_tax
        return [self._submit(part, is_judged=part is parts[0]) for part in parts]

    def _submit(self, part: IntervalPart, is_judged: bool) -> Receipt:
        overflow = {}
        if not self._queue.has_room:
            overflow = _all_lost(part)
            part = IntervalPart(part.uid, part.policy, part.interval, ledgers=part.ledgers)
            part.add_ledgers(overflow)
        part.interval.ledger = sum(part.ledgers.values(), Ledger())
        written = self._queue.submit(part) if self._queue.takes_empty_parts else None
        return Receipt(part.interval.kind, part.weight, part.ledgers, overflow, is_judged, written)


def _all_lost(part: IntervalPart) -> dict[int, Ledger]:
    """The writer's queue is a buffer too."""
    ledgers = part.ledgers
    if any(part.counts.values()) and not any(n.recorded or n.dropped for n in ledgers.values()):
        # It held only more of long events that were recorded before.
        return {0: Ledger(1, buffer_full=1)}
    return {cpu: Ledger(recorded=-n.recorded, buffer_full=n.recorded) for cpu, n in ledgers.items()}
