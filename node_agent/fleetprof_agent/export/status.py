"""What export says of itself: a policy's ExportFailed for one destination, and the metrics."""

import time
from collections.abc import Iterator, Mapping

from prometheus_client.core import Metric

from fleetprof.api import agent_pb2
from fleetprof.api.reasons import ExportReason
from fleetprof.daemon.metrics import MetricTable
from fleetprof.verdict.conditions import counted
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.export.failures import MISCONFIGURED, REMEDIES, Failure
from fleetprof_agent.export.sender import Sender

_RETRYING_SHOWN_AFTER_S = 15.0
"""Or each restart of a receiver would have the operator rewrite every node's status twice."""
_LOSS_SHOWN_FOR_INTERVALS = 6
"""As long as a verdict shows a drop."""
_METRICS = MetricTable(
    "fleetprof_agent_export_",
    {
        "accepted_profiles_total": ("Profiles that a destination has taken.",),
        "given_up_profiles_total": ("Profiles that will never reach it.",),
        "sent_bytes_total": ("The size of the requests that it took whole, as queued.",),
        "queue_bytes": ("Memory held by the requests that wait for it.",),
        "queue_limit_bytes": ("Its maxQueueSize.",),
        "behind_seconds": ("The age of the oldest stored profile that it lacks.",),
        "failures_total": ("Attempts that failed, whether or not they were retried.", "reason"),
    },
    labels=("destination",),
)


def trouble_of(
    sender: Sender, policy: AssignedPolicy, interval_s: float, behind_s: float, has_samples: bool
) -> agent_pb2.Export | None:
    full_name, name = policy.full_name, sender.destination.name
    life_s = sender.destination.retry_for_s
    is_waiting = bool(behind_s) or full_name in sender.backlog.policies
    if loss := sender.health.loss_of(full_name, _LOSS_SHOWN_FOR_INTERVALS * interval_s, is_waiting):
        what = f"gave up {counted(loss.profiles, 'profile')} for the destination {name}"
        return _trouble(True, loss.failure.reason, what, loss.failure, policy)
    if is_waiting and (outage := sender.health.outage):
        failure, lasted_s = outage.failure, time.monotonic() - outage.since_s
        if failure.reason in MISCONFIGURED or lasted_s >= life_s:
            what = f"holds profiles back for the destination {name}"
            return _trouble(True, failure.reason, what, failure, policy)
        if lasted_s >= _RETRYING_SHOWN_AFTER_S:
            what = f"is retrying the destination {name}"
            return _trouble(False, ExportReason.RETRYING, what, failure, policy)
    if has_samples and full_name not in sender.health.accepted_policies:
        message = f"waits for the destination {name} to take a first profile."
        return agent_pb2.Export(reason=ExportReason.NOT_YET_ACCEPTED, message=message)
    if behind_s > life_s + 2 * interval_s:
        message = f"is sending what the destination {name} lacks from its store."
        return agent_pb2.Export(reason=ExportReason.CATCHING_UP, message=message)
    return None


def _trouble(
    failed: bool, reason: str, what: str, failure: Failure, policy: AssignedPolicy
) -> agent_pb2.Export:
    if policy.is_tenant:
        # A receiver's words can quote its address, or the labels of anyone's profile.
        message = f"{what} ({failure.reason}). The cluster's administrator can see why."
    else:
        message = f"{what} ({failure.detail}). {REMEDIES[failure.reason]}"
    return agent_pb2.Export(failed=failed, reason=reason, message=message)


def metrics_of(behind_s: Mapping[Sender, float]) -> Iterator[Metric]:
    families = {name: _METRICS.family(name) for name in _METRICS.metrics}
    for sender in behind_s:
        health, destination = sender.health, sender.destination
        for name, value in (
            ("accepted_profiles_total", health.accepted),
            ("given_up_profiles_total", health.given_up),
            ("sent_bytes_total", health.sent_bytes),
            ("queue_bytes", sender.backlog.bytes),
            ("queue_limit_bytes", destination.max_queue_bytes),
            ("behind_seconds", behind_s[sender]),
        ):
            families[name].add_metric([destination.name], value)
        for reason, count in health.failures.items():
            families["failures_total"].add_metric([destination.name, reason], count)
    return iter(families.values())
