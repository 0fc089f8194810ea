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
}
_LOST = {OVER_BUDGET: EventReason.TAX_UNKNOWN, SAMPLES_DROPPED: EventReason.DROPS_UNKNOWN}
_THROTTLED_REASONS = (THROTTLED, State.BUDGET_SUSPENDED)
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
    events = []
    for condition in new.conditions:
        before = find(old.conditions, condition.type)
        if not _has_changed(before, condition):
            continue
        if condition.type == THROTTLED:
            if condition.status == "True":
                suspended = condition.reason == State.BUDGET_SUSPENDED
                reason = condition.reason if suspended else THROTTLED
                events.append(Event("Warning", reason, condition.message))
            elif condition.status == "False" and before and before.status == "True":
                events.append(Event("Normal", EventReason.THROTTLE_LIFTED, condition.message))
        elif condition.type == EXPORT_FAILED:
            if condition.status == "True":
                events.append(Event("Warning", EXPORT_FAILED, condition.message))
            elif condition.status == "False" and before and before.status == "True":
                events.append(Event("Normal", EventReason.EXPORT_RECOVERED, condition.message))
        elif condition.type == ALIASING_RISK and condition.status == "True":
            events.append(Event("Warning", ALIASING_RISK, condition.message))
        elif condition.type == CAPPED and condition.reason == SpecReason.ABOVE_CAP:
            events.append(Event("Warning", CAPPED, condition.message))
        elif condition.type == READY and not _is_redundant(before, condition):
            type = "Normal" if condition.status == "True" else "Warning"
            events.append(Event(type, condition.reason, condition.message))
        elif condition.type in BUDGET_CONDITIONS:
            if condition.status == "True":
                events.append(Event("Warning", condition.type, condition.message))
            elif condition.status == "False":
                events.append(Event("Normal", _CLEARED[condition.type], condition.message))
            elif condition.reason not in (
                BudgetReason.NOT_MEASURED,
                ReadyReason.NO_NODES,
                *NEVER_RAN,
            ):
                events.append(Event("Warning", _LOST[condition.type], condition.message))
    return events


def _has_changed(old: Condition | None, new: Condition) -> bool:
    return old is None or (old.status, old.reason) != (new.status, new.reason)


def _is_redundant(old: Condition | None, ready: Condition) -> bool:
    """Throttled has Events of its own, which Ready's would repeat."""
    lifted = old is not None and old.reason == THROTTLED and ready.reason == State.PROFILING
    return lifted or ready.reason in (ReadyReason.PROGRESSING, *_THROTTLED_REASONS)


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
