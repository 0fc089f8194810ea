"""What the kernel is asked to do, and what comes back. Plain data."""

import mmap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.collectors.stacks import RawStack
from fleetprof_agent.targets.resolver import Resolved

FILLING = 0.5
"""A map or buffer that is this full is read early and grown, under autoGrow."""

Timeline = defaultdict[RawStack, list[tuple[int, ...]]]
"""For each stack, its samples' times since the Unix epoch, and their threads.

Off-CPU, also their nanoseconds.
"""


@dataclass(frozen=True)
class BlockSettings:
    min_block_ns: int
    one_in: int
    terms: object
    """While this stays equal, the policy still wants the blocks that it has begun."""


@dataclass(frozen=True)
class Slot:
    """One policy's settings in force."""

    frequency_hz: int
    """Zero for a policy that takes only OffCPU."""
    stack_depth: int
    kernel_stacks: bool
    max_stacks: int
    buffer_pages: int
    """Zero in Aggregate mode."""
    auto_grow: bool
    can_grow: bool
    """False once the node's memory or the field's range leaves no more room."""
    targets: Resolved
    unwind: str = "FramePointer"
    """As in the spec."""
    blocks: BlockSettings | None = None
    """For a policy that takes OffCPU."""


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
    def rates_hz(self) -> list[int]:
        return sorted({slot.frequency_hz for slot in self.slots.values()} - {0})

    @property
    def needs_hook(self) -> bool:
        return any(slot.blocks for slot in self.slots.values())

    @property
    def uses_tables(self) -> bool:
        return any(slot.unwind != "FramePointer" for slot in self.slots.values())

    def within(self, other: "Plan") -> "Plan":
        """The part of this plan that needs no timer and no memory beyond what `other` has."""
        rates_hz = other.rates_hz
        slots = {
            uid: slot
            for uid, slot in self.slots.items()
            if uid in other.slots
            and slot.frequency_hz in (0, *rates_hz)
            and (other.needs_hook or not slot.blocks)
            and slot.buffer_pages == other.slots[uid].buffer_pages
        }
        other = replace(other, exporters=self.exporters)
        return replace(
            other, slots=slots, root_cgroup=self.root_cgroup, pod_parents=self.pod_parents
        )


@dataclass
class PolicyReading:
    ledgers: dict[int, Ledger] = field(default_factory=dict)
    """By CPU."""
    throttled_ns: Mapping[int, int] = field(default_factory=dict)
    """By CPU, for how long the kernel held its timer still."""
    filter_ns: int = 0
    """BPF time that the policies on its timer share."""
    filter_on_targets_ns: int = 0
    sample_ns: int = 0
    """BPF time of its own."""
    counts: dict[RawStack, int] = field(default_factory=dict)
    timeline: Timeline = field(default_factory=lambda: defaultdict(list))
    stream_fullest: float = 0.0
    exported: Sequence[RawStack] = ()
    """The stacks that it is this policy's to export."""
    off_cpu: "PolicyReading | None" = None
    """The same for its blocks, whose counts are nanoseconds. The rest here is on-CPU."""
    ran_ns: int = 0
    """In an off-CPU reading, the targets' own CPU time."""

    @property
    def of_each_kind(self) -> list["PolicyReading"]:
        return [self, self.off_cpu] if self.off_cpu else [self]

    @property
    def weight(self) -> int:
        """How many things the agent has to handle for it."""
        return sum(map(len, self.timeline.values())) if self.timeline else len(self.counts)


@dataclass
class Reading:
    """All that was counted between two swaps."""

    swapped_at_s: float
    """On the monotonic clock."""
    policies: dict[str, PolicyReading] = field(default_factory=dict)
    tickless_cpus: set[int] = field(default_factory=set)
    """Where some timer never fired: the CPU was idle, or the timer is dead."""
    ticks: int = 0
    """Of all timers, each counted once; likewise the BPF times, with those of the hook."""
    filter_ns: int = 0
    sample_ns: int = 0
    ring_fullest: float = 0.0
