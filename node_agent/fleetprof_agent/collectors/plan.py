"""What the kernel is asked to do, and what comes back. Plain data."""

import mmap
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fleetprof.api import agent_pb2
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.collectors.usage import Load, Usage
from fleetprof_agent.targets.resolver import Resolved

FILLING = 0.5
"""A map or buffer that is this full is read early and grown, under autoGrow."""

Timeline = defaultdict[RawStack, list[tuple[int, ...]]]
"""For each stack, its samples' times since the Unix epoch, their threads, and any weights."""


class Settings(ABC):
    """How one policy takes one kind of profile. Each kind has a frozen dataclass of its own.

    Among its attributes are the `rate_fields` of the kind's descriptor, which intervals state.
    """

    @property
    @abstractmethod
    def rate_hz(self) -> float:
        """As budgets see it. When it changes, the policy's figures start afresh."""

    @property
    def hook(self) -> Hashable:
        """Equal for the policies that one attachment to the kernel serves."""
        return None

    @property
    @abstractmethod
    def export_rank(self) -> int:
        """Between policies that are otherwise equal, the lowest exports what both cover."""

    @property
    @abstractmethod
    def log_fields(self) -> dict[str, object]: ...

    @abstractmethod
    def load(
        self, latest: Usage, window: Usage, work_ns: int, capacity_ns: int, tick_cost_ns: int
    ) -> Load:
        """`latest` was taken at these settings, and the agent did `work_ns` on it."""

    def estimate_missed(
        self,
        ledgers: Mapping[int, Ledger],
        busy_ns: Mapping[int, int],
        duration_ns: int,
        throttled_ns: Mapping[int, int],
    ) -> dict[int, Ledger]:
        """By CPU, entries for the targets' events that never reached a program."""
        return {}

    @abstractmethod
    def report(self, report: agent_pb2.PolicyReport) -> None:
        """Fills in the kind's own fields."""

    @abstractmethod
    def measure(self, usage: Usage, measurement: agent_pb2.Measurement) -> None:
        """Likewise. Its ledgers and its cost are there already, added to those of other kinds."""


@dataclass(frozen=True)
class Slot:
    """One policy's settings in force. Its kinds share its quota and its buffers."""

    kinds: Mapping[ProfileKind, Settings]
    stack_depth: int
    kernel_stacks: bool
    max_stacks: int
    buffer_pages: int
    """Zero in Aggregate mode."""
    auto_grow: bool
    can_grow: bool
    """False once the node's memory or the field's range allows no more."""
    targets: Resolved
    unwind: str = "FramePointer"
    """As in the spec."""


@dataclass(frozen=True)
class Plan:
    slots: Mapping[str, Slot] = field(default_factory=dict)
    """By the policy's UID. Only policies that have something to sample."""
    cpus: tuple[int, ...] = ()
    root_cgroup: int = 0
    map_entries: int = 0
    ring_bytes: int = mmap.PAGESIZE
    ring_can_grow: bool = False
    pod_parents: frozenset[int] = frozenset()
    """The cgroups whose children are pods."""
    exporters: Mapping[str, tuple[bool, int, str]] = field(default_factory=dict)
    """By UID, what ranks each policy that exports: being a tenant's, its priority, its name."""

    @property
    def uses_tables(self) -> bool:
        return any(slot.unwind != "FramePointer" for slot in self.slots.values())

    def uids_in(self, mask: int) -> list[str]:
        """To the programs, a set of policies is a bit mask of their positions."""
        return [uid for at, uid in enumerate(self.slots) if mask >> at & 1]

    def mask_of(self, kind: ProfileKind) -> int:
        return sum(1 << at for at, slot in enumerate(self.slots.values()) if kind in slot.kinds)

    def within(self, other: "Plan") -> "Plan":
        """The part of this plan that needs no hook and no memory beyond what `other` has."""
        attached = {hook for slot in other.slots.values() for hook in _hooks(slot)}
        slots = {
            uid: slot
            for uid, slot in self.slots.items()
            if uid in other.slots
            and _hooks(slot) <= attached
            and slot.buffer_pages == other.slots[uid].buffer_pages
        }
        other = replace(other, exporters=self.exporters)
        return replace(
            other, slots=slots, root_cgroup=self.root_cgroup, pod_parents=self.pod_parents
        )


def _hooks(slot: Slot) -> set[Hashable]:
    return {(kind, settings.hook) for kind, settings in slot.kinds.items()}


@dataclass
class PolicyReading(Usage):
    """One policy's usage of one kind, with the stacks."""

    counts: dict[RawStack, int] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=lambda: defaultdict(list))
    throttled_ns: Mapping[int, int] = field(default_factory=dict)
    """By CPU, for how long the kernel held its hook still."""
    exported: Sequence[RawStack] = ()
    """The stacks that it is this policy's to export."""

    @property
    def weight(self) -> int:
        """How many things the agent has to handle for it."""
        return sum(map(len, self.timeline.values())) if self.timeline else len(self.counts)


@dataclass
class Reading:
    """All that was counted between two swaps."""

    swapped_at_s: float
    """On the monotonic clock."""
    policies: dict[str, dict[ProfileKind, PolicyReading]] = field(default_factory=dict)
    node: dict[ProfileKind, Usage] = field(default_factory=dict)
    """What the node paid, with each hook counted once."""
    ring_fullest: float = 0.0
    streams_fullest: dict[str, float] = field(default_factory=dict)
    """By UID. Both are the largest share that one read found in use."""
