"""Paces preparation, so that the node's ceiling and each policy's budget hold.

In any minute, preparation gets what all else leaves of the ceiling, and at least half of it:
samples without tables are of little use. It may spend that at once, since a first profile waits.
"""

import threading
from collections import deque
from collections.abc import Collection, Mapping

from fleetprof_agent.accounting.debt import Debt
from fleetprof_agent.accounting.node import WINDOW_S
from fleetprof_agent.system.pacing import Pace

RESERVED_SHARE = 0.5
"""Of the ceiling. Neither sampling nor the rest of the agent's work can take it from the other."""
_USABLE_SHARE = 0.8
"""The rest is for what can't be paced, such as compiling the programs that read Python."""


class PreparationPace(Pace):
    """For any thread. Given `fixed`, work keeps to that alone, and is only charged here."""

    def __init__(self, max_tax: float, cpus: int, fixed: Pace | None = None) -> None:
        super().__init__()
        self._max_tax, self._fixed, self._lock = max_tax, fixed, threading.Lock()
        self._spent: deque[tuple[float, float]] = deque()
        """When, and how many CPU seconds."""
        self.debts: Mapping[str, Debt] = {}
        """By the policy's UID."""
        self.follow(0.0, 0.0, cpus, 0.0)

    def follow(self, steady_tax: float, one_time_tax: float, cpus: int, now_s: float) -> None:
        """The two taxes are all that the node paid in the last minute."""
        other_tax = steady_tax + max(one_time_tax - self.own_tax(cpus, now_s), 0)
        allowed = max(_USABLE_SHARE * self._max_tax - other_tax, RESERVED_SHARE * self._max_tax)
        self.share, self.burst_s = allowed * cpus, allowed * cpus * WINDOW_S

    def own_tax(self, cpus: int, now_s: float) -> float:
        with self._lock:
            own_s = sum(cpu_s for at_s, cpu_s in self._spent if at_s > now_s - WINDOW_S)
        return own_s / WINDOW_S / cpus

    def charge(self, cpu_s: float, now: float, policies: Collection[str] = ()) -> None:
        with self._lock:
            if self._fixed:
                self._fixed.charge(cpu_s, now)
            self._spent.append((now, cpu_s))
            while self._spent[0][0] < now - WINDOW_S:
                self._spent.popleft()
        for debt in self._debts_of(policies):
            debt.add(cpu_s)

    def next_start(self, policies: Collection[str] = (), reserve_s: float = 0.0) -> float:
        if self._fixed:
            return self._fixed.next_start(policies, reserve_s)
        for_node_s = self._allows_more_at_s(self.usable_s(reserve_s))
        own_s = (debt.allows_more_at_s(reserve_s) for debt in self._debts_of(policies))
        return max(for_node_s, min(own_s, default=for_node_s))

    def _allows_more_at_s(self, left_s: float) -> float:
        with self._lock:
            for at_s, cpu_s in reversed(self._spent):
                left_s -= cpu_s
                if left_s <= 0:
                    return at_s + WINDOW_S
        return float("-inf")

    def _debts_of(self, policies: Collection[str]) -> list[Debt]:
        debts = self.debts
        return [debts[uid] for uid in policies if uid in debts]
