"""The profiler's state at one moment, as plain data that other threads may keep."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import State, in_force
from fleetprof.api.reasons import NoticeReason
from fleetprof_agent.accounting.account import Account, measurement
from fleetprof_agent.accounting.policy import PolicyAccounts
from fleetprof_agent.assignment import AssignedPolicy, PolicyHistory
from fleetprof_agent.engine.profiler import Profiler
from fleetprof_agent.engine.run import Run
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.targets.resolver import NO_CGROUP_V2

if TYPE_CHECKING:
    from prometheus_client.core import Metric

_FOR_TENANTS = (
    NoticeReason.LEDGER_IMBALANCE,
    NoticeReason.NO_BTF,
    NoticeReason.SLEEPERS_NOT_FOUND,
    NoticeReason.NOISY_CALIBRATION,
    NoticeReason.UNWIND_MEMORY_FULL,
    NoticeReason.FRAME_POINTERS_ONLY,
)
"""The node's other problems can mention a file or a process of anyone's."""


@dataclass(frozen=True)
class PolicyFacts:
    policy: AssignedPolicy
    history: PolicyHistory
    lifetime: Account
    """Since the agent first had it, with all CPUs in one ledger."""


@dataclass(frozen=True)
class Snapshot:
    report: agent_pb2.Report
    policies: dict[str, PolicyFacts]
    """By UID."""
    unwritten_profiles: int
    taken_at_s: float = field(default_factory=time.monotonic)
    export_metrics: Sequence["Metric"] = ()

    def report_now(self) -> agent_pb2.Report:
        """The report, with its measurements as old as they are by now."""
        report = agent_pb2.Report()
        report.CopyFrom(self.report)
        elapsed_s = time.monotonic() - self.taken_at_s
        report.total.age_s += elapsed_s
        for policy in report.policies:
            for holder in (policy, policy.last_breach, policy.restraint.suspended_for):
                if holder.HasField("measurement"):
                    holder.measurement.age_s += elapsed_s
        return report


def take_snapshot(profiler: Profiler, whole_run: bool = False) -> Snapshot:
    """With `whole_run`, sample counts cover each policy's whole life rather than its window."""
    node, kernel = profiler.node, profiler.kernel
    sampler, now_s = kernel.sampler, time.monotonic()
    lacking = [*kernel.problems, *node.writer.problems]
    features = {
        "BPF": sampler,
        "BTF": sampler and not sampler.without_btf,
        "CgroupV2": node.resolver.tree,
        "Pods": node.tracker.pods.were_listed,
    }
    of_targets = node.tracker.pods.problems if node.resolver.tree else [NO_CGROUP_V2]
    refusals = {uid: problem for uid in profiler.runs if (problem := node.writer.refusals.get(uid))}
    uname = os.uname()
    report = agent_pb2.Report(
        host=agent_pb2.Host(
            kernel=uname.release,
            architecture=uname.machine,
            online_cpus=node.accounts.online_cpus,
            features=[name for name, present in features.items() if present],
            problems=map(_notice, [*lacking, *dict.fromkeys(refusals.values()), *of_targets]),
            map_bytes=sampler.map_bytes if sampler else 0,
            max_tax=node.budget.max_tax,
        ),
        total=measurement(node.accounts.last_minute, kernel.tick_cost_ns),
    )
    for collector in kernel.collectors:
        collector.report(report.host)
    if (pods := node.tracker.pods.digest) is not None:
        report.pods = pods
    report.total.age_s = now_s - profiler.swapped_at_s
    for run in profiler.runs.values():
        told = [each for each in lacking if each.reason in _FOR_TENANTS or not run.policy.is_tenant]
        if refusal := refusals.get(run.policy.uid):
            told.append(refusal)
        policy = _policy_report(run, told)
        account = _whole_run(run.accounts) if whole_run else run.accounts.window_total
        if account and in_force(run.decision.state):
            policy.measurement.CopyFrom(measurement(account, kernel.tick_cost_ns))
            policy.measurement.age_s = 0 if whole_run else now_s - run.accounts.measured_at_s
        if node.exporter:
            policy.export.CopyFrom(node.exporter.report(run.policy, run.interval_s))
        report.policies.append(policy)
    facts = {
        uid: PolicyFacts(run.policy, run.history, run.accounts.lifetime.on_one_cpu())
        for uid, run in profiler.runs.items()
    }
    of_export = node.exporter.metrics() if node.exporter else ()
    return Snapshot(report, facts, node.writer.unwritten, export_metrics=of_export)


def _whole_run(accounts: PolicyAccounts) -> Account:
    """The counts of the policy's whole life, and the cost at the rate that it ended on."""
    life = accounts.lifetime
    at_rate = accounts.at_last_rate if accounts.at_last_rate.duration_ns else life
    kinds = {
        kind: replace(at_rate.usage(kind), ledgers=usage.ledgers, counted=usage.counted)
        for kind, usage in life.kinds.items()
    }
    return replace(at_rate, kinds=kinds, quality=life.quality)


def _policy_report(run: Run, node_problems: list[Problem]) -> agent_pb2.PolicyReport:
    decision, slot = run.decision, run.decision.slot
    notices = [*decision.notices, *(node_problems if decision.state is State.PROFILING else ())]
    report = agent_pb2.PolicyReport(
        uid=run.policy.uid,
        generation=run.generation,
        state=decision.state.value,
        notices=map(_notice, notices),
    )
    if slot:
        for settings in slot.kinds.values():
            settings.report(report)
        report.stack_depth = slot.stack_depth
        report.max_stacks, report.targets = slot.max_stacks, slot.targets.count
        report.buffer_pages, report.cannot_grow = (
            slot.buffer_pages,
            slot.auto_grow and not slot.can_grow,
        )
    if decision.cap and decision.state is State.PROFILING:
        report.restraint.cause = decision.cap.cause.value
        report.restraint.no_rate_fits = decision.cap.no_rate_fits
    _, suspension, last_breach = run.history
    if suspension and decision.state is State.BUDGET_SUSPENDED:
        report.restraint.cause = suspension.details.reason
        report.restraint.suspended_for.CopyFrom(suspension.as_of_now())
    if last_breach:
        report.last_breach.CopyFrom(last_breach.as_of_now())
    return report


def _notice(problem: Problem) -> agent_pb2.Notice:
    message = problem.message.encode(errors="backslashreplace").decode()
    return agent_pb2.Notice(reason=problem.reason, message=message)
