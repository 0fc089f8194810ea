"""Spreads a policy's preparation, such as reading its binaries' symbols, over its intervals.

That work comes in bursts, and a burst in one interval would flag a policy that is well within its
budget. So it is a debt, which each interval pays off out of what sampling has left of the
budget: slowly while the debt is small, and with all of that once it is at its limit. At the
limit the work waits. So where new binaries keep coming, what is charged is what is being spent.
"""

import threading

from fleetprof_agent.accounting.account import Account

_FILLED_UP_TO = 0.85
"""Of the budget. Past it, half of what is left may be used."""
_WHEN_OVER = 0.25
"""Of its own tax, for a policy that is over its budget anyway."""
_LIMIT_S = 60
"""The limit is so many seconds of the node's ceiling."""


class Debt:
    """For any thread."""

    def __init__(self, max_node_tax: float = 1.0, cpus: int = 1) -> None:
        self.budget = 1.0
        """The policy's maxCPUTax."""
        self._max_node_tax, self._limit_s = max_node_tax, max_node_tax * cpus * _LIMIT_S
        self._owed_s = self._spare_cores = self._paid_at_s = 0.0
        self._lock = threading.Lock()

    def add(self, cpu_s: float) -> None:
        with self._lock:
            self._owed_s += cpu_s

    def pay(self, interval: Account, window: Account, tick_cost_ns: int, now_s: float) -> int:
        """Returns the nanoseconds that the interval is charged. `window` includes it."""
        if not interval.duration_ns:
            return 0
        spare = self._spare(interval.tax(tick_cost_ns), window.tax(tick_cost_ns))
        spare_s = min(spare, self._max_node_tax) * interval.capacity_ns / 1e9
        with self._lock:
            paid_s = min(spare_s * min(self._owed_s / self._limit_s, 1), self._owed_s)
            self._owed_s -= paid_s
            self._spare_cores, self._paid_at_s = spare_s * 1e9 / interval.duration_ns, now_s
        return int(paid_s * 1e9)

    def allows_more_at_s(self, reserve_s: float) -> float:
        """From when more may be added, with `reserve_s` left for others under the same policy."""
        with self._lock:
            excess_s = self._owed_s - max(self._limit_s - reserve_s, self._limit_s / 2)
            if excess_s < 0:
                return float("-inf")
            return self._paid_at_s + excess_s / max(self._spare_cores, 1e-6)

    def _spare(self, latest_tax: float, mean_tax: float) -> float:
        """As a share of the node. Paying it never takes a policy over its budget."""
        tax = max(latest_tax, mean_tax)
        if mean_tax > self.budget:
            return _WHEN_OVER * tax
        return max(_FILLED_UP_TO * self.budget - tax, (self.budget - tax) / 2, 0)
