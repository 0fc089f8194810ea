"""What the operator streams back for a redeemed ProfileRequest.

After the line `fleetprof-reply 1` come frames: one byte for the type, four for a slot, four for
the length of the body, and the body. Numbers are big-endian.

    P  a Plan as JSON; the first frame
    C  the next bytes of the profile in this slot. Nodes upload at once, so slots interleave
    A  the slot's node has answered: a line with its name, then its UploadEnd
    M  the slot's node is missing, as JSON. Its chunks are void
    W  still waiting; sent every few seconds, so that no proxy takes the reply for dead
    E  the end. Its slot is the number of A and M frames, which is the Plan's `nodes`

Ages count back from the request's creation, but in an UploadEnd from its own `clock_ns`.
A reader skips a type or a JSON field that it does not know. Any other change takes a new version.
"""

import json
import struct
from dataclasses import asdict, dataclass
from enum import StrEnum

from fleetprof.api.agent_pb2 import UploadEnd

CONTENT_TYPE = "application/vnd.fleetprof.reply"
NAME = b"fleetprof-reply "
OPENING = NAME + b"1\n"
WAITING_EVERY_S = 5.0
_OPTIONAL = ("refusals", "policy_exists", "from_age_s", "to_age_s")
HEAD = struct.Struct(">cII")


class Absence(StrEnum):
    """Why a node gave no answer."""

    NO_AGENT = "NoAgent"
    """The node is NotReady, or its agent is not connected. Fetch again when it is back."""
    AGENT_TOO_OLD = "AgentTooOld"
    """Its agent can't answer this query. Finish the upgrade."""
    LEFT_CLUSTER = "LeftCluster"
    """The node is gone, and its profiles with it."""
    AGENT_REMOVED = "AgentRemoved"
    """The node is there, but the agent's DaemonSet no longer selects it."""
    UNKNOWN_NODE = "UnknownNode"
    """The request names a node that the cluster does not have."""
    TIMED_OUT = "TimedOut"
    """It did not finish its answer in time."""
    BROKEN = "Broken"
    """The agent went away, or its upload broke the protocol or a bound."""


@dataclass(frozen=True)
class Plan:
    nodes: int
    """So many Answers and Missings follow."""
    confined_to: str = ""
    """The only namespace that the reply tells of. Empty: all."""
    departures_unknown: bool = False
    """The span starts before the operator's record of which nodes have left."""
    refusals: tuple[tuple[float, float, str], ...] = ()
    """When the operator did not let the policy run, as two ages in seconds, and the reason."""
    policy_exists: bool = False


@dataclass(frozen=True)
class Answer:
    node: str
    """In a confined reply, empty where the node is not known to have run the namespace's pods."""
    profile: bytes
    """Gzipped pprof. Empty where the node has nothing, or `end.failure` is set."""
    end: UploadEnd


@dataclass(frozen=True)
class Missing:
    node: str
    """As in an Answer."""
    reason: str
    """An Absence, or a later release's word."""
    message: str
    from_age_s: float = 0.0
    to_age_s: float = 0.0
    """Where they differ, the node has no part in the rest of the span."""


@dataclass(frozen=True)
class Waiting:
    pass


Event = Plan | Answer | Missing | Waiting


def plan_frame(plan: Plan) -> bytes:
    return _frame(b"P", 0, _json_of(plan))


def chunk_frame(slot: int, chunk: bytes) -> bytes:
    return _frame(b"C", slot, chunk)


def answer_frame(slot: int, node: str, end: UploadEnd) -> bytes:
    return _frame(b"A", slot, f"{node}\n".encode() + end.SerializeToString())


def missing_frame(slot: int, missing: Missing) -> bytes:
    return _frame(b"M", slot, _json_of(missing))


def waiting_frame() -> bytes:
    return _frame(b"W", 0, b"")


def end_frame(nodes: int) -> bytes:
    return _frame(b"E", nodes, b"")


def _json_of(record: Plan | Missing) -> bytes:
    items = asdict(record).items()
    return json.dumps({key: each for key, each in items if each or key not in _OPTIONAL}).encode()


def _frame(kind: bytes, slot: int, body: bytes) -> bytes:
    return HEAD.pack(kind, slot, len(body)) + body
