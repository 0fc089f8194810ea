"""The words and limits of the agent protocol that agent.proto leaves as strings and numbers."""

from enum import StrEnum

SERVICE = "fleetprof.agent.v1.Control"
CONNECT_METHOD = f"/{SERVICE}/Connect"
UPLOAD_METHOD = f"/{SERVICE}/Upload"
DEFAULT_PORT = 7443
MAX_MESSAGE_BYTES = 16 << 20
REPORT_HEARTBEAT_S = 30.0

FETCH_FEATURE = "Fetch"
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
    """Why a node's answer lacks a part of the span. All but the first are losses."""

    NOT_PROFILING = "NotProfiling"
    """The policy had no target there, or did not run, or the agent did not."""
    EXPIRED = "Expired"
    """Older than the window."""
    EVICTED = "Evicted"
    UNWRITTEN = "Unwritten"
    CORRUPT = "Corrupt"
    INTERRUPTED = "Interrupted"
    """The agent was killed with an interval open."""
    PENDING = "Pending"
    """Sampled, but not written in time for this answer."""


class FetchFailure(StrEnum):
    BAD_QUERY = "BadQuery"
    FORBIDDEN = "Forbidden"
    BUSY = "Busy"
    TOO_LARGE = "TooLarge"
    TIMED_OUT = "TimedOut"
    FAILED = "Failed"
