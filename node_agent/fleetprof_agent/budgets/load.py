"""What a policy costs for each Hz, from which its cost at any rate is foretold."""

from typing import NamedTuple

from fleetprof_agent.accounting.account import Account


class Load(NamedTuple):
    """The first three are shares of the node's capacity."""

    timer_per_hz: float = 0
    """Interrupts and the filter, which the policies on one timer share."""
    own_per_hz: float = 0
    fixed: float = 0
    slowdown_per_hz: float = 0
    fixed_slowdown: float = 0

    def peak(self, other: "Load") -> "Load":
        return Load(*map(max, self, other))

    def tax_limit_hz(self, budget: float) -> float:
        """The rate at which the tax equals the budget."""
        room, per_hz = budget - self.fixed, self.timer_per_hz + self.own_per_hz
        if room <= 0:
            return 0.0
        return room / per_hz if per_hz else float("inf")

    def slowdown_limit_hz(self, budget: float) -> float:
        room = budget - self.fixed_slowdown
        if room <= 0:
            return 0.0
        return room / self.slowdown_per_hz if self.slowdown_per_hz else float("inf")


def load_of(interval: Account, window: Account, tick_cost_ns: int) -> Load:
    """The overhead is taken from the whole window, since it comes in lumps."""
    fixed = window.agent.fixed_ns / window.capacity_ns
    if not interval.frequency_hz:
        return Load(fixed=fixed)
    per_hz = interval.capacity_ns * interval.frequency_hz
    # One target second has Hz samples, so a sample's cost in seconds is the slowdown for each Hz.
    samples = interval.target_ticks
    return Load(
        (interval.interrupts * tick_cost_ns + interval.filter_ns) / per_hz,
        (interval.sample_ns + interval.on_cpu_work_ns) / per_hz,
        fixed,
        interval.on_targets_ns(tick_cost_ns) / samples / 1e9 if samples else 0,
    )
