"""Holds one policy to its own budgets. It runs in the agent, so it holds with the operator away.

An action answers maxCPUTax and maxTargetSlowdown; drops are only flagged. Under Throttle each kind
of profile has a throttle of its own, and may use an even share of the budget, and whatever the
others leave at their full rates. A suspension lasts until the spec changes, through restarts.
"""

import time
from collections import deque
from dataclasses import dataclass, replace

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.verdict.figures import cpu_tax, target_slowdown
from fleetprof_agent.accounting.account import Account, measurement, total
from fleetprof_agent.budgets.raising import CHECK_EVERY_S
from fleetprof_agent.budgets.throttle import Throttle
from fleetprof_agent.collectors.registry import collectors_for
from fleetprof_agent.collectors.usage import Load

_SHORTEST_TO_SUSPEND_NS = 2_500_000_000
"""A suspension lasts, so it never rests on one busy second."""


@dataclass(frozen=True)
class Breach:
    details: agent_pb2.Breach
    at_s: float
    """On the monotonic clock."""

    def as_of_now(self) -> agent_pb2.Breach:
        aged = agent_pb2.Breach()
        aged.CopyFrom(self.details)
        aged.measurement.age_s = max(time.monotonic() - self.at_s, 0)
        return aged


class BudgetEnforcer:
    """For one generation. Its suspension and last breach come from before, where there are any."""

    def __init__(
        self, spec: PolicySpec, generation: int, suspension: Breach | None, last: Breach | None
    ) -> None:
        self._budget, self._generation = spec.budget, generation
        limits = (spec.budget.max_cpu_tax_share, spec.budget.max_target_slowdown_share)
        self.throttles = {
            kind: Throttle(collector.asked_hz(spec), *limits)
            for kind, collector in collectors_for(spec).items()
        }
        still_holds = suspension is not None and suspension.details.generation == generation
        self.suspension = suspension if still_holds else None
        self.last_breach = last
        self._interval_s = spec.collection.interval_s
        self._checked: deque[Account] = deque()
        self.loads: dict[ProfileKind, Load] = {}
        """Of its last check or whole interval, without the agent's overhead."""
        self._overhead_tax = 0.0

    def after_check(
        self,
        latest: Account,
        closed: Account,
        window: Account,
        now_s: float,
        tick_cost_ns: int,
    ) -> None:
        """Restrains the policy within an interval.

        `closed` is the intervals that its status shows, and `window` those with the open one.
        """
        if not latest.settings:
            return
        self._weigh(latest, window, tick_cost_ns)
        if self._budget.action == "Throttle":
            # A burst that an interval of the default length would even out is no breach.
            recent = self._recent(latest)
            if (cause := self._over(latest, tick_cost_ns)) and self._over(recent, tick_cost_ns):
                self._note(cause, latest, now_s, tick_cost_ns)
                self._adjust(was_over=True)
            elif self._is_shown_over(closed, tick_cost_ns):
                self._note(Cause.CPU_TAX, closed, now_s, tick_cost_ns)
                self._weigh(closed, closed, tick_cost_ns)
                self._adjust(was_over=True)
        elif self._budget.action == "Suspend":
            cause = self._over(window, tick_cost_ns)
            if cause and window.duration_ns >= _SHORTEST_TO_SUSPEND_NS:
                self._note(cause, window, now_s, tick_cost_ns)
                self.suspension = self.last_breach

    def _is_shown_over(self, closed: Account, tick_cost_ns: int) -> bool:
        """As it can come to be long before the next interval ends, when a tick grows dearer."""
        tax = cpu_tax(measurement(closed.on_one_cpu(), tick_cost_ns))
        return (tax or 0) > self._budget.max_cpu_tax_share

    def _recent(self, latest: Account) -> Account:
        checked = self._checked
        if checked and checked[-1].rates_hz != latest.rates_hz:
            checked.clear()
        checked.append(latest)
        while len(checked) > 1 and total(checked).duration_ns > CHECK_EVERY_S * 1e9:
            checked.popleft()
        return total(checked)

    def after_interval(
        self, interval: Account, window: Account, ended_s: float, tick_cost_ns: int
    ) -> None:
        if interval.ledger.dropped and window.ledger.drop_rate > self._budget.max_drop_rate_share:
            self._note(Cause.DROP_RATE, window, ended_s, tick_cost_ns)
        self._checked.clear()
        if not interval.settings:
            self.loads = {}
            return
        self._weigh(interval, window, tick_cost_ns)
        share_of_window = interval.capacity_ns / window.capacity_ns
        overhead = interval.agent._replace(fixed_ns=round(window.agent.fixed_ns * share_of_window))
        latest = replace(interval, agent=overhead)
        now_over, window_over = (self._over(each, tick_cost_ns) for each in (latest, window))

        if self._budget.action == "Throttle":
            # Waiting for the window's average to follow would take up to six intervals.
            cause, account = (now_over, latest) if now_over else (window_over, window)
            if cause:
                self._note(cause, account, ended_s, tick_cost_ns)
                self._weigh(account, window, tick_cost_ns)
            intervals = interval.duration_ns / 1e9 / min(self._interval_s, CHECK_EVERY_S)
            self._adjust(cause is not None, max(round(intervals), 1))
        elif window_over and (now_over or self._budget.action == "Suspend"):
            self._note(window_over, window, ended_s, tick_cost_ns)
            if self._budget.action == "Suspend":
                self.suspension = self.last_breach

    def _weigh(self, account: Account, window: Account, tick_cost_ns: int) -> None:
        # It is taken from the whole window, since it comes in lumps.
        self._overhead_tax = window.agent.fixed_ns / window.capacity_ns
        self.loads = {
            kind: settings.load(
                account.usage(kind),
                window.usage(kind),
                account.work_ns(kind),
                account.capacity_ns,
                tick_cost_ns,
            )
            for kind, settings in account.settings.items()
        }

    def _adjust(self, was_over: bool, intervals: int = 1) -> None:
        for kind in self.loads:
            self.throttles[kind].after_interval(self._among_others(kind), was_over, intervals)

    def _among_others(self, kind: ProfileKind) -> Load:
        """The kind's load, with all that its own rate cannot change as fixed."""
        loads, budget = self.loads, self._budget
        others = [(self.throttles[k].asked_hz, load) for k, load in loads.items() if k is not kind]

        def taken(limit: float, fixed: float, by_others: float) -> float:
            return fixed + min(by_others, max(limit - fixed, 0) * len(others) / len(loads))

        return loads[kind]._replace(
            fixed=taken(
                budget.max_cpu_tax_share,
                self._overhead_tax + sum(load.fixed for load in loads.values()),
                sum(hz * load.tax_per_hz for hz, load in others),
            ),
            fixed_slowdown=taken(
                budget.max_target_slowdown_share,
                sum(load.fixed_slowdown for load in loads.values()),
                sum(hz * load.slowdown_per_hz for hz, load in others),
            ),
        )

    def _over(self, account: Account, tick_cost_ns: int) -> Cause | None:
        """Preparation is left out: it takes only what the budget has left."""
        if account.tax(tick_cost_ns) > self._budget.max_cpu_tax_share:
            return Cause.CPU_TAX
        figures = measurement(account.on_one_cpu(), tick_cost_ns)
        if (target_slowdown(figures) or 0) > self._budget.max_target_slowdown_share:
            return Cause.TARGET_SLOWDOWN
        return None

    def _note(self, cause: Cause, account: Account, at_s: float, tick_cost_ns: int) -> None:
        budgets = {
            Cause.CPU_TAX: self._budget.max_cpu_tax,
            Cause.TARGET_SLOWDOWN: self._budget.max_target_slowdown,
            Cause.DROP_RATE: self._budget.max_drop_rate,
        }
        details = agent_pb2.Breach(
            reason=cause.value,
            budget=budgets[cause],
            generation=self._generation,
            measurement=measurement(account.on_one_cpu(), tick_cost_ns),
        )
        self.last_breach = Breach(details, at_s)
