"""What became of one attempt to send, and what someone can do about it."""

import contextlib
import re
import time
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple, Protocol

from google.protobuf.message import DecodeError

from fleetprof_agent.export.credentials import Credentials


class Reason(StrEnum):
    """Why ExportFailed is True. Each remedy is about the destination that the message names."""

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
    TOO_OLD = "TooOld"
    NO_LONGER_STORED = "NoLongerStored"
    QUEUE_FULL = "QueueFull"
    AGENT_FAULT = "AgentFault"


REMEDIES = {
    Reason.UNREACHABLE: "Check its endpoint, that it runs, and any NetworkPolicy on the way.",
    Reason.TIMED_OUT: "Check its load and any NetworkPolicy on the way, or raise its timeout.",
    Reason.TLS_FAILED: "Check its tls values, and that it speaks TLS on that port.",
    Reason.CREDENTIALS_UNREADABLE: "Create or mend its Secrets, in the agents' namespace.",
    Reason.UNAUTHORIZED: "Put valid credentials into its headersSecret.",
    Reason.UNAVAILABLE: "Check its health and its rate limits.",
    Reason.TOO_LARGE: "Set its maxRequestSize to what it takes, or lower sampling.stackDepth.",
    Reason.WRONG_ENDPOINT: "Check its endpoint and protocol, and that it has profiles turned on.",
    Reason.REDIRECTED: "Set its endpoint to the final URL: redirects are never followed.",
    Reason.REJECTED: "See its log, and check that it reads this release's protocol version.",
    Reason.TOO_OLD: "Raise its limit on a profile's age, and check the node's clock.",
    Reason.NO_LONGER_STORED: "Give it more capacity, or raise agent.maxProfileDisk.",
    Reason.QUEUE_FULL: "Mend the node's state disk, where they would have waited.",
    Reason.AGENT_FAULT: "See the agent's log.",
}
MISCONFIGURED = frozenset((Reason.UNAUTHORIZED, Reason.WRONG_ENDPOINT, Reason.REDIRECTED))
"""No fault of the request, which is kept. But waiting seldom helps, so they are shown at once."""

# Over OTLP, Pyroscope gives most refusals one code, and only its words tell them apart.
_NOT_WRITTEN = "failed to make a GRPC request"
_INVALID = "failed: invalid_argument: "
_LIMITED = re.compile(r"push rate limit \(.*\) exceeded|limit of .* reached.* next reset at")
_TOO_OLD = re.compile(
    r"is outside of ingestion window \(profile timestamp: ([-\d]+ [:.\d]+ [-+]\d+) \S+, "
    r"the ingestion window starts at ([-\d]+ [:.\d]+ [-+]\d+) [^()]*\)\s*$"
)
_MAX_WORDS = 256


class Failure(NamedTuple):
    reason: Reason
    detail: str
    """It may quote the receiver."""
    may_retry: bool = False
    retry_after_s: float = 0.0
    is_warning: bool = False
    """The receiver took the profile all the same."""
    oldest_ns: int = 0
    """The receiver takes no profile that starts before this."""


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
    return Failure(Reason.REJECTED, detail, is_warning=partial.rejected_profiles <= 0)


def pyroscope_refusal(words: str, detail: str) -> Failure | None:
    """None unless these are words of Pyroscope's that say more than its code does."""
    if found := _TOO_OLD.search(words[-_MAX_WORDS:]):
        with contextlib.suppress(ValueError):
            times = (
                datetime.fromisoformat("".join(each.rsplit(" ", 1))) for each in found.groups()
            )
            own_s, oldest_s = (each.timestamp() for each in times)
            if own_s <= oldest_s:
                oldest_ns = min(int(oldest_s * 1e9), time.time_ns())
                return Failure(
                    Reason.TOO_OLD, f"it takes none from before {found[2]}", oldest_ns=oldest_ns
                )
    head = words[:_MAX_WORDS]
    if _INVALID in head:
        return Failure(Reason.REJECTED, detail)
    if head.startswith(_NOT_WRITTEN) or _LIMITED.search(head):
        return Failure(Reason.UNAVAILABLE, detail, may_retry=True)
    return None
