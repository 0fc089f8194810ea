"""The Events that tell of a changed verdict."""

from datetime import datetime
from typing import Any, NamedTuple

from fleetprof.api.names import API_VERSION
from fleetprof.api.protocol import State
from fleetprof.api.reasons import BudgetReason, EventReason, ReadyReason, SpecReason
from fleetprof.api.status import Condition, PolicyStatus, format_time
from fleetprof.daemon.bucket import Buckets
from fleetprof.verdict.conditions import (
    ALIASING_RISK,
    BUDGET_CONDITIONS,
    CAPPED,
    EXPORT_FAILED,
    OVER_BUDGET,
    READY,
    SAMPLES_DROPPED,
    THROTTLED,
    find,
)
from fleetprof_operator.state.resources import NEVER_RAN, Policy

NAMESPACE = "default"
"""Where Kubernetes keeps the Events of cluster-scoped objects."""
COMPONENT = "fleetprof-operator"

_CLEARED = {
    OVER_BUDGET: EventReason.TAX_WITHIN_BUDGET,
    SAMPLES_DROPPED: EventReason.DROPS_WITHIN_BUDGET,
    THROTTLED: EventReason.THROTTLE_LIFTED,
    EXPORT_FAILED: EventReason.EXPORT_RECOVERED,
}
_LOST = {OVER_BUDGET: EventReason.TAX_UNKNOWN, SAMPLES_DROPPED: EventReason.DROPS_UNKNOWN}
_NOT_YET_KNOWN = (BudgetReason.NOT_MEASURED, ReadyReason.NO_NODES, *NEVER_RAN)
_MAX_MESSAGE_BYTES = 1024
_MAX_NAME_PREFIX = 200
_BURST = 25
_REFILL_S = 60.0
_MAX_OWNERS = 4096


class Event(NamedTuple):
    type: str
    reason: str
    message: str


def events_between(old: PolicyStatus, new: PolicyStatus) -> list[Event]:
    """The steps that follow every edit, Progressing and NotMeasured, get none."""
    events = (_event(find(old.conditions, each.type), each) for each in new.conditions)
    return list(filter(None, events))


def _event(old: Condition | None, new: Condition) -> Event | None:
    if old and (old.status, old.reason) == (new.status, new.reason):
        return None
    if new.type == READY:
        # Throttled has Events of its own, which Ready's would repeat.
        lifted = old and old.reason == THROTTLED and new.reason == State.PROFILING
        if lifted or new.reason in (ReadyReason.PROGRESSING, THROTTLED, State.BUDGET_SUSPENDED):
            return None
        return Event("Normal" if new.status == "True" else "Warning", new.reason, new.message)
    if new.type == CAPPED:
        return Event("Warning", CAPPED, new.message) if new.reason == SpecReason.ABOVE_CAP else None
    if new.status == "True" and new.type in (*_CLEARED, ALIASING_RISK):
        suspended = new.type == THROTTLED and new.reason == State.BUDGET_SUSPENDED
        return Event("Warning", new.reason if suspended else new.type, new.message)
    is_budget, was_true = new.type in BUDGET_CONDITIONS, old and old.status == "True"
    if new.status == "False" and new.type in _CLEARED and (is_budget or was_true):
        return Event("Normal", _CLEARED[new.type], new.message)
    if is_budget and new.reason not in _NOT_YET_KNOWN:
        return Event("Warning", _LOST[new.type], new.message)
    return None


def event_body(policy: Policy, event: Event, now: datetime, suffix: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": f"{policy.name[:_MAX_NAME_PREFIX].rstrip('.-')}.{suffix}"},
        "involvedObject": {
            "apiVersion": API_VERSION,
            "kind": policy.kind,
            **({"namespace": policy.namespace} if policy.namespace else {}),
            "name": policy.name,
            "uid": policy.uid,
        },
        "type": event.type,
        "reason": event.reason,
        "message": event.message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore"),
        "source": {"component": COMPONENT},
        "reportingComponent": COMPONENT,
        "firstTimestamp": format_time(now),
        "lastTimestamp": format_time(now),
        "count": 1,
    }


def event_limits() -> Buckets:
    """For each owner, so that a tax that hovers at its budget doesn't fill etcd with Events."""
    return Buckets(1 / _REFILL_S, _BURST, _MAX_OWNERS)
