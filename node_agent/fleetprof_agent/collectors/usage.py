"""What one kind of profile counted and cost in the kernel, and what it would at another rate.

Budgets know one way to make a kind cheaper: a lower rate, in Hz. A kind that has no timer takes
FULL_RATE_HZ to mean all of its events, and decides for itself how to take fewer.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetprof.profiles.ledger import Ledger

FULL_RATE_HZ = 9973


def add_ledgers(first: Mapping[int, Ledger], second: Mapping[int, Ledger]) -> dict[int, Ledger]:
    """CPU by CPU."""
    return {**first, **{cpu: first[cpu] + n if cpu in first else n for cpu, n in second.items()}}


@dataclass
class Usage:
    """Of one policy, or of the node. Once it is in an account, it is never changed."""

    ledgers: dict[int, Ledger] = field(default_factory=dict)
    """By CPU."""
    interrupts: int = 0
    """Timer ticks that were delivered: those that were missed cost nothing."""
    filter_ns: int = 0
    """BPF time up to the filter's verdict, which each policy on the hook is charged in full."""
    sample_ns: int = 0
    """The rest of the BPF time."""
    interrupts_on_targets: int = 0
    filter_on_targets_ns: int = 0
    target_cpu_ns: int = 0
    counted: int = 0
    """The sum of the profile's counts, in its own unit."""

    @property
    def ledger(self) -> Ledger:
        return sum(self.ledgers.values(), Ledger())

    @property
    def bpf_ns(self) -> int:
        return self.filter_ns + self.sample_ns

    def on_targets_ns(self, tick_cost_ns: int) -> int:
        interrupt_ns = self.interrupts_on_targets * tick_cost_ns
        return interrupt_ns + self.filter_on_targets_ns + self.sample_ns

    def plus(self, other: "Usage") -> "Usage":
        return Usage(
            add_ledgers(self.ledgers, other.ledgers),
            self.interrupts + other.interrupts,
            self.filter_ns + other.filter_ns,
            self.sample_ns + other.sample_ns,
            self.interrupts_on_targets + other.interrupts_on_targets,
            self.filter_on_targets_ns + other.filter_on_targets_ns,
            self.target_cpu_ns + other.target_cpu_ns,
            self.counted + other.counted,
        )


class Load(NamedTuple):
    """What a kind costs for each Hz, and at any rate. The first three are shares of the node."""

    timer_per_hz: float = 0
    """Interrupts and the filter, which the policies on one timer share."""
    own_per_hz: float = 0
    fixed: float = 0
    slowdown_per_hz: float = 0
    fixed_slowdown: float = 0

    @property
    def tax_per_hz(self) -> float:
        return self.timer_per_hz + self.own_per_hz

    def peak(self, other: "Load") -> "Load":
        return Load(*map(max, self, other))

    def tax_limit_hz(self, budget: float) -> float:
        """The rate at which the tax equals the budget."""
        return _limit_hz(budget - self.fixed, self.tax_per_hz)

    def slowdown_limit_hz(self, budget: float) -> float:
        return _limit_hz(budget - self.fixed_slowdown, self.slowdown_per_hz)


def _limit_hz(available: float, per_hz: float) -> float:
    if available <= 0:
        return 0.0
    return available / per_hz if per_hz else float("inf")
