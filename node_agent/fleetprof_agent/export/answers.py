"""What became of one attempt to send, and what someone can do about it."""

from enum import StrEnum
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from fleetprof_agent.export.credentials import Credentials


class Reason(StrEnum):
    UNREACHABLE = "Unreachable"
    TIMED_OUT = "TimedOut"
    TLS_FAILED = "TLSFailed"
    CREDENTIALS_UNREADABLE = "CredentialsUnreadable"
    UNAUTHORIZED = "Unauthorized"
    UNAVAILABLE = "Unavailable"
    TOO_LARGE = "TooLarge"
    WRONG_ENDPOINT = "WrongEndpoint"
    REDIRECTED = "Redirected"
    REJECTED = "Rejected"
    QUEUE_FULL = "QueueFull"
    AGENT_FAULT = "AgentFault"


REMEDIES = {
    Reason.UNREACHABLE: "Check its endpoint, that it runs, and any NetworkPolicy on the way.",
    Reason.TIMED_OUT: "Check its load and any NetworkPolicy on the way, or raise its timeout.",
    Reason.TLS_FAILED: "Check its tls values, and that it speaks TLS on that port.",
    Reason.CREDENTIALS_UNREADABLE: "Create or mend its Secrets, in the agents' namespace.",
    Reason.UNAUTHORIZED: "Put valid credentials into its headersSecret.",
    Reason.UNAVAILABLE: "Check its health and its rate limits, or raise its retryFor.",
    Reason.TOO_LARGE: "Set its maxRequestSize to what it takes, or lower sampling.stackDepth.",
    Reason.WRONG_ENDPOINT: "Check its endpoint and protocol, and that it has profiles turned on.",
    Reason.REDIRECTED: "Set its endpoint to the final URL: redirects are never followed.",
    Reason.REJECTED: "See its log, and check that it reads this release's protocol version.",
    Reason.QUEUE_FULL: "Give it more capacity, raise its maxQueueSize, or export less.",
    Reason.AGENT_FAULT: "See the agent's log.",
}


class Failure(NamedTuple):
    reason: Reason
    detail: str
    """It may quote the receiver."""
    may_retry: bool = False
    retry_after_s: float = 0.0
    rejected: int | None = None
    """How many of the request's profiles, where the receiver took the others. Zero: a warning."""


class Transport(Protocol):
    """For one thread."""

    def send(self, body: bytes, credentials: Credentials, timeout_s: float) -> Failure | None: ...

    def close(self) -> None: ...


def otlp_outcome(response: bytes) -> Failure | None:
    """Reads the answer to a call that succeeded. A partial success must not be sent again."""
    from opentelemetry.proto.collector.profiles.v1development.profiles_service_pb2 import (
        ExportProfilesServiceResponse,
    )

    try:
        partial = ExportProfilesServiceResponse.FromString(response).partial_success
    except DecodeError:
        return Failure(Reason.WRONG_ENDPOINT, "the answer is not OTLP's")
    if partial.rejected_profiles <= 0 and not partial.error_message:
        return None
    detail = partial.error_message or "it gave no cause"
    return Failure(Reason.REJECTED, detail, rejected=max(partial.rejected_profiles, 0))
