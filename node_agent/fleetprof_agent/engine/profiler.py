"""Runs a node's policies, one turn at a time: plan, swap, and pass on what was read.

A turn comes when policies are assigned, an interval ends, or the machine changes. Each one derives
the whole plan afresh, so no change needs its own code. What the swap reads goes to the accounts and
to the pipeline. Budgets are the only way back: they turn the accounts into caps for the next plan.
"""

import time
from collections.abc import Callable, Sequence

from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.collectors.plan import FILLING, Plan, Reading
from fleetprof_agent.engine.admission import Decision, failed
from fleetprof_agent.engine.components import Components
from fleetprof_agent.engine.planning import make_plan
from fleetprof_agent.engine.run import Run
from fleetprof_agent.pipeline.overlap import share_out
from fleetprof_agent.system.problems import ProblemError

_LEAST_TICK_COST_NS = 2000
"""Stands in while the node is too busy to calibrate, so that budgets hold. It errs low."""


class Profiler:
    """For one thread. `on_turn` is called after each swap, once every run has its decision."""

    def __init__(self, node: Components, on_turn: Callable[["Profiler"], None]) -> None:
        self.node, self.kernel, self._on_turn = node, node.kernel, on_turn
        self.runs: dict[str, Run] = {}
        """By the policy's UID."""
        self._leaving: list[Run] = []

    @property
    def swapped_at_s(self) -> float:
        return self.node.accounts.swapped_at_s

    def assign(self, policies: Sequence[AssignedPolicy]) -> None:
        """Takes effect at the next turn, which must come before the next call."""
        before, self.runs = self.runs, {}
        self.node.meter.track_only([each.uid for each in policies])
        if self.node.exporter:
            self.node.exporter.assign(policies)
        for policy in policies:
            run = before.pop(policy.uid) if policy.uid in before else self.node.new_run(policy)
            run.take(policy)
            self.runs[policy.uid] = run
        self._leaving = list(before.values())
        self.node.budget.pace.debts = {uid: run.accounts.debt for uid, run in self.runs.items()}

    def turn(self, cpus_changed: bool = False) -> None:
        must_grow = True
        while must_grow:
            plan, decisions = make_plan(self.runs, self.node)
            must_grow = self._swap(plan, decisions, cpus_changed)
            while self._leaving:
                self._leaving.pop().remove(self.swapped_at_s)
            for uid, run in self.runs.items():
                run.follow(decisions[uid], self.swapped_at_s)
            self._on_turn(self)
        self.kernel.calibrate()
        self.node.budget.review_pace(self.kernel.tick_cost_ns or 0, self.kernel.loaded_at_s)

    def settle(self) -> None:
        """Acts on the budgets, by the intervals whose profiles are written and the checks due."""
        runs, cost_ns = self.runs.values(), self.kernel.tick_cost_ns
        to_check = [run for run in runs if self.swapped_at_s >= run.check_due_s]
        settled = [(run, each) for run in runs for each in run.accounts.settle(cost_ns)]
        if not settled and not to_check:
            return
        before, cost_ns = [run.limits for run in runs], cost_ns or _LEAST_TICK_COST_NS
        for run, (interval, window, ended_s) in settled:
            if run.enforcer:
                run.enforcer.after_interval(interval, window, ended_s, cost_ns)
        for run in to_check:
            run.check(self.swapped_at_s, cost_ns)
        asking = {run: demands for run in runs if (demands := run.demands())}
        self.node.budget.review_caps(
            {key: each for own in asking.values() for key, each in own.items()},
            max((run.interval_s for run in asking), default=float("inf")),
            self.kernel.loaded_at_s,
        )
        if [run.limits for run in runs] != before:
            self.turn()

    def close(self, symbol_wait_s: float) -> None:
        """Stops sampling, and writes and settles what has been counted."""
        with self.node.meter.preparing():
            try:
                self._swap(Plan(), {}, cpus_changed=False)
                for run in self.runs.values():
                    run.intervals.close(self.swapped_at_s, whole=False)
            finally:
                self.node.close(symbol_wait_s)
        for run in self.runs.values():
            list(run.accounts.settle(self.kernel.tick_cost_ns))

    def _swap(self, plan: Plan, decisions: dict[str, Decision], cpus_changed: bool) -> bool:
        """Returns whether what was read calls for larger maps or buffers.

        Where the kernel refuses the plan, the policies that have to be left out become Failed.
        """
        sampler = self.kernel.sampler
        if sampler is None or not (plan.slots or sampler.plan.slots):
            return self._pass_on(Plan(), Reading(swapped_at_s=time.monotonic()))
        old, memory_is_short = sampler.plan, sampler.memory_is_short
        for attempt in (plan, plan.within(old), Plan()):
            try:
                reading = sampler.swap(attempt, cpus_changed)
                break
            except ProblemError as error:
                if not attempt.slots:
                    raise
                kept = plan.within(old).slots if attempt is plan else {}
                decisions |= dict.fromkeys(attempt.slots.keys() - kept, failed(error.problem))
        must_grow = self._pass_on(old, reading)
        if memory_is_short:
            for run in self.runs.values():
                run.intervals.write()
        return must_grow

    def _pass_on(self, plan: Plan, reading: Reading) -> bool:
        """`plan` was in force until the swap that gave `reading`."""
        if self.node.exporter:
            self.node.exporter.expect(share_out(plan, reading))
        period = self.node.accounts.enter(plan, reading, self.kernel.tick_cost_ns)
        self.kernel.note_busy(period.busy_ns)
        must_grow = False
        for run in (*self.runs.values(), *self._leaving):
            must_grow |= run.enter(period, plan.slots.get(run.policy.uid), reading)
        may_grow = any(slot.auto_grow for slot in plan.slots.values()) and plan.ring_can_grow
        if may_grow and reading.ring_fullest >= FILLING:
            self.kernel.grow_ring()
            return True
        return must_grow
