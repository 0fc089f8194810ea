"""OverBudget on one node: the tax and the target slowdown, and the rate that would fit both."""

from fleetprof.api.agent_pb2 import Breach, Measurement, PolicyReport
from fleetprof.api.caps import Caps
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause, State
from fleetprof.api.reasons import BudgetReason
from fleetprof.api.units import format_percent
from fleetprof.verdict import kinds
from fleetprof.verdict.breaches import describe_breach
from fleetprof.verdict.conditions import Verdict, beside
from fleetprof.verdict.figures import Limits, cpu_tax, target_slowdown
from fleetprof.verdict.remedies import measured_rate


def over_budget(
    node: str, spec: PolicySpec, report: PolicyReport, caps: Caps | None = None
) -> Verdict:
    """Judge the report's measurement, which the caller has found to be fresh."""
    budget, limits, measurement = spec.budget, Limits.of(spec), report.measurement
    tax, slowdown = cpu_tax(measurement), target_slowdown(measurement)
    if tax is None:
        return Verdict(
            "Unknown",
            BudgetReason.NOT_CALIBRATED,
            f"{node} could not measure what a timer interrupt costs, so its CPU tax is unknown "
            f"(budget {budget.max_cpu_tax}).",
        )
    rate_hz = measurement.frequency_hz or report.frequency_hz
    where, rate = f" on {node}", kinds.at_rates(measurement, rate_hz)
    figures = [("CPU tax", tax, limits.max_cpu_tax, budget.max_cpu_tax)]
    if slowdown is not None:
        limit = budget.max_target_slowdown
        figures.append(("Target slowdown", slowdown, limits.max_target_slowdown, limit))
    reason = limits.cost_breach(tax, slowdown)
    if reason == Cause.TARGET_SLOWDOWN:
        figures.reverse()
    words = []
    for noun, share, allowed, limit in figures:
        relation = "over" if share > allowed else "within"
        words.append(
            f"{noun}{where} is {beside(share, allowed)}{rate}, {relation} the budget of {limit}."
        )
        where = rate = ""
    if not reason:
        return Verdict("False", BudgetReason.WITHIN_BUDGET, " ".join(words))
    words.append(_advice(spec, measurement, measured_rate(spec, report), reason, caps))
    lowered = (kind.lowered_to(report) for kind in kinds.KINDS.values())
    words += [f"The agent has since gone down to {each}." for each in lowered if each]
    return Verdict("True", reason, " ".join(words))


def suspended_over_budget(
    node: str, spec: PolicySpec, breach: Breach, caps: Caps | None = None
) -> Verdict:
    """A suspended policy costs next to nothing, so it is judged by what it was suspended for."""
    words = f"{describe_breach(node, breach)}, so the policy is suspended there."
    measurement = breach.measurement
    if Limits.of(spec).cost_breach(cpu_tax(measurement), target_slowdown(measurement)):
        rate_hz = measurement.frequency_hz or spec.sampling.frequency_hz
        words += f" {_advice(spec, measurement, rate_hz, breach.reason, caps)}"
    return Verdict("True", breach.reason or State.BUDGET_SUSPENDED.value, words)


def _advice(
    spec: PolicySpec, measurement: Measurement, rate_hz: int, reason: str, caps: Caps | None
) -> str:
    cost = measurement.cost
    parts = {
        "timer interrupts": cost.interrupt_ns,
        "the BPF programs": cost.bpf_ns,
        "the agent": cost.agent_work_ns + cost.agent_fixed_ns,
    }
    if reason == Cause.TARGET_SLOWDOWN:  # The agent's own time is no part of that.
        del parts["the agent"]
    name = max(parts, key=parts.__getitem__)
    share = format_percent(parts[name] / measurement.capacity_ns)
    fit = kinds.costliest(measurement).would_fit(spec, measurement, rate_hz, caps)
    return f"The largest part is {name} ({share} of the node). {fit}"
