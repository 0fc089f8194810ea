"""Keeps a policy's status under 32 KB, whatever the fleet's size, names and notices."""

import json
import re

from fleetprof.api.status import LastBreach, NodeEntry, PolicyStatus

MAX_STATUS_BYTES = 31_000
MAX_MESSAGE_BYTES = 2_000
_MAX_BREACH_TEXT_BYTES = 600
_POINTER = "See this node's ProfilingNode."
_ESCAPED_BY_GO = re.compile("[<>&]")


def stored_size(value: object) -> int:
    """No less than the API server's JSON takes, which writes `<` as six bytes."""
    text = json.dumps(value, separators=(",", ":"))
    return len(text) + 5 * len(_ESCAPED_BY_GO.findall(text))


def fit(status: PolicyStatus) -> PolicyStatus:
    """Shorten the entries step by step, the least bad nodes' first, and only then leave any out."""
    conditions = tuple(
        condition.model_copy(update={"message": _clipped(condition.message, MAX_MESSAGE_BYTES)})
        for condition in status.conditions
    )
    breach = status.last_breach and _clipped_breach(status.last_breach)
    status = status.model_copy(update={"conditions": conditions, "last_breach": breach})
    excess = stored_size(status.to_api()) - MAX_STATUS_BYTES
    if excess <= 0:
        return status
    nodes = list(status.nodes)
    for shorten in (_without_culprits, _with_pointers, _without_breakdowns, _without_messages):
        for index in reversed(range(len(nodes))):
            if excess > 0:
                terse = shorten(nodes[index])
                excess -= stored_size(nodes[index].to_api()) - stored_size(terse.to_api())
                nodes[index] = terse
    while excess > 0 and nodes:
        excess -= stored_size(nodes.pop().to_api())
    return status.model_copy(update={"nodes": tuple(nodes)})


def _clipped(text: str, limit: int) -> str:
    if stored_size(text) <= limit:
        return text
    text = text[:limit]
    while stored_size(f"{text}...") > limit:
        text = text[: len(text) * 9 // 10]
    return f"{text}..."


def _clipped_breach(breach: LastBreach) -> LastBreach:
    """It may be the stored one, which anyone with the permission could have written."""
    texts = {name: getattr(breach, name) for name in ("node", "reason", "message")}
    return breach.model_copy(
        update={name: _clipped(text, _MAX_BREACH_TEXT_BYTES) for name, text in texts.items()}
    )


def _without_culprits(entry: NodeEntry) -> NodeEntry:
    quality = entry.quality and entry.quality.model_copy(update={"culprits": ()})
    return entry.model_copy(update={"quality": quality})


def _with_pointers(entry: NodeEntry) -> NodeEntry:
    return _with_message(entry, _POINTER)


def _without_breakdowns(entry: NodeEntry) -> NodeEntry:
    return entry.model_copy(update=dict.fromkeys(("microcores", "samples", "off_cpu", "quality")))


def _without_messages(entry: NodeEntry) -> NodeEntry:
    return _with_message(entry, "")


def _with_message(entry: NodeEntry, message: str) -> NodeEntry:
    conditions = tuple(
        condition.model_copy(update={"message": message}) for condition in entry.conditions
    )
    return entry.model_copy(update={"conditions": conditions})
