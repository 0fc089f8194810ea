"""Conditions and reasons, from the docstrings that follow their declarations."""

import ast
import inspect
import itertools
from collections.abc import Iterator
from enum import StrEnum
from types import ModuleType

from fleetprof.api import profile_request, protocol, reasons, reply
from fleetprof.verdict import conditions
from fleetprof_agent.export import failures
from fleetprof_agent.unwind.stops import Stop
from fleetprof_client.overview.model import Verdict
from fleetprof_operator.channel import refusals
from tools.reference.markdown import code, table, text

SECTIONS: dict[str, list[type[StrEnum]]] = {
    "Ready": [reasons.ReadyReason, protocol.State],
    "Failures on a node": [reasons.FailureReason],
    "Notices": [reasons.NoticeReason],
    "Budgets": [protocol.Cause, reasons.BudgetReason, reasons.SpecReason],
    "Stack quality": [reasons.StackReason, Stop],
    "Export": [reasons.ExportReason, failures.Reason],
    "Missing from a fetch": [
        reply.Absence,
        protocol.GapReason,
        protocol.FetchFailure,
        reasons.AnswerReason,
    ],
    "Refusals": [profile_request.Denial, refusals.Reason],
    "Events": [reasons.EventReason],
    "Verdicts of `fleetprof status`": [Verdict],
}


def _docstrings(holder: type | ModuleType) -> dict[str, str]:
    """By the string that is assigned just before each. Python keeps none of them at run time."""
    body = ast.parse(inspect.getsource(holder)).body
    if isinstance(body[0], ast.ClassDef):
        body = body[0].body
    found = {}
    for pair in itertools.pairwise(body):
        match pair:
            case ast.Assign(value=ast.Constant(str(word))), ast.Expr(ast.Constant(str(meaning))):
                found[word] = meaning
    return found


def page() -> Iterator[str]:
    yield "# Conditions and reasons"
    yield "[Troubleshooting](../troubleshooting.md) says where to find them."
    yield "## Conditions"
    yield table(("type", "True when"), ((code(k), v) for k, v in _docstrings(conditions).items()))
    for title, enums in SECTIONS.items():
        yield f"## {title}"
        for enum in enums:
            meanings = _docstrings(enum)
            if enum is failures.Reason:
                meanings = {reason.value: remedy for reason, remedy in failures.REMEDIES.items()}
            yield text(enum.__doc__ or "")
            rows = ((code(member.value), meanings.get(member, "")) for member in enum)
            yield table(("reason", "meaning and remedy"), rows)
