"""OverBudget and SamplesDropped for a policy. Across nodes, True beats Unknown beats False."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import Condition
from fleetprof.api.units import format_percent
from fleetprof.base.listing import some
from fleetprof.verdict.conditions import (
    OVER_BUDGET,
    SAMPLES_DROPPED,
    Verdict,
    counted,
)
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


def unreadable(budget: BudgetCondition) -> Verdict:
    return Verdict(
        "Unknown", ReadyReason.INVALID_SPEC, f"The {budget.noun} is unknown without a valid spec."
    )


def blocking_unknowns(
    unknown: Sequence[NodeState], any_known: bool, previous: Condition | None
) -> list[NodeState]:
    """A node that has just joined doesn't unsettle a verdict that the others support."""
    settled = any_known and previous is not None and previous.status != "Unknown"
    return [node_state for node_state in unknown if not (settled and node_state.joining)]


def judge(
    budget: BudgetCondition,
    spec: PolicySpec,
    node_states: Sequence[NodeState],
    previous: Condition | None,
    on_node: OnNode,
) -> Verdict:
    """`previous` is this generation's stored condition of the same type."""
    limit, nodes = budget.limit(spec), counted(len(node_states), "node")
    if not node_states:
        return Verdict(
            "Unknown",
            ReadyReason.NO_NODES,
            f"No node matches, so there is no {budget.noun} (budget {limit}).",
        )
    unknown = [node_state for node_state in node_states if budget.breached(node_state) is None]
    known = [node_state for node_state in node_states if budget.breached(node_state) is not None]
    known.sort(key=lambda node_state: -(budget.figure(node_state) or 0))

    def with_figure(node_state: NodeState) -> str:
        figure = budget.figure(node_state)
        if figure is None:
            return node_state.node
        slowed = budget.type == OVER_BUDGET and node_state.breach == Cause.TARGET_SLOWDOWN
        return f"{node_state.node} ({'slowdown ' if slowed else ''}{format_percent(figure)})"

    if breached := [node_state for node_state in known if budget.breached(node_state)]:
        if budget.type == OVER_BUDGET:
            # A tax and a slowdown don't compare. The tax comes first, as it does on one node.
            breached.sort(
                key=lambda node_state: (node_state.breach != Cause.CPU_TAX, node_state.breach)
            )
        worst = on_node(breached[0], budget.type)
        words = [worst.message]
        if len(breached) > 1:
            words.append(f"Also over: {some(breached[1:], 2, show=with_figure)}.")
        if len(node_states) > 1:
            words.insert(0, f"Over budget on {len(breached)} of {nodes}.")
        return worst._replace(message=" ".join(words))

    if lacking := blocking_unknowns(unknown, bool(known), previous):
        # A measurement that has gone stale is named before one that is yet to come.
        first = max(
            lacking, key=lambda node_state: (node_state.stale, node_state.drop_rate is not None)
        )
        verdict = on_node(first, budget.type)
        words = [verdict.message]
        if others := [node_state.node for node_state in unknown if node_state is not first]:
            words.append(f"It is also unknown on {some(others, 2)}.")
        if known:
            words.append(f"The highest that is known is on {with_figure(known[0])}.")
        return Verdict("Unknown", verdict.reason, " ".join(words))

    worst = on_node(known[0], budget.type)
    words = [worst.message]
    if len(known) > 1:
        words.append(f"That is the highest of {counted(len(known), 'node')}.")
    if unknown:
        joined = some(node_state.node for node_state in unknown)
        words.append(f"Just joined, and not measured yet: {joined}.")
    return worst._replace(message=" ".join(words))
