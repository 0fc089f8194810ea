"""Throttled for a policy. Across nodes, True beats Unknown beats False."""

from collections.abc import Sequence

from fleetprof.api.protocol import State
from fleetprof.api.status import Condition
from fleetprof.base.listing import some
from fleetprof.verdict.blocks import share_of_blocks
from fleetprof.verdict.conditions import THROTTLED, Verdict, counted
from fleetprof.verdict.restraint import NO_RATE_FITS, NOT_THROTTLED
from fleetprof_operator.status.budgets import unsettling
from fleetprof_operator.status.node_state import NodeState
from fleetprof_operator.status.readiness import NO_NODES, OnNode


def judge(standings: Sequence[NodeState], previous: Condition | None, on_node: OnNode) -> Verdict:
    """`previous` is this generation's stored Throttled condition."""
    if not standings:
        return Verdict("Unknown", NO_NODES, "No node matches.")
    if held := sorted((standing for standing in standings if standing.throttled), key=_severity):
        worst = on_node(held[0], THROTTLED)
        words = [worst.message]
        if held[1:]:
            words.append(f"Also on {some(held[1:], 2, show=_with_rate)}.")
        if len(standings) > 1:
            words.insert(0, f"Throttled on {len(held)} of {counted(len(standings), 'node')}.")
        return worst._replace(message=" ".join(words))

    unknown = [standing for standing in standings if standing.throttled is None]
    known = len(standings) - len(unknown)
    if lacking := unsettling(unknown, bool(known), previous):
        first = on_node(lacking[0], THROTTLED)
        others = some((standing.node for standing in lacking[1:]), 2)
        return first._replace(message=first.message + (f" Likewise {others}." if others else ""))
    return Verdict("False", NOT_THROTTLED, f"Not throttled on {counted(known, 'node')}.")


def _severity(standing: NodeState) -> tuple[bool, bool, str, int]:
    """By reason before rate, so that the policy's reason stays put while the rates move."""
    reason = standing.restraint
    return reason != State.BUDGET_SUSPENDED, reason != NO_RATE_FITS, reason, standing.frequency_hz


def _with_rate(standing: NodeState) -> str:
    if standing.restraint == State.BUDGET_SUSPENDED:
        return f"{standing.node} (suspended)"
    if standing.one_in > 1:
        return f"{standing.node} ({share_of_blocks(standing.one_in)})"
    return f"{standing.node} ({standing.frequency_hz} Hz)"
