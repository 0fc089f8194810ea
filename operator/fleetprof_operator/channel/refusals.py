"""Why a peer is turned away, and the log and the count of that."""

import logging
from enum import StrEnum

import grpc

from fleetprof.daemon.address import Address
from fleetprof_operator.logs import RationedLog
from fleetprof_operator.metrics import Metrics

logger = logging.getLogger(__name__)


class Reason(StrEnum):
    """Why the operator refused an agent. It is logged as `refused an agent`."""

    NO_TOKEN = "no_token"
    """It sent none."""
    INVALID_TOKEN = "invalid_token"
    """The token is forged or expired, or its pod is gone."""
    WRONG_AUDIENCE = "wrong_audience"
    """The token is for something else, such as the API server itself."""
    WRONG_ACCOUNT = "wrong_account"
    """The token is not of `--agent-service-account`."""
    NO_NODE = "no_node"
    """The token is not bound to a pod on a node. Tokens name their node from Kubernetes 1.30."""
    WRONG_NODE = "wrong_node"
    """The agent, or its renewed token, names another node."""
    PROTOCOL = "protocol"
    """It did not start with a valid Hello, or a message could not be decoded."""
    OVERLOADED = "overloaded"
    """Its address has sent too many bad tokens, or too many peers are waiting."""
    REVIEW_FAILED = "review_failed"
    """The TokenReview could not be made. The log says why."""
    STANDBY = "standby"
    """This replica does not lead. That is routine."""


_CODES = {
    Reason.NO_TOKEN: grpc.StatusCode.UNAUTHENTICATED,
    Reason.INVALID_TOKEN: grpc.StatusCode.UNAUTHENTICATED,
    Reason.WRONG_AUDIENCE: grpc.StatusCode.UNAUTHENTICATED,
    Reason.WRONG_ACCOUNT: grpc.StatusCode.PERMISSION_DENIED,
    Reason.NO_NODE: grpc.StatusCode.PERMISSION_DENIED,
    Reason.WRONG_NODE: grpc.StatusCode.PERMISSION_DENIED,
    Reason.PROTOCOL: grpc.StatusCode.INVALID_ARGUMENT,
    Reason.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Reason.REVIEW_FAILED: grpc.StatusCode.UNAVAILABLE,
    Reason.STANDBY: grpc.StatusCode.UNAVAILABLE,
}


class RefusalError(Exception):
    """The peer is told the message. `detail` is only logged."""

    def __init__(
        self, reason: Reason, message: str, detail: str = "", leader: Address | None = None
    ) -> None:
        super().__init__(message)
        self.reason = reason
        self.code = _CODES[reason]
        self.detail = detail
        self.leader = leader


class RefusalLog:
    def __init__(self, metrics: Metrics) -> None:
        self._counts = {reason: metrics.refusals.labels(reason) for reason in Reason}
        self._log = RationedLog(logger, "refused an agent")

    def add(self, refusal: RefusalError, peer: str) -> None:
        reason = refusal.reason
        self._counts[reason].inc()
        fields: dict[str, object] = {"peer": peer, "reason": reason, "error": str(refusal)}
        if refusal.detail:
            fields["detail"] = refusal.detail
        self._log.add(
            logging.DEBUG if reason is Reason.STANDBY else logging.WARNING, reason, fields
        )
