"""What a policy's ExportFailed says of one destination."""

import time

from fleetprof.api import agent_pb2
from fleetprof.verdict import exports
from fleetprof.verdict.conditions import counted
from fleetprof_agent.accounting.account import WINDOW_INTERVALS
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.export.answers import MISCONFIGURED, REMEDIES, Failure
from fleetprof_agent.export.sender import Sender

_RETRYING_SHOWN_AFTER_S = 15.0
"""Or each restart of a receiver would have the operator rewrite every node's status twice."""


def trouble_of(
    sender: Sender, order: AssignedPolicy, interval_s: float, behind_s: float, has_samples: bool
) -> agent_pb2.Export | None:
    policy, name = order.full_name, sender.destination.name
    life_s = sender.destination.retry_for_s
    is_waiting = bool(behind_s) or sender.holds(policy)
    if loss := sender.health.loss_of(policy, WINDOW_INTERVALS * interval_s, is_waiting):
        what = f"gave up {counted(loss.profiles, 'profile')} for the destination {name}"
        return _trouble(True, loss.failure.reason, what, loss.failure, order)
    if is_waiting and (outage := sender.health.outage):
        failure, lasted_s = outage.failure, time.monotonic() - outage.since_s
        if failure.reason in MISCONFIGURED or lasted_s >= life_s:
            what = f"holds profiles back for the destination {name}"
            return _trouble(True, failure.reason, what, failure, order)
        if lasted_s >= _RETRYING_SHOWN_AFTER_S:
            what = f"is retrying the destination {name}"
            return _trouble(False, exports.RETRYING, what, failure, order)
    if has_samples and policy not in sender.health.accepted_policies:
        message = f"waits for the destination {name} to take a first profile."
        return agent_pb2.Export(reason=exports.NOT_YET_ACCEPTED, message=message)
    if behind_s > life_s + 2 * interval_s:
        message = f"is sending what the destination {name} lacks from its store."
        return agent_pb2.Export(reason=exports.CATCHING_UP, message=message)
    return None


def _trouble(
    failed: bool, reason: str, what: str, failure: Failure, order: AssignedPolicy
) -> agent_pb2.Export:
    if order.is_tenant:
        # A receiver's words can quote its address, or the labels of anyone's profile.
        message = f"{what} ({failure.reason}). The cluster's administrator can see why."
    else:
        message = f"{what} ({failure.detail}). {REMEDIES[failure.reason]}"
    return agent_pb2.Export(failed=failed, reason=reason, message=message)
