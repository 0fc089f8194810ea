"""One policy's life on this node, across its generations.

However long its interval, its cost is checked soon after it starts to sample or changes its rate,
and then every ten seconds. The first interval at any settings lasts no longer than that either.
"""

import logging
import math
from collections.abc import Callable

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State, in_force
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.accounting.open_interval import SwapPeriod
from fleetprof_agent.assignment import AssignedPolicy, PolicyHistory
from fleetprof_agent.budgets.ceiling import Demand, Key
from fleetprof_agent.budgets.enforcer import BudgetEnforcer
from fleetprof_agent.budgets.node import NodeBudget
from fleetprof_agent.budgets.raising import CHECK_EVERY_S
from fleetprof_agent.budgets.throttle import Cap
from fleetprof_agent.collectors.plan import Reading, Slot
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.engine.admission import Decision, failed
from fleetprof_agent.engine.growth import Size, grown
from fleetprof_agent.engine.intervals import Intervals
from fleetprof_agent.runtimes.head_start import HeadStart
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.targets.resolver import pin_processes

_IDLE_INTERVAL_S = 30.0
_FIRST_CHECKS_S = (1.0, 3.0)
_SHORTEST_CHECK_S = 0.5
_GRID_S = 0.25
"""Policies that start at nearly the same time share their turns."""

logger = logging.getLogger(__name__)


