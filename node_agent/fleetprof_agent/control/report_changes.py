"""Tells a report that could change a verdict from one that only has newer figures."""

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.verdict.figures import Limits, cpu_tax, ledger_of, target_slowdown
from fleetprof_agent.engine.snapshot import Snapshot

_SHORTEST_INTERVAL_S = 5
"""With a report left out, the next has one interval to arrive before a measurement is stale."""


def may_leave_out(snapshot: Snapshot, sent: Snapshot) -> bool:
    specs = (facts.policy.spec for facts in snapshot.policies.values())
    intervals_s = [spec.collection.interval_s for spec in specs if isinstance(spec, PolicySpec)]
    return min(intervals_s, default=0) >= _SHORTEST_INTERVAL_S and _verdicts(snapshot) == _verdicts(
        sent
    )


def _verdicts(snapshot: Snapshot) -> list[object]:
    report, facts = snapshot.report, snapshot.policies
    problems = [problem.reason for problem in report.host.problems]
    return [problems, *(_of_policy(each, facts[each.uid].policy.spec) for each in report.policies)]


def _of_policy(policy: agent_pb2.PolicyReport, spec: object) -> tuple[object, ...]:
    verdicts = None
    if policy.HasField("measurement") and isinstance(spec, PolicySpec):
        limits, measured = Limits.of(spec), policy.measurement
        tax, drop_rate = cpu_tax(measured), ledger_of(measured).drop_rate
        breach = limits.cost_breach(tax, target_slowdown(measured))
        verdicts = tax is None, breach, limits.dropping(drop_rate)
    return (
        (policy.uid, policy.generation, policy.state, verdicts),
        (policy.frequency_hz, policy.stack_depth, policy.one_in),
        (policy.restraint.cause, policy.restraint.no_rate_fits),
        (policy.last_breach.reason, policy.last_breach.generation),
        (policy.export.failed, policy.export.reason),
        [notice.reason for notice in policy.notices],
    )
