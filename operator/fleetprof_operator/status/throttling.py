"""Throttled for a policy. Across nodes, True beats Unknown beats False."""

from collections.abc import Sequence

from fleetprof.api.protocol import State
from fleetprof.api.reasons import BudgetReason, ReadyReason
from fleetprof.api.status import Condition
from fleetprof.base.listing import some
from fleetprof.verdict.conditions import THROTTLED, Verdict, counted
from fleetprof.verdict.kinds.off_cpu import share_of_blocks
from fleetprof_operator.status.budget_conditions import blocking_unknowns
from fleetprof_operator.status.node_state import NodeState
from fleetprof_operator.status.readiness import OnNode


def judge(node_states: Sequence[NodeState], previous: Condition | None, on_node: OnNode) -> Verdict:
    """`previous` is this generation's stored Throttled condition."""
    if not node_states:
        return Verdict("Unknown", ReadyReason.NO_NODES, "No node matches.")
    if held := sorted(
        (node_state for node_state in node_states if node_state.throttled), key=_severity
    ):
        worst = on_node(held[0], THROTTLED)
        words = [worst.message]
        if held[1:]:
            words.append(f"Also on {some(held[1:], 2, show=_with_rate)}.")
        if len(node_states) > 1:
            words.insert(0, f"Throttled on {len(held)} of {counted(len(node_states), 'node')}.")
        return worst._replace(message=" ".join(words))

    unknown = [node_state for node_state in node_states if node_state.throttled is None]
    known = len(node_states) - len(unknown)
    if lacking := blocking_unknowns(unknown, bool(known), previous):
        first = on_node(lacking[0], THROTTLED)
        others = some((node_state.node for node_state in lacking[1:]), 2)
        return first._replace(message=first.message + (f" Likewise {others}." if others else ""))
    return Verdict(
        "False", BudgetReason.NOT_THROTTLED, f"Not throttled on {counted(known, 'node')}."
    )


def _severity(node_state: NodeState) -> tuple[bool, bool, str, int]:
    """By reason before rate, so that the policy's reason stays put while the rates move."""
    reason = node_state.throttle_reason
    return (
        reason != State.BUDGET_SUSPENDED,
        reason != BudgetReason.NO_RATE_FITS,
        reason,
        node_state.frequency_hz,
    )


def _with_rate(node_state: NodeState) -> str:
    if node_state.throttle_reason == State.BUDGET_SUSPENDED:
        return f"{node_state.node} (suspended)"
    if node_state.one_in > 1:
        return f"{node_state.node} ({share_of_blocks(node_state.one_in)})"
    return f"{node_state.node} ({node_state.frequency_hz} Hz)"
