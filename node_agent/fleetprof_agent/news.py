"""Tells a report that could change a verdict from one that only has newer figures."""

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.verdict.figures import Limits, cpu_tax, ledger_of, target_slowdown
from fleetprof_agent.snapshot import Snapshot


def gist(snapshot: Snapshot) -> list[object]:
    """Of two snapshots, the second has no news if this is equal."""
    report, facts = snapshot.report, snapshot.policies
    problems = [problem.reason for problem in report.host.problems]
    return [problems, *(_of_policy(each, facts[each.uid].order.spec) for each in report.policies)]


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
