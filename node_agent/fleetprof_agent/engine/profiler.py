"""Runs a node's policies: decides what the kernel should do, swaps, and keeps the books.

Everything happens in a turn: when orders come, an interval ends, or the machine changes. Each turn
derives the whole plan afresh from the orders and the machine, so no change needs its own code.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof_agent.accounting.debt import Debt
from fleetprof_agent.accounting.node import WINDOW_S, NodeAccounts
from fleetprof_agent.accounting.policy import PolicyAccounts
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.budgets.ceiling import Ceiling
from fleetprof_agent.budgets.preparation import RESERVED_SHARE, PreparationPace
from fleetprof_agent.budgets.raising import CHECK_EVERY_S
from fleetprof_agent.budgets.throttle import Cap
from fleetprof_agent.collectors.plan import FILLING, Plan, Reading
from fleetprof_agent.engine.admission import Decision, DesiredSampling, admit, failed
from fleetprof_agent.engine.kernel import Kernel
from fleetprof_agent.engine.run import Run
from fleetprof_agent.pipeline.writer import Sink, Writer
from fleetprof_agent.process.binaries import VDSO, BinaryCache
from fleetprof_agent.symbols.debug_files import DebugSources
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.system.problems import Problem, ProblemError
from fleetprof_agent.targets.pods.feed import PodFeed
from fleetprof_agent.targets.resolver import Resolver
from fleetprof_agent.targets.tracker import Request, TargetTracker
from fleetprof_agent.unwind.product import UNWIND_TABLE
from fleetprof_agent.worker.disk import DiskCache
from fleetprof_agent.worker.scheduler import JobScheduler

if TYPE_CHECKING:
    from fleetprof_agent.export.exporter import ExportOptions

_LEAST_TICK_COST_NS = 2000
"""Stands in while the node is too busy to calibrate, so that budgets hold. It errs low."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    cgroup_root: str | None = None
    max_map_bytes: int = 64 << 20
    max_node_tax: float = 0.05
    speaks_for_node: bool = True
    """False where targets mean what this process sees, in whatever namespaces it is."""
    pod_feed: PodFeed | None = None
    """The engine starts and stops it."""
    excluded_namespaces: frozenset[str] = frozenset()
    disk_cache: DiskCache | None = None
    debug_sources: DebugSources | None = None
    preparation_pace: Pace | None = None
    """In place of the pace that holds the ceiling and the budgets."""
    export: "ExportOptions | None" = None
    on_worker_ready: Callable[[], None] | None = None
    """If given, the worker that builds tables starts at once, and not when one is first needed."""
    on_turn: Callable[["Profiler"], None] | None = None
    """Called after each swap, once every run has its decision."""


