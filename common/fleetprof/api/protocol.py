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
    """The agent is putting it in force."""
    FAILED = "Failed"
    """It can't run there. The reason is one of a node's failures."""
    PROFILING = "Profiling"
    """It samples. If there are no samples, Ready's message says why."""
    NO_TARGETS = "NoTargets"
    """Nothing matches its target. A pod or cgroup is picked up when it appears."""
    SUSPENDED = "Suspended"
    """`spec.suspend` is true."""
    EXPIRED = "Expired"
    """`spec.duration` has run out. Any edit starts it again."""
    BUDGET_SUSPENDED = "BudgetSuspended"
    """The `Suspend` action has stopped it. Any edit resumes it; a restart of the agent does not."""


def in_force(state: str) -> bool:
    """True of a newer agent's states too, since the protocol names the only two that are not."""
    return state not in (State.STARTING, State.FAILED, "")


class Cause(StrEnum):
    """The budget that was breached, or that a policy is throttled to hold."""

    CPU_TAX = "CPUTax"
    """`budget.maxCPUTax`. Take the rate that the message says would fit, or raise the budget."""
    TARGET_SLOWDOWN = "TargetSlowdown"
    """`budget.maxTargetSlowdown`, likewise."""
    DROP_RATE = "DropRate"
    """`budget.maxDropRate`. The message of SamplesDropped has the remedies."""
    NODE_CEILING = "NodeCeiling"
    """All policies together. Raise this one's `priority`, slow the others, or raise
    `agent.maxNodeTax`."""


class GapReason(StrEnum):
    """Why a node's answer lacks a part of the span. Each gap says itself whether it is a loss."""

    # Nothing was to be sampled.
    NOT_PROFILING = "NotProfiling"
    """No loss: the policy was not assigned to the node. Agents of release 0.1 say it of any
    pause."""
    NOT_CREATED = "NotCreated"
    """No loss: the policy did not exist."""
    NO_TARGETS = "NoTargets"
    """No loss: no target ran on the node."""
    SUSPENDED = "Suspended"
    """No loss: its owner had suspended it."""
    ENDED = "Ended"
    """No loss: its duration had run out."""

    # A target ran unsampled, or may have.
    STARTING = "Starting"
    """The policy was starting. It is a loss if it took over 15 s."""
    FAILED = "Failed"
    """The policy could not run on the node."""
    NODE_FULL = "NodeFull"
    """Other policies had the node's places or its map memory."""
    BUDGET_SUSPENDED = "BudgetSuspended"
    """Its budget had suspended it."""
    PODS_UNKNOWN = "PodsUnknown"
    """A pod started while the API server was out of reach. The known ones were sampled."""
    OPERATOR_AWAY = "OperatorAway"
    """The policy, or an edit of it, had not reached the agent."""
    AGENT_STOPPED = "AgentStopped"
    """The agent had been stopped cleanly, as in an upgrade."""
    INTERRUPTED = "Interrupted"
    """The agent or the node died, or the agent could not record its stop."""
    UNRECORDED = "Unrecorded"
    """No agent had come to the node yet, or its state folder has been emptied since."""

    # Samples were taken, and are not in the answer.
    EXPIRED = "Expired"
    """The profiles are over a day old."""
    EVICTED = "Evicted"
    """They gave way in a full store. To keep more, raise `agent.maxProfileDisk`."""
    DISK_FULL = "DiskFull"
    """A full disk refused them, or they gave way on one."""
    READ_ONLY = "ReadOnly"
    """A read-only disk refused them."""
    UNWRITTEN = "Unwritten"
    """The disk failed in another way, or was too slow for too long."""
    REMOVED = "Removed"
    """Something other than the agent deleted the files."""
    CORRUPT = "Corrupt"
    """The files are damaged."""
    NEWER_FORMAT = "NewerFormat"
    """A later release wrote the files. They are kept for it."""
    PENDING = "Pending"
    """They were not written in time for this answer. Fetch again."""
    UNIDENTIFIED = "Unidentified"
    """Some samples are of pods that the agent never learnt the names of. Fetch without the
    filter."""
    UNATTRIBUTED = "Unattributed"
    """Some samples have no namespace's UID, and may be of an earlier namespace of that name."""


class FetchFailure(StrEnum):
    """Why an agent could not answer a query."""

    BAD_QUERY = "BadQuery"
    """It can't read the query. Mend what the message names, or upgrade the agent."""
    FORBIDDEN = "Forbidden"
    """The query reaches outside its namespace."""
    BUSY = "Busy"
    """Too many queries wait, or they have had their share of CPU time. Try again."""
    TOO_LARGE = "TooLarge"
    """The answer is over 32 MB, or took too much memory. Ask for a shorter span or fewer pods."""
    TIMED_OUT = "TimedOut"
    """It took over 120 s. Ask for less."""
    FAILED = "Failed"
    """Something else, which the message and the agent's log tell."""
