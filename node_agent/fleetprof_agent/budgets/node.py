"""Holds the whole node to its ceiling: by capping policies' rates, and by pacing preparation."""

import time
from collections.abc import Collection, Mapping
from operator import attrgetter

from fleetprof_agent.accounting.node import WINDOW_S, NodeAccounts
from fleetprof_agent.budgets.ceiling import Ceiling, Demand
from fleetprof_agent.budgets.preparation import RESERVED_SHARE, PreparationPace
from fleetprof_agent.budgets.raising import CHECK_EVERY_S
from fleetprof_agent.budgets.throttle import Cap


class NodeBudget:
    """`loaded_at_s` is when the agent loaded its BPF programs."""

    def __init__(self, max_tax: float, accounts: NodeAccounts, pace: PreparationPace) -> None:
        self.max_tax, self.pace = max_tax, pace
        self._accounts, self._ceiling = accounts, Ceiling(max_tax)
        self._reviewed_at_s = time.monotonic()

    def cap(self, key: str, own: Cap | None) -> Cap | None:
        """The lower of a policy's own cap and the node's."""
        caps = filter(None, (own, self._ceiling.caps.get(key)))
        return min(caps, key=attrgetter("frequency_hz"), default=None)

    def lift_caps(self, keys: Collection[str]) -> None:
        for key in keys:
            self._ceiling.caps.pop(key, None)

    def review_caps(
        self,
        demands: Mapping[str, Demand],
        hook_tax: float,
        longest_interval_s: float,
        loaded_at_s: float,
    ) -> None:
        now_s = time.monotonic()
        intervals = min((now_s - self._reviewed_at_s) / min(longest_interval_s, CHECK_EVERY_S), 1)
        beside = self._accounts.overhead_tax + self._one_time_tax(loaded_at_s)
        beside = min(beside, (1 - RESERVED_SHARE) * self.max_tax)
        self._ceiling.review(demands, beside + hook_tax, intervals)
        self._reviewed_at_s = now_s

    def review_pace(self, tick_cost_ns: int, loaded_at_s: float) -> None:
        node = self._accounts
        taxes = node.last_minute.tax(tick_cost_ns), self._one_time_tax(loaded_at_s)
        self.pace.follow(*taxes, node.online_cpus, node.swapped_at_s)

    def _one_time_tax(self, loaded_at_s: float) -> float:
        """Without the agent's own start, which neither throttles nor delays its first profile."""
        node = self._accounts
        if node.swapped_at_s > loaded_at_s + WINDOW_S:
            return node.preparation_tax
        return self.pace.own_tax(node.online_cpus, node.swapped_at_s)
