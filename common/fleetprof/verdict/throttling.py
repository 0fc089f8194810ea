"""Throttled on one node: whether its agent holds a policy below the spec, and why."""

from fleetprof.api.agent_pb2 import PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause, State, in_force
from fleetprof.api.reasons import BudgetReason
from fleetprof.api.units import format_percent
from fleetprof.verdict.breaches import describe_breach
from fleetprof.verdict.capped import make_room_on_node, raise_slowdown_budget, raise_tax_budget
from fleetprof.verdict.conditions import THROTTLED, Verdict
from fleetprof.verdict.figures import FRESH_INTERVALS, Limits
from fleetprof.verdict.kinds import kinds_of


def is_budget_suspended(report: PolicyReport) -> bool:
    return report.state == State.BUDGET_SUSPENDED or report.restraint.HasField("suspended_for")


def throttle_reason(report: PolicyReport) -> str:
    """The reason of Throttled where it is True, and otherwise empty."""
    if is_budget_suspended(report):
        return State.BUDGET_SUSPENDED.value
    if not report.HasField("restraint"):
        return ""
    restraint = report.restraint
    return BudgetReason.NO_RATE_FITS if restraint.no_rate_fits else restraint.cause or THROTTLED


def is_current(limits: Limits, report: PolicyReport, age_s: float) -> bool:
    """Whether a report that was received `age_s` ago still tells what the agent is doing.

    While an agent restarts, its last throttling stands for as long as its last measurement.
    """
    if in_force(report.state):
        return limits.is_fresh(age_s)
    return report.HasField("measurement") and limits.is_fresh(age_s + report.measurement.age_s)


def throttled(
    node: str,
    spec: PolicySpec,
    report: PolicyReport | None,
    age_s: float,
    ceiling: float,
    caps: Caps | None = None,
) -> Verdict:
    """`ceiling` is the node's, or zero where the agent has not said."""
    if report is None or not is_current(Limits.of(spec), report, age_s):
        return Verdict(
            "Unknown",
            BudgetReason.NOT_REPORTED,
            f"{node} has not reported this generation in force in the last "
            f"{FRESH_INTERVALS} intervals.",
        )
    reason, kinds = throttle_reason(report), kinds_of(spec)
    if not reason:
        return Verdict("False", BudgetReason.NOT_THROTTLED, f"Not throttled on {node}.")
    if reason == State.BUDGET_SUSPENDED:
        return Verdict(
            "True",
            reason,
            f"{describe_breach(node, report.restraint.suspended_for)}, so it "
            f"{kinds[-1].suspension(spec)} (budget.action: Suspend). "
            "Any change to the spec ends the suspension; a restart of the agent does not.",
        )
    lowered = [kind for kind in kinds if kind.is_throttled(spec, report)] or kinds[:1]
    doing = [kind.throttling(spec, report) for kind in lowered]
    purpose, remedy = _purpose_and_remedy(spec, report.restraint.cause, ceiling, caps)
    outlook = (
        f"No rate can fit, not even this lowest one: {remedy}."
        if report.restraint.no_rate_fits
        else f"The rate rises again when there is room, or if you {remedy}."
    )
    return Verdict("True", reason, f"{node} {' and '.join(doing)}, {purpose}. {outlook}")


def _purpose_and_remedy(
    spec: PolicySpec, cause: str, ceiling: float, caps: Caps | None
) -> tuple[str, str]:
    budget = spec.budget
    match cause:
        case Cause.CPU_TAX:
            return (
                f"to keep the CPU tax within the budget of {budget.max_cpu_tax}",
                raise_tax_budget(spec, caps),
            )
        case Cause.TARGET_SLOWDOWN:
            return (
                f"to keep the target slowdown within the budget of {budget.max_target_slowdown}",
                raise_slowdown_budget(spec, caps),
            )
        case Cause.NODE_CEILING:
            figure = f" of {format_percent(ceiling)}" if ceiling else ""
            who = f"The lowest priority gives way first, and this policy's is {spec.priority}"
            return (
                f"to keep all its policies together within the node's ceiling{figure}. "
                + ("Tenants give way first" if caps else who),
                make_room_on_node(caps),
            )
    return f"to hold a budget ({cause or 'the agent did not say which'})", "raise that budget"
