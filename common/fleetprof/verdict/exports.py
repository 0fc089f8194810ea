"""ExportFailed on one node. An agent with no destination says nothing, and gets no condition."""

from fleetprof.api import agent_pb2
from fleetprof.api.reasons import BudgetReason, ExportReason
from fleetprof.verdict.conditions import Verdict, sentence

_BY_SEVERITY = (ExportReason.CATCHING_UP, ExportReason.NOT_YET_ACCEPTED, ExportReason.RETRYING)


def severity(reason: str) -> int:
    """Of a reason that is no failure. It is 0 where nothing is waiting."""
    return _BY_SEVERITY.index(reason) + 1 if reason in _BY_SEVERITY else 0


def export_failed(node: str, export: agent_pb2.Export, is_current: bool) -> Verdict:
    """The agent's message lacks its subject, which is the node."""
    if not is_current:
        return Verdict(
            "Unknown", BudgetReason.MEASUREMENT_STALE, f"{node} has not reported on export lately."
        )
    message = sentence(f"{node} {export.message}")
    return Verdict("True" if export.failed else "False", export.reason, message)
