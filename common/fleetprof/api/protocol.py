"""The words and limits of the agent protocol that agent.proto leaves as strings and numbers."""

from enum import StrEnum

SERVICE = "fleetprof.agent.v1.Control"
CONNECT_METHOD = f"/{SERVICE}/Connect"
UPLOAD_METHOD = f"/{SERVICE}/Upload"
DEFAULT_PORT = 7443
MAX_MESSAGE_BYTES = 16 << 20
REPORT_HEARTBEAT_S = 30.0

NAMESPACE_UID_FEATURE = "NamespaceUID"
AGENT_FEATURES = ("Fetch", NAMESPACE_UID_FEATURE)
"""In Host.features. The first release's operator fetches only from agents that have the first."""
MAX_CHUNK_BYTES = 256 << 10
MAX_UPLOAD_BYTES = 32 << 20
MAX_FETCH_S = 120.0

CA_KEY = "ca.crt"
DEFAULT_AUDIENCE = "fleetprof.dev/agent"
TOKEN_PATTERN = r"[!-~]{1,6000}"
TOKEN_KEY = "authorization"
ADMITTED_KEY = "fleetprof-admitted"
"""In the headers of the answer, once the token has passed. Over TLS, the Hello waits for it."""
LEADER_KEY = "fleetprof-leader"
"""In the trailers of a standby's refusal: the leader's HOST:PORT."""


class State(StrEnum):
    """What a policy is doing on a node. Its generation is in force in all but the first two."""

    STARTING = "Starting"
    FAILED = "Failed"
    PROFILING = "Profiling"
    NO_TARGETS = "NoTargets"
    SUSPENDED = "Suspended"
    EXPIRED = "Expired"
    BUDGET_SUSPENDED = "BudgetSuspended"


def in_force(state: str) -> bool:
    """True of a newer agent's states too, since the protocol names the only two that are not."""
    return state not in (State.STARTING, State.FAILED, "")


class Cause(StrEnum):
    """The reason of a breach, or the cause of a restraint."""

    CPU_TAX = "CPUTax"
    TARGET_SLOWDOWN = "TargetSlowdown"
    DROP_RATE = "DropRate"
    NODE_CEILING = "NodeCeiling"


class GapReason(StrEnum):
    """Why a node's answer lacks a part of the span. Each gap says itself whether it is a loss."""

    # Nothing was to be sampled.
    NOT_PROFILING = "NotProfiling"
    """The policy was not assigned to the node. Agents without a record say it of any pause."""
    NOT_CREATED = "NotCreated"
    NO_TARGETS = "NoTargets"
    SUSPENDED = "Suspended"
    ENDED = "Ended"
    """Its duration had run out."""

    # A target ran unsampled, or may have.
    STARTING = "Starting"
    """A loss only if it lasts."""
    FAILED = "Failed"
    NODE_FULL = "NodeFull"
    BUDGET_SUSPENDED = "BudgetSuspended"
    PODS_UNKNOWN = "PodsUnknown"
    """A pod started while the API server was out of reach. The known ones were sampled."""
    OPERATOR_AWAY = "OperatorAway"
    """The policy, or an edit of it, had not reached the agent."""
    AGENT_STOPPED = "AgentStopped"
    INTERRUPTED = "Interrupted"
    """The agent or the node died, or the agent could not record its stop."""
    UNRECORDED = "Unrecorded"
    """No agent had come to the node yet, or its state folder has been emptied since."""

    # Samples were taken, and are not in the answer.
    EXPIRED = "Expired"
    """Older than the window."""
    EVICTED = "Evicted"
    """The window was full."""
    DISK_FULL = "DiskFull"
    READ_ONLY = "ReadOnly"
    UNWRITTEN = "Unwritten"
    """The disk failed in another way, or was too slow for too long."""
    REMOVED = "Removed"
    """Something other than the agent deleted the files."""
    CORRUPT = "Corrupt"
    NEWER_FORMAT = "NewerFormat"
    """A later release wrote the files. They are kept for it."""
    PENDING = "Pending"
    """Not written in time for this answer."""
    UNIDENTIFIED = "Unidentified"
    """Some samples are of pods that the agent never learnt the names of."""
    UNATTRIBUTED = "Unattributed"
    """Some samples have no namespace's UID, and may be of an earlier namespace of that name."""


class FetchFailure(StrEnum):
    BAD_QUERY = "BadQuery"
    FORBIDDEN = "Forbidden"
    BUSY = "Busy"
    TOO_LARGE = "TooLarge"
    TIMED_OUT = "TimedOut"
    FAILED = "Failed"
