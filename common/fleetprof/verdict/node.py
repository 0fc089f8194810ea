"""One policy on one node: its figures, and Ready, OverBudget, SamplesDropped and Throttled."""

from datetime import datetime

from fleetprof.api import agent_pb2
from fleetprof.api.caps import Caps
from fleetprof.api.describe import describe_target
from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State, in_force
from fleetprof.api.reasons import BudgetReason, NoticeReason, ReadyReason
from fleetprof.api.status import NodeEntry
from fleetprof.api.units import format_percent
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.verdict import cost, exports, remedies, throttling
from fleetprof.verdict.conditions import (
    EXPORT_FAILED,
    OVER_BUDGET,
    READY,
    SAMPLES_DROPPED,
    THROTTLED,
    Verdict,
    beside,
    sentence,
    stamp,
)
from fleetprof.verdict.figures import (
    FRESH_INTERVALS,
    Limits,
    cpu_tax,
    ledger_of,
    microcores_of,
    target_slowdown,
)
from fleetprof.verdict.idle import why_empty
from fleetprof.verdict.kinds import kinds_of
from fleetprof.verdict.quality import quality_of

_MAX_NOTICES = 4


def node_entry(
    node_name: str,
    spec: PolicySpec,
    generation: int,
    report: agent_pb2.PolicyReport | None,
    age_s: float,
    now: datetime,
    previous: NodeEntry | None = None,
    *,
    ready: Verdict | None = None,
    host: agent_pb2.Host | None = None,
    caps: Caps | None = None,
) -> NodeEntry:
    """Judge a report that was received `age_s` ago.

    `ready` replaces that verdict, for a caller that knows more than the report: the agent is gone.
    `host` lets the messages give the node's ceiling, and a value for --max-map-memory.
    `caps` are those on a tenant's policy, and keep the remedies to what they allow.
    """
    if report is not None and report.generation != generation:
        report = None  # It describes other settings, and says nothing of these.
    host, limits = host or agent_pb2.Host(), Limits.of(spec)
    verdicts = {READY: ready or _ready(node_name, spec, generation, report)}
    entry: dict[str, object] = {}
    if report is not None:
        entry.update(
            frequency_hz=report.frequency_hz or None,
            stack_depth=report.stack_depth or None,
            targets=report.targets,
        )

    if report is None or not report.HasField("measurement"):
        verdicts |= _unknown(
            spec, BudgetReason.NOT_MEASURED, f"{node_name} has not measured a whole interval"
        )
    elif not limits.is_fresh(age_s + report.measurement.age_s):
        why = (
            f"{node_name} has no measurement from the last {FRESH_INTERVALS} intervals "
            f"of {spec.collection.interval}"
        )
        verdicts |= _unknown(spec, BudgetReason.MEASUREMENT_STALE, why)
    else:
        measurement = report.measurement
        tax, slowdown = cpu_tax(measurement), target_slowdown(measurement)
        entry.update(
            cpu_tax=None if tax is None else format_percent(tax),
            target_slowdown=None if slowdown is None else format_percent(slowdown),
            microcores=microcores_of(measurement),
            drop_rate=format_percent(ledger_of(measurement).drop_rate),
            quality=quality_of(measurement),
        )
        for kind in kinds_of(spec):
            entry |= kind.status_fields(report)
        verdicts[OVER_BUDGET] = cost.over_budget(node_name, spec, report, caps)
        verdicts[SAMPLES_DROPPED] = _samples_dropped(node_name, spec, report, host.map_bytes, caps)
        is_profiling = not ready and report.state == State.PROFILING
        if is_profiling and (why := why_empty(spec, report, caps=caps)):
            verdicts[READY] = verdicts[READY]._replace(message=f"{verdicts[READY].message} {why}")

    verdicts[THROTTLED] = throttling.throttled(node_name, spec, report, age_s, host.max_tax, caps)
    if report is not None and verdicts[THROTTLED].reason == State.BUDGET_SUSPENDED:
        breach = report.restraint.suspended_for
        verdicts[OVER_BUDGET] = cost.suspended_over_budget(node_name, spec, breach, caps)
    if report is not None and report.HasField("export"):
        is_current = throttling.is_current(limits, report, age_s)
        verdicts[EXPORT_FAILED] = exports.export_failed(node_name, report.export, is_current)

    conditions = stamp(verdicts, generation, now, previous.conditions if previous else ())
    return NodeEntry.model_validate({"name": node_name, "conditions": conditions, **entry})


