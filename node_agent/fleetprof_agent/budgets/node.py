"""Holds the whole node to its ceiling: by capping policies' rates, and by pacing preparation."""

import time
from collections.abc import Mapping
from operator import attrgetter

from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.accounting.node import WINDOW_S, NodeAccounts
from fleetprof_agent.budgets.ceiling import Ceiling, Demand, Key
from fleetprof_agent.budgets.preparation import RESERVED_SHARE, PreparationPace
from fleetprof_agent.budgets.raising import CHECK_EVERY_S
from fleetprof_agent.budgets.throttle import Cap


class NodeBudget:
    """`loaded_at_s` is when the agent loaded its BPF programs."""

    def __init__(self, max_tax: float, accounts: NodeAccounts, pace: PreparationPace) -> None:
        self.max_tax, self.pace = max_tax, pace
        self._accounts, self._ceiling = accounts, Ceiling(max_tax)
        self._reviewed_at_s = time.monotonic()

    def cap(self, key: Key, own: Cap | None) -> Cap | None:
        """The lower of a policy's own cap and the node's."""
        caps = filter(None, (own, self._ceiling.caps.get(key)))
        return min(caps, key=attrgetter("frequency_hz"), default=None)

    def lift_caps(self, uid: str) -> None:
        for kind in ProfileKind:
            self._ceiling.caps.pop((uid, kind), None)

    def review_caps(
        self, demands: Mapping[Key, Demand], longest_interval_s: float, loaded_at_s: float
    ) -> None:
        """Overhead and one-time work take at most half of the ceiling from the policies, so that
        a burst of edits or fetches never throttles a cheap one."""
        now_s = time.monotonic()
        intervals = min((now_s - self._reviewed_at_s) / min(longest_interval_s, CHECK_EVERY_S), 1)
        beside = self._accounts.overhead_tax + self._one_time_tax(loaded_at_s)
        beside = min(beside, (1 - RESERVED_SHARE) * self.max_tax)
        # What a hook costs at any rate, the node pays once for all of its policies.
        hooks_tax = sum(
            max((each.load.fixed for key, each in demands.items() if key[1] is kind), default=0)
            for kind in ProfileKind
        )
        self._ceiling.review(demands, beside + hooks_tax, intervals)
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
