"""When a status is worth writing: a verdict changed, a figure moved, or the heartbeat is due.

The comparison is always with what was last written, so a slow drift adds up to a write.

A figure has moved when it leaves or reaches zero, or differs from the written one by a quarter and
by a floor. So the figures in status can lag by that much.
"""

import zlib
from collections.abc import Iterable
from enum import StrEnum
from operator import attrgetter

from fleetprof.api import protocol
from fleetprof.api.status import MAX_STATUS_NODES, Condition, NodeEntry, PolicyStatus, Summary
from fleetprof.api.units import share_in
from fleetprof.verdict.conditions import CAPPED, OVER_BUDGET, READY, SAMPLES_DROPPED, is_true
from fleetprof.verdict.quality import STEADY_SAMPLES, Shares
from fleetprof_operator.status.node_status import NodeDigest

HEARTBEAT_S = 300.0
_JITTER = 0.2
_MOVE = 0.25
"""A figure has moved once it differs by this share of its written value, and by a floor."""
_TAX_FLOOR = 0.0002
_SLOWDOWN_FLOOR = 0.005
_DROP_RATE_FLOOR = 0.001
_QUALITY_MOVE = 0.2

# Any change in these fields counts.
_policy_facts = attrgetter("observed_generation", "expires_at", "granted")
_summary_facts = attrgetter("matched_nodes", "profiling_nodes", "frequency_hz", "unmeasured_nodes")
_node_facts = attrgetter(
    *("phase", "state", "frequency_hz", "one_in", "stack_depth", "notices"),
    *("over_budget", "breach", "dropping", "throttle_reason", "throttled", "export"),
)


class WriteCause(StrEnum):
    VERDICT = "verdict"
    FIGURE = "figure"
    HEARTBEAT = "heartbeat"


def heartbeat_after(heartbeat_s: float, seed: str) -> float:
    """Up to a fifth early, so that objects written together drift apart."""
    return heartbeat_s * (1 - _JITTER * zlib.crc32(seed.encode()) / 2**32)


def policy_change(old: PolicyStatus, new: PolicyStatus, heartbeat_s: float) -> WriteCause | None:
    is_same = _verdicts(old.conditions) == _verdicts(new.conditions)
    if not is_same or _policy_facts(old) != _policy_facts(new):
        return WriteCause.VERDICT
    if (
        _messages(old.conditions) != _messages(new.conditions)
        or _summary_moved(old.summary or Summary(), new.summary or Summary())
        or _entries_moved(old, new)
        or _is_new_breach(old, new, heartbeat_s)
    ):
        return WriteCause.FIGURE
    if old.measured_at is None or new.measured_at is None:
        return None if old.measured_at == new.measured_at else WriteCause.HEARTBEAT
    # Either way round, since the clock may have been set back.
    elapsed_s = abs(new.measured_at.timestamp() - old.measured_at.timestamp())
    return WriteCause.HEARTBEAT if elapsed_s >= heartbeat_s else None


def node_change(old: NodeDigest, new: NodeDigest) -> WriteCause | None:
    is_same = (old.node_uid, old.host) == (new.node_uid, new.host)
    if not is_same or old.node_states.keys() != new.node_states.keys():
        return WriteCause.VERDICT
    pairs = [(node_state, new.node_states[key]) for key, node_state in old.node_states.items()]
    if any(_node_facts(before) != _node_facts(after) for before, after in pairs):
        return WriteCause.VERDICT
    if _moved(old.total_tax, new.total_tax, _TAX_FLOOR) or any(
        _moved(before.tax, after.tax, _TAX_FLOOR)
        or _moved(before.drop_rate, after.drop_rate, _DROP_RATE_FLOOR)
        or _moved(before.targets, after.targets)
        or _slowdown_moved(before.slowdown, after.slowdown)
        or before.idle != after.idle
        or _quality_moved(before.quality, after.quality)
        for before, after in pairs
    ):
        return WriteCause.FIGURE
    return None


def _is_new_breach(old: PolicyStatus, new: PolicyStatus, heartbeat_s: float) -> bool:
    """A breach that goes on, or keeps coming back, has a later time with every interval.

    That waits for the next write. Only one that no condition shows, after a lull, is worth its own.
    """
    before, after = old.last_breach, new.last_breach
    if before is None or after is None:
        return before != after
    shown_by = SAMPLES_DROPPED if after.reason == protocol.Cause.DROP_RATE else OVER_BUDGET
    lull_s = (after.time - before.time).total_seconds()
    return lull_s >= heartbeat_s and not is_true(new.conditions, shown_by)