class Run:
    def __init__(self, policy: AssignedPolicy, intervals: Intervals, node: NodeBudget) -> None:
        self._node = node
        self.policy, self.intervals, self.accounts = policy, intervals, intervals.accounts
        self.decision = Decision(State.STARTING)
        self.generation: int | None = None
        """The one that `decision` is about."""
        self.due_s = float("inf")
        self._checks_s: list[float] = []
        self.enforcer: BudgetEnforcer | None = None
        self.size = Size(0, 0)
        self._has_grown = False
        self._head_start: HeadStart | None = None
        self._is_held = False
        self._history = policy.history
        self._begin_generation()

    @property
    def history(self) -> PolicyHistory:
        if self.enforcer is None:
            return self._history
        return PolicyHistory(
            self._history.pins, self.enforcer.suspension, self.enforcer.last_breach
        )

    @property
    def interval_s(self) -> float:
        spec = self.policy.spec
        return spec.collection.interval_s if isinstance(spec, PolicySpec) else _IDLE_INTERVAL_S

    @property
    def caps(self) -> dict[ProfileKind, Cap]:
        throttles = self.enforcer.throttles if self.enforcer else {}
        return {
            kind: cap
            for kind, throttle in throttles.items()
            if (cap := self._node.cap((self.policy.uid, kind), throttle.cap))
        }

    @property
    def limits(self) -> object:
        """All that budgets impose on it. When this changes, so must the plan."""
        return self.caps, self.history.suspension

    def take(self, policy: AssignedPolicy) -> None:
        is_edit = (policy.generation, policy.spec) != (self.policy.generation, self.policy.spec)
        self.policy = policy
        if is_edit:
            self._begin_generation()
            self._node.lift_caps(policy.uid)

    def remove(self, now_s: float) -> None:
        self.intervals.close(now_s, whole=False)
        logger.info("policy removed", extra={"policy": self.policy.full_name})

    def demands(self) -> dict[Key, Demand]:
        """What it asks of the node's ceiling, if it is sampling and has been measured."""
        policy, enforcer = self.policy, self.enforcer
        if enforcer is None or enforcer.suspension or not self.is_sampling:
            return {}
        return {
            (policy.uid, kind): Demand(
                enforcer.throttles[kind].rate_hz,
                policy.priority,
                load,
                policy.is_tenant,
                COLLECTORS[kind].has_timer,
            )
            for kind, load in enforcer.loads.items()
        }

    def _begin_generation(self) -> None:
        spec, (pins, suspension, last_breach) = self.policy.spec, self.history
        self.enforcer = self._head_start = None
        if isinstance(spec, PolicySpec):
            pins = pin_processes(spec.target.pids, pins)
            self.enforcer = BudgetEnforcer(spec, self.policy.generation, suspension, last_breach)
            self.size = Size(spec.collection.max_stacks, spec.collection.buffer_pages)
            self.accounts.debt.budget = spec.budget.max_cpu_tax_share
        self._history = PolicyHistory(pins, suspension, last_breach)

    def spec_or_decision(self, now_s: float) -> PolicySpec | Decision:
        """The spec, if the policy wants to sample."""
        spec, deadline_s = self.policy.spec, self.policy.deadline_s
        self._is_held = False
        if isinstance(spec, Problem):
            return failed(spec)
        if deadline_s is not None and now_s >= deadline_s:
            return Decision(State.EXPIRED)
        if self.history.suspension:
            return Decision(State.BUDGET_SUSPENDED)
        return Decision(State.SUSPENDED) if spec.suspend else spec

    def waits_to_start(self, targets: int, give_head_start: Callable[[], HeadStart]) -> bool:
        """Whether runtimes are still adopting the processes that it is about to sample."""
        if self.is_sampling or not targets:
            self._head_start = None
        else:
            self._head_start = self._head_start or give_head_start()
            self._is_held = not self._head_start.is_over
        return self._is_held

    @property
    def check_due_s(self) -> float:
        """No check is made where the interval's end will do."""
        is_near = self._checks_s and self._checks_s[0] < self.due_s - _SHORTEST_CHECK_S
        return self._checks_s[0] if is_near and self.is_sampling else float("inf")

    @property
    def is_sampling(self) -> bool:
        return self.decision.state is State.PROFILING

    def check(self, now_s: float, tick_cost_ns: int) -> None:
        """Call after a swap, once a check is due."""
        self._plan_checks(now_s)
        if self.enforcer:
            latest = self.accounts.check()
            self.enforcer.after_check(latest, *self.accounts.windows(), now_s, tick_cost_ns)

    def _plan_checks(self, now_s: float) -> None:
        soonest_s = now_s + _SHORTEST_CHECK_S
        later_s = [each for each in self._checks_s if each > soonest_s]
        self._checks_s = later_s or [_on_grid(soonest_s, CHECK_EVERY_S)]

    def next_event_s(self) -> float:
        if self._is_held and self._head_start:
            return min(self.due_s, self._head_start.ends_at_s)
        deadline_s = self.policy.deadline_s
        if deadline_s is None or self.enforcer is None or self.decision.state is State.EXPIRED:
            return self.due_s
        return min(self.due_s, deadline_s)

    def enter(self, period: SwapPeriod, slot: Slot | None, reading: Reading) -> bool:
        """Enters the time up to a swap. Returns whether its maps or buffers must grow."""
        if self.generation is None:
            return False
        readings = reading.policies.get(self.policy.uid, {})
        self.intervals.enter(period, slot.kinds if slot else {}, readings)
        if slot is None or self.generation != self.policy.generation:
            return False
        fullest = reading.streams_fullest.get(self.policy.uid, 0.0)
        share_of_interval = period.duration_ns / 1e9 / self.interval_s
        size = grown(self.size, slot, readings.values(), fullest, share_of_interval)
        wants_more, self.size = size != self.size, size
        self._has_grown |= wants_more
        return wants_more

    def follow(self, decision: Decision, now_s: float) -> None:
        """Call after each swap, once its reading is in the accounts."""
        old, new = self.decision, decision
        if self.generation != self.policy.generation or _for_the_log(old) != _for_the_log(new):
            level = logging.WARNING if new.state is State.FAILED else logging.INFO
            which = {"policy": self.policy.full_name, "generation": self.policy.generation}
            logger.log(level, "policy changed", extra={**which, **_for_the_log(new)})
        is_fresh_start = self.generation != self.policy.generation or any(
            (old.state is state) != (new.state is state) for state in (State.FAILED, State.STARTING)
        )
        first_due_s = _on_grid(now_s + min(self.interval_s, CHECK_EVERY_S), _GRID_S)
        is_new_rate = new.slot and _rate_and_depth(old.slot) != _rate_and_depth(new.slot)
        if is_fresh_start or is_new_rate or not self.is_sampling:
            self._checks_s = [_on_grid(now_s + after_s, _GRID_S) for after_s in _FIRST_CHECKS_S]
        if is_fresh_start or is_new_rate:
            if self.generation is not None:
                self.intervals.close(now_s, whole=False)
            self.accounts.start_new_window(forget_the_old=is_fresh_start)
            self.due_s, self._has_grown = first_due_s, False
        elif now_s >= self.due_s:
            self.intervals.close(now_s, whole=in_force(new.state))
            if self._has_grown:
                self.accounts.start_new_window(forget_the_old=False)
            # Ending on multiples of the interval lets policies share their reads. The first
            # interval of a window has to be whole, though.
            aligned_s = round(now_s / self.interval_s + 1) * self.interval_s
            self.due_s = first_due_s if self._has_grown else aligned_s
            self._has_grown = False
            self._plan_checks(now_s)
        self.decision, self.generation = decision, self.policy.generation


def _for_the_log(decision: Decision) -> dict[str, object]:
    notices, slot = [each.message for each in decision.notices], decision.slot
    fields: dict[str, object] = {"state": decision.state.value, "notices": notices}
    if slot:
        for settings in slot.kinds.values():
            fields |= settings.log_fields
        fields |= {"max_stacks": slot.max_stacks, "buffer_pages": slot.buffer_pages}
    if decision.cap:
        fields["throttled_for"] = decision.cap.cause.value
    return fields


def _on_grid(at_s: float, step_s: float) -> float:
    return math.ceil(at_s / step_s) * step_s


def _rate_and_depth(slot: Slot | None) -> object:
    if slot is None:
        return None
    return {kind: each.rate_hz for kind, each in slot.kinds.items()}, slot.stack_depth
