"""ExportFailed for a policy. Across nodes, True beats Unknown beats False."""

from collections.abc import Sequence

from fleetprof.api.protocol import in_force
from fleetprof.api.reasons import BudgetReason
from fleetprof.api.status import Condition
from fleetprof.base.listing import some
from fleetprof.verdict.conditions import EXPORT_FAILED, Verdict, counted
from fleetprof.verdict.exports import severity
from fleetprof_operator.status.node_state import NodeState
from fleetprof_operator.status.readiness import OnNode


def judge(
    node_states: Sequence[NodeState], stored: Condition | None, on_node: OnNode
) -> Verdict | None:
    """None where no agent has a destination. `stored` may be of an earlier generation."""
    told = [node_state for node_state in node_states if node_state.export]
    if not told:
        # After an edit or a restart, until the first report, the condition must not vanish.
        is_awaited = (
            stored and node_states and not any(in_force(each.state) for each in node_states)
        )
        unknown = Verdict(
            "Unknown", BudgetReason.NOT_MEASURED, "No node has reported on export yet."
        )
        return unknown if is_awaited else None
    # By reason, so that the policy's stays put while nodes come and go.
    failed = sorted((each for each in told if each.export_failed), key=lambda each: each.export)
    most_severe = max(severity(each.export) for each in told)
    worst = (
        failed
        or [each for each in told if each.export_failed is None]
        or [each for each in told if severity(each.export) == most_severe]
    )
    verdict = on_node(worst[0], EXPORT_FAILED)
    words = [verdict.message]
    if worst[1:]:
        words.append(f"Likewise {some((each.node for each in worst[1:]), 2)}.")
    if failed and len(node_states) > 1:
        words.insert(0, f"Export failed on {len(failed)} of {counted(len(node_states), 'node')}.")
    return verdict._replace(message=" ".join(words))