def activity(spec: PolicySpec, state: str, where: str, frequency_hz: int, stack_depth: int) -> str:
    """What a policy that is in force is doing, in words."""
    target = describe_target(spec)
    if state == State.SUSPENDED:
        return f"Suspended {where}: not profiling {target} while spec.suspend is true."
    if state == State.EXPIRED:
        return f"Expired {where}: spec.duration ({spec.duration}) for profiling {target} ran out."
    if state == State.BUDGET_SUSPENDED:
        return f"Suspended for its budget {where}: not profiling {target} until the spec changes."
    if state == State.NO_TARGETS:
        return f"Zero targets {where}: nothing matches {target}."
    kernel = "with" if spec.sampling.kernel_stacks else "without"
    return (
        f"Profiling {target} {where} {manner(spec, frequency_hz)}, up to {stack_depth} user "
        f"frames, {kernel} kernel stacks."
    )


def manner(spec: PolicySpec, frequency_hz: int) -> str:
    return " and ".join(kind.setting(spec, frequency_hz) for kind in kinds_of(spec))


def notices_of(report: agent_pb2.PolicyReport) -> str:
    words = [sentence(notice.message) for notice in report.notices[:_MAX_NOTICES]]
    if len(report.notices) > _MAX_NOTICES:
        words.append(f"And {len(report.notices) - _MAX_NOTICES} more.")
    return " ".join(words)


def _ready(
    node: str, spec: PolicySpec, generation: int, report: agent_pb2.PolicyReport | None
) -> Verdict:
    if report is not None and report.state == State.FAILED:
        reason = report.notices[0].reason if report.notices else ""
        cause = notices_of(report) or "the agent gave no cause; see its log."
        return Verdict("False", reason or State.FAILED.value, f"Failed on {node}: {cause}")
    if report is None or not in_force(report.state):
        return Verdict(
            "False",
            ReadyReason.PROGRESSING,
            f"Generation {generation} is not in force on {node} yet.",
        )
    words = activity(
        spec,
        report.state,
        f"on {node}",
        report.frequency_hz or spec.sampling.frequency_hz,
        report.stack_depth or spec.sampling.stack_depth,
    )
    slowed = report.state == State.PROFILING and report.HasField("restraint")
    return Verdict(
        "True", THROTTLED if slowed else report.state, f"{words} {notices_of(report)}".rstrip()
    )


def _unknown(spec: PolicySpec, reason: str, why: str) -> dict[str, Verdict]:
    tax = f"{why}, so its CPU tax is unknown (budget {spec.budget.max_cpu_tax})."
    drops = f"{why}, so its drop rate is unknown (budget {spec.budget.max_drop_rate})."
    return {
        OVER_BUDGET: Verdict("Unknown", reason, tax),
        SAMPLES_DROPPED: Verdict("Unknown", reason, drops),
    }


def _samples_dropped(
    node: str, spec: PolicySpec, report: agent_pb2.PolicyReport, map_bytes: int, caps: Caps | None
) -> Verdict:
    budget = spec.budget.max_drop_rate
    ledger, kinds = ledger_of(report.measurement), kinds_of(spec)
    nouns = " and ".join(kind.type.events for kind in ProfileKind if kind in spec.profiles)
    figure = (
        f"Drop rate on {node} is {beside(ledger.drop_rate, spec.budget.max_drop_rate_share)} "
        f"({ledger.dropped} of {ledger.recorded + ledger.dropped} {nouns})"
    )
    if not Limits.of(spec).dropping(ledger.drop_rate):
        return Verdict(
            "False", BudgetReason.WITHIN_BUDGET, f"{figure}, within the budget of {budget}."
        )
    if (cause := remedies.drop_cause(ledger)) == BudgetReason.UNWRITTEN:
        why = (n.message for n in report.notices if n.reason == NoticeReason.PROFILE_NOT_WRITTEN)
        remedy = next(why, "The disk takes profiles again.")
    else:
        worst = max(kinds, key=lambda kind: kind.ledger(report.measurement).dropped)
        remedy = worst.drop_remedy(spec, report, map_bytes, caps)
    counts = remedies.drop_counts(spec, ledger)
    return Verdict("True", cause, f"{figure}, over the budget of {budget}: {counts}. {remedy}")
