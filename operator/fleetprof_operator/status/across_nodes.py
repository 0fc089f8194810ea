"""OverBudget, SamplesDropped, Throttled and ExportFailed for a policy, from those of its nodes.

True beats Unknown beats False. The worst node's verdict stands for the policy, with a few words on
the others. `previous` is this generation's stored condition of the same type.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause, State, in_force
from fleetprof.api.reasons import BudgetReason, ReadyReason
from fleetprof.api.status import Condition
from fleetprof.api.units import format_percent
from fleetprof.base.listing import some
from fleetprof.verdict.conditions import (
    EXPORT_FAILED,
    OVER_BUDGET,
    SAMPLES_DROPPED,
    THROTTLED,
    Verdict,
    counted,
)
from fleetprof.verdict.exports import severity
from fleetprof.verdict.kinds.off_cpu import share_of_blocks
from fleetprof_operator.status.node_state import NodeState
from fleetprof_operator.status.readiness import OnNode


class BudgetCondition(NamedTuple):
    type: str
    noun: str
    limit: Callable[[PolicySpec], str]
    figure: Callable[[NodeState], float | None]
    breached: Callable[[NodeState], bool | None]


BUDGETS = (
    BudgetCondition(
        OVER_BUDGET,
        "CPU tax",
        attrgetter("budget.max_cpu_tax"),
        attrgetter("judged"),
        attrgetter("over_budget"),
    ),
    BudgetCondition(
        SAMPLES_DROPPED,
        "drop rate",
        attrgetter("budget.max_drop_rate"),
        attrgetter("drop_rate"),
        attrgetter("dropping"),
    ),
)


def over_budget(
    budget: BudgetCondition,
    spec: PolicySpec,
    states: Sequence[NodeState],
    previous: Condition | None,
    on_node: OnNode,
) -> Verdict:
    if not states:
        words = f"No node matches, so there is no {budget.noun} (budget {budget.limit(spec)})."
        return Verdict("Unknown", ReadyReason.NO_NODES, words)
    unknown = [each for each in states if budget.breached(each) is None]
    known = [each for each in states if budget.breached(each) is not None]
    known.sort(key=lambda each: -(budget.figure(each) or 0))

    def with_figure(state: NodeState) -> str:
        if (figure := budget.figure(state)) is None:
            return state.node
        slowed = budget.type == OVER_BUDGET and state.breach == Cause.TARGET_SLOWDOWN
        return f"{state.node} ({'slowdown ' if slowed else ''}{format_percent(figure)})"

    if breached := [each for each in known if budget.breached(each)]:
        if budget.type == OVER_BUDGET:
            # A tax and a slowdown don't compare. The tax comes first, as it does on one node.
            breached.sort(key=lambda each: (each.breach != Cause.CPU_TAX, each.breach))
        others = _naming("Also over: {}.", breached[1:], with_figure)
        share = _share("Over budget", breached, states)
        return _worded(on_node(breached[0], budget.type), others, before=share)

    if lacking := _blocking(unknown, bool(known), previous):
        # A measurement that has gone stale is named before one that is yet to come.
        first = max(lacking, key=lambda each: (each.stale, each.drop_rate is not None))
        return _worded(
            on_node(first, budget.type)._replace(status="Unknown"),
            _naming("It is also unknown on {}.", [each for each in unknown if each is not first]),
            _naming("The highest that is known is on {}.", known[:1], with_figure),
        )

    return _worded(
        on_node(known[0], budget.type),
        f"That is the highest of {counted(len(known), 'node')}." if len(known) > 1 else "",
        _naming("Just joined, and not measured yet: {}.", unknown, limit=3),
    )


def throttled(states: Sequence[NodeState], previous: Condition | None, on_node: OnNode) -> Verdict:
    if not states:
        return Verdict("Unknown", ReadyReason.NO_NODES, "No node matches.")
    if held := sorted((each for each in states if each.throttled), key=_most_throttled):
        others, share = (
            _naming("Also on {}.", held[1:], _with_rate),
            _share("Throttled", held, states),
        )
        return _worded(on_node(held[0], THROTTLED), others, before=share)
    unknown = [each for each in states if each.throttled is None]
    known = len(states) - len(unknown)
    if lacking := _blocking(unknown, bool(known), previous):
        return _worded(on_node(lacking[0], THROTTLED), _naming("Likewise {}.", lacking[1:]))
    words = f"Not throttled on {counted(known, 'node')}."
    return Verdict("False", BudgetReason.NOT_THROTTLED, words)


def export_failed(
    states: Sequence[NodeState], stored: Condition | None, on_node: OnNode
) -> Verdict | None:
    """None where no agent has a destination. `stored` may be of an earlier generation."""
    told = [each for each in states if each.export]
    if not told:
        # After an edit or a restart, until the first report, the condition must not vanish.
        if stored and states and not any(in_force(each.state) for each in states):
            words = "No node has reported on export yet."
            return Verdict("Unknown", BudgetReason.NOT_MEASURED, words)
        return None
    # By reason, so that the policy's stays put while nodes come and go.
    failed = sorted((each for each in told if each.export_failed), key=lambda each: each.export)
    most_severe = max(severity(each.export) for each in told)
    worst = (
        failed
        or [each for each in told if each.export_failed is None]
        or [each for each in told if severity(each.export) == most_severe]
    )
    others, share = _naming("Likewise {}.", worst[1:]), _share("Export failed", failed, states)
    return _worded(on_node(worst[0], EXPORT_FAILED), others, before=share)


def _blocking(
    unknown: Sequence[NodeState], any_known: bool, previous: Condition | None
) -> list[NodeState]:
    """A node that has just joined doesn't unsettle a verdict that the others support."""
    settled = any_known and previous is not None and previous.status != "Unknown"
    return [each for each in unknown if not (settled and each.joining)]


def _worded(worst: Verdict, *after: str, before: str = "") -> Verdict:
    return worst._replace(message=" ".join(filter(None, (before, worst.message, *after))))


def _share(what: str, bad: Sequence[NodeState], states: Sequence[NodeState]) -> str:
    return f"{what} on {len(bad)} of {len(states)} nodes." if bad and len(states) > 1 else ""


def _naming(
    sentence: str,
    states: Sequence[NodeState],
    show: Callable[[NodeState], str] = attrgetter("node"),
    limit: int = 2,
) -> str:
    return sentence.format(some(states, limit, show=show)) if states else ""


def _most_throttled(state: NodeState) -> tuple[bool, bool, str, int]:
    """By reason before rate, so that the policy's reason stays put while the rates move."""
    reason = state.throttle_reason
    lesser = reason != State.BUDGET_SUSPENDED, reason != BudgetReason.NO_RATE_FITS
    return *lesser, reason, state.frequency_hz


def _with_rate(state: NodeState) -> str:
    if state.throttle_reason == State.BUDGET_SUSPENDED:
        return f"{state.node} (suspended)"
    rate = share_of_blocks(state.one_in) if state.one_in > 1 else f"{state.frequency_hz} Hz"
    return f"{state.node} ({rate})"