def _slowdown_moved(old: float | None, new: float | None) -> bool:
    """A slowdown comes and goes as the targets run and rest, which is no change."""
    return bool(old and new) and _moved(old, new, _SLOWDOWN_FLOOR)


def _moved(old: float | None, new: float | None, floor: float = 0) -> bool:
    if not old or not new:
        return old != new
    return abs(new - old) > max(_MOVE * old, floor)


def _quality_moved(old: Shares | None, new: Shares | None) -> bool:
    """Like a slowdown, it comes and goes as the targets run and rest."""
    return any(abs(a - b) > _QUALITY_MOVE for a, b in zip(old or (), new or (), strict=False))


def _shares(entry: NodeEntry) -> Shares | None:
    quality, samples = entry.quality, entry.samples
    if not (quality and samples and samples.recorded >= STEADY_SAMPLES):
        return None
    return Shares(share_in(quality.complete) or 0, share_in(quality.named) or 0)


def _percent_moved(old: str | None, new: str | None, floor: float) -> bool:
    return _moved(share_in(old), share_in(new), floor)


def _verdicts(conditions: Iterable[Condition]) -> set[tuple[str, str, str]]:
    return {(condition.type, condition.status, condition.reason) for condition in conditions}


def _messages(conditions: Iterable[Condition]) -> dict[str, str]:
    """Those that hold no figures, so that any change in them counts."""
    return {each.type: each.message for each in conditions if each.type in (READY, CAPPED)}


def _summary_moved(old: Summary, new: Summary) -> bool:
    return (
        _summary_facts(old) != _summary_facts(new)
        or _count_moved(old.over_budget_nodes, new.over_budget_nodes)
        or _count_moved(old.throttled_nodes, new.throttled_nodes)
        or _count_moved(old.dropping_nodes, new.dropping_nodes)
        or _moved(old.targets, new.targets)
        or _percent_moved(old.worst_cpu_tax, new.worst_cpu_tax, _TAX_FLOOR)
        or _percent_moved(old.worst_drop_rate, new.worst_drop_rate, _DROP_RATE_FLOOR)
    )


def _count_moved(old: int, new: int) -> bool:
    """Where hundreds of nodes are near a budget, some cross it with every interval."""
    return old != new if min(old, new) <= MAX_STATUS_NODES else _moved(old, new)


def _entries_moved(old: PolicyStatus, new: PolicyStatus) -> bool:
    before = {entry.name: entry for entry in old.nodes}
    # In a larger fleet, noise decides which healthy nodes are the worst twenty.
    everyone_listed = new.summary is not None and new.summary.matched_nodes == len(new.nodes)
    all_trouble_listed = bool(new.nodes) and not _in_trouble(new.nodes[-1])
    for entry in new.nodes:
        if entry.name in before:
            if _entry_moved(before[entry.name], entry):
                return True
        elif everyone_listed or (all_trouble_listed and _in_trouble(entry)):
            return True
    return False


def _in_trouble(entry: NodeEntry) -> bool:
    return any(
        condition.status != ("True" if condition.type == READY else "False")
        for condition in entry.conditions
    )


def _entry_moved(old: NodeEntry, new: NodeEntry) -> bool:
    return (
        _verdicts(old.conditions) != _verdicts(new.conditions)
        or (old.frequency_hz, old.stack_depth) != (new.frequency_hz, new.stack_depth)
        or (old.off_cpu and old.off_cpu.one_in) != (new.off_cpu and new.off_cpu.one_in)
        or (
            bool(old.target_slowdown and new.target_slowdown)
            and _percent_moved(old.target_slowdown, new.target_slowdown, _SLOWDOWN_FLOOR)
        )
        or _moved(old.targets, new.targets)
        or _percent_moved(old.cpu_tax, new.cpu_tax, _TAX_FLOOR)
        or _percent_moved(old.drop_rate, new.drop_rate, _DROP_RATE_FLOOR)
        or _quality_moved(_shares(old), _shares(new))
    )