class Profiler:
    """For one thread.

    `on_written` is called from another, when `settle` has work to do. `listen` is given the
    descriptors that become readable when the sampler wants draining.
    """

    def __init__(
        self,
        options: Options,
        sink: Sink,
        on_written: Callable[[], None],
        listen: Callable[[int], None],
    ) -> None:
        binaries = BinaryCache()
        cpus = len(host.read_busy_ns())
        self._pace = PreparationPace(options.max_node_tax, cpus, options.preparation_pace)
        scheduler = JobScheduler(binaries, self._pace, options.disk_cache)
        symbolizer = Symbolizer(binaries, scheduler=scheduler, debug_sources=options.debug_sources)
        self.meter = Meter(lambda: (scheduler.cpu_ns, scheduler.worker_cpu_ns))
        self.resolver = Resolver(options.cgroup_root, options.speaks_for_node)
        self.tracker = TargetTracker(self.resolver, options.pod_feed, options.excluded_namespaces)
        names = self.tracker.pods.names
        scheduler.namespace_of = names.namespace_of
        self.exporter = options.export.start(self.meter, names) if options.export else None
        export = self.exporter.offer if self.exporter else None
        targeted = self.tracker.targeted.since
        self.writer = Writer(
            symbolizer, self.meter, sink, on_written, names.pod_of, export, targeted=targeted
        )
        self.kernel = Kernel(scheduler, self.meter, listen, options.max_map_bytes)
        if ready := options.on_worker_ready:
            # The smallest job that has it import all that a real one needs.
            scheduler.request(binaries.binary(b"[vdso]", VDSO), UNWIND_TABLE, lambda _: ready())
        self.node = NodeAccounts(self.meter)
        self.ceiling = Ceiling(options.max_node_tax)
        self.runs: dict[str, Run] = {}
        self._on_turn = options.on_turn
        self._leaving: list[Run] = []
        self._tickless_cpus: set[int] = set()
        self._reviewed_at_s = time.monotonic()

    def assign(self, orders: Sequence[AssignedPolicy]) -> None:
        """Takes effect at the next turn, which must come before the next call."""
        uids = dict.fromkeys(order.uid for order in orders)
        self._leaving = [run for uid, run in self.runs.items() if uid not in uids]
        self.meter.track_only(uids)
        if self.exporter:
            self.exporter.assign(orders)
        for order in orders:
            if order.uid not in self.runs:
                debt = Debt(self.ceiling.max_tax, self.node.online_cpus)
                accounts = PolicyAccounts(order.uid, order.full_name, self.meter, self.writer, debt)
                self.runs[order.uid] = Run(order, accounts)
            elif self.runs[order.uid].take(order):
                self.ceiling.caps.pop(order.uid, None)
                self.ceiling.caps.pop(self.runs[order.uid].blocks_key, None)
        self.runs = {uid: self.runs[uid] for uid in uids}
        self._pace.debts = {uid: run.accounts.debt for uid, run in self.runs.items()}

    def turn(self, cpus_changed: bool = False) -> None:
        wants_more_room = True
        while wants_more_room:
            decisions, plan = self._decide(time.monotonic())
            wants_more_room = self._swap(plan, decisions, cpus_changed)
            for run in self._leaving:
                run.accounts.close_interval(self.node.swapped_at_s, whole=False)
                logger.info("policy removed", extra={"policy": run.policy.full_name})
            self._leaving = []
            for uid, run in self.runs.items():
                _log_change(run, decisions[uid])
                run.follow(decisions[uid], self.node.swapped_at_s)
            if self._on_turn:
                self._on_turn(self)
        self.kernel.follow_timers()
        self._review_pace()

    def settle(self) -> None:
        """Acts on the budgets, by the intervals whose profiles are written and the checks due."""
        cost_ns, swapped_at_s = self.kernel.tick_cost_ns, self.node.swapped_at_s
        to_check = [run for run in self.runs.values() if swapped_at_s >= run.check_due_s]
        settled = [
            (run, each) for run in self.runs.values() for each in run.accounts.settle(cost_ns)
        ]
        if not settled and not to_check:
            return
        before, cost_ns = self._restraints(), cost_ns or _LEAST_TICK_COST_NS
        for run, (interval, window, ended_s) in settled:
            if run.enforcer:
                run.enforcer.after_interval(interval, window, ended_s, cost_ns)
        for run in to_check:
            run.check(swapped_at_s, cost_ns)
        self._review_ceiling()
        if self._restraints() != before:
            self.turn()

    def close(self, symbol_wait_s: float) -> None:
        """Stops sampling, and writes and settles what has been counted."""
        with self.meter.preparing(), contextlib.ExitStack() as afterwards:
            if self.exporter:
                afterwards.callback(self.exporter.close)
            afterwards.callback(self.writer.close, symbol_wait_s)
            afterwards.callback(self.tracker.close)
            afterwards.callback(self.kernel.close)
            self._swap(Plan(), {}, cpus_changed=False)
            for run in self.runs.values():
                run.accounts.close_interval(self.node.swapped_at_s, whole=False)
        for run in self.runs.values():
            list(run.accounts.settle(self.kernel.tick_cost_ns))

    def _restraints(self) -> list[object]:
        return [
            (self._cap(run), self._block_cap(run), run.history.suspension)
            for run in self.runs.values()
        ]

    def _cap(self, run: Run) -> Cap | None:
        return _lower(
            run.enforcer.cap if run.enforcer else None, self.ceiling.caps.get(run.policy.uid)
        )

    def _block_cap(self, run: Run) -> Cap | None:
        own = run.enforcer.block_cap if run.enforcer else None
        return _lower(own, self.ceiling.caps.get(run.blocks_key))

    def _review_pace(self) -> None:
        node = self.node
        steady_tax = node.last_minute.tax(self.kernel.tick_cost_ns or 0)
        self._pace.follow(steady_tax, self._one_time_tax(), node.online_cpus, node.swapped_at_s)

    def _one_time_tax(self) -> float:
        """Without the agent's own start, which neither throttles nor delays its first profile."""
        node = self.node
        if node.swapped_at_s > self.kernel.loaded_at_s + WINDOW_S:
            return node.preparation_tax
        return self._pace.own_tax(node.online_cpus, node.swapped_at_s)

    def _review_ceiling(self) -> None:
        asking = {run: demands for run in self.runs.values() if (demands := run.demands())}
        demands = {key: each for own in asking.values() for key, each in own.items()}
        now_s = time.monotonic()
        longest_s = max((run.interval_s for run in asking), default=float("inf"))
        intervals = min((now_s - self._reviewed_at_s) / min(longest_s, CHECK_EVERY_S), 1)
        hook = max((run.enforcer.hook_tax for run in asking if run.enforcer), default=0)
        beside = self.node.overhead_tax + self._one_time_tax()
        beside = min(beside, (1 - RESERVED_SHARE) * self.ceiling.max_tax)
        self.ceiling.review(demands, beside + hook, intervals)
        self._reviewed_at_s = now_s

    def _decide(self, now_s: float) -> tuple[dict[str, Decision], Plan]:
        decisions: dict[str, Decision] = {}
        specs: dict[str, PolicySpec] = {}
        for uid, run in self.runs.items():
            wanted = run.spec_or_decision(now_s)
            if isinstance(wanted, Decision):
                decisions[uid] = wanted
            elif wanted.takes_off_cpu and (problem := self.kernel.load_hook()):
                decisions[uid] = failed(problem)
            else:
                specs[uid] = wanted
        findings = self.tracker.survey(
            {
                uid: Request(spec.target, self.runs[uid].history.pins, self.runs[uid].policy.scope)
                for uid, spec in specs.items()
            }
        )
        if not specs:
            return decisions, Plan()
        try:
            root_cgroup, room = self.resolver.root_id(), self.kernel.room()
        except ProblemError as error:
            return decisions | dict.fromkeys(specs, failed(error.problem)), Plan()

        wishes = {}
        for uid, found in findings.items():
            run = self.runs[uid]
            if found is None:
                decisions[uid] = Decision(State.STARTING)
            elif isinstance(found, Problem):
                decisions[uid] = failed(found)
            else:
                wishes[uid] = DesiredSampling(
                    specs[uid],
                    found,
                    run.size,
                    self._cap(run),
                    run.policy.scope.namespace,
                    self._block_cap(run),
                    is_running=run.decision.state is State.PROFILING,
                )
        pod_parents = self.tracker.pods.parents
        admission = admit(wishes, room._replace(own_entries=len(pod_parents)))
        decisions |= admission.decisions
        slots = {
            uid: decision.slot
            for uid, decision in admission.decisions.items()
            if decision.slot and decision.state is State.PROFILING
        }
        if not slots:
            return decisions, Plan()
        ring = self.kernel.ring_bytes, self.kernel.ring_can_grow
        plan = Plan(slots, room.limits.cpus, root_cgroup, admission.map_entries, *ring)
        if self.exporter:
            plan = self.exporter.ranked(plan)
        return decisions, replace(plan, pod_parents=pod_parents)

    def _swap(self, plan: Plan, decisions: dict[str, Decision], cpus_changed: bool) -> bool:
        """Returns whether what was read calls for more room.

        Where the kernel refuses the plan, the policies that have to be left out become Failed.
        """
        sampler = self.kernel.sampler
        if sampler is None or not (plan.slots or sampler.plan.slots):
            return self._enter(Plan(), Reading(swapped_at_s=time.monotonic()))
        old, memory_is_short = sampler.plan, sampler.memory_is_short
        suspect_cpus = plan.cpus if cpus_changed else tuple(self._tickless_cpus)
        for attempt in (plan, plan.within(old), Plan()):
            try:
                reading = sampler.swap(attempt, suspect_cpus)
                break
            except ProblemError as error:
                if not attempt.slots:
                    raise
                kept = plan.within(old).slots if attempt is plan else {}
                decisions |= dict.fromkeys(attempt.slots.keys() - kept, failed(error.problem))
        wants_more_room = self._enter(old, reading)
        if memory_is_short:
            for run in self.runs.values():
                run.accounts.open.write_piece()
        return wants_more_room

    def _enter(self, plan: Plan, reading: Reading) -> bool:
        if self.exporter:
            self.exporter.share_out(plan, reading)
        stretch = self.node.enter(plan, reading, self.kernel.tick_cost_ns)
        self._tickless_cpus = reading.tickless_cpus
        self.kernel.note_stretch(reading.ticks, stretch.busy_ns)
        wants_more_room = False
        for run in (*self.runs.values(), *self._leaving):
            uid = run.policy.uid
            wants_more_room |= run.enter(stretch, plan.slots.get(uid), reading.policies.get(uid))
        may_grow = any(slot.auto_grow for slot in plan.slots.values()) and plan.ring_can_grow
        if may_grow and reading.ring_fullest >= FILLING:
            self.kernel.grow_ring(times=2)
            return True
        return wants_more_room


def _lower(*caps: Cap | None) -> Cap | None:
    return min(filter(None, caps), key=attrgetter("frequency_hz"), default=None)


def _log_change(run: Run, decision: Decision) -> None:
    def gist(each: Decision) -> dict[str, object]:
        fields = {"state": each.state.value, "notices": [notice.message for notice in each.notices]}
        names = ("frequency_hz", "max_stacks", "buffer_pages") if each.slot else ()
        held_for = {"throttled_for": each.cap.cause.value} if each.cap else {}
        if each.slot and each.slot.blocks:
            held_for["one_block_in"] = str(each.slot.blocks.one_in)
        return {**fields, **{name: getattr(each.slot, name) for name in names}, **held_for}

    if run.generation != run.policy.generation or gist(run.decision) != gist(decision):
        logger.log(
            logging.WARNING if decision.state is State.FAILED else logging.INFO,
            "policy changed",
            extra={
                "policy": run.policy.full_name,
                "generation": run.policy.generation,
                **gist(decision),
            },
        )
