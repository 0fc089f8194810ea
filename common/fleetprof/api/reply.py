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
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, fields
from enum import StrEnum
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.api.protocol import MAX_UPLOAD_BYTES
from fleetprof.errors import FleetprofError

CONTENT_TYPE = "application/vnd.fleetprof.reply"
_NAME = b"fleetprof-reply "
OPENING = _NAME + b"1\n"
WAITING_EVERY_S = 5.0
MAX_OPEN_SLOTS = 64
NO_NAMESPACE, REFUSED = "NamespaceNotCreated", "Refused"
"""Reasons for gaps that only the operator knows of."""
_MAX_BODY_BYTES = 1 << 20
_OPTIONAL = ("refusals", "policy_exists", "from_age_s", "to_age_s")
_HEAD = struct.Struct(">cII")


class ReplyError(FleetprofError):
    """The reply is cut off or damaged. What came before it is not the whole profile."""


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
_Record = TypeVar("_Record", Plan, Missing)
_ADAPTERS: dict[type, TypeAdapter[Any]] = {each: TypeAdapter(each) for each in (Plan, Missing)}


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
    return _HEAD.pack(kind, slot, len(body)) + body


def read_reply(read: Callable[[int], bytes]) -> Iterator[Event]:
    """A Plan, then the rest as it comes. Raises ReplyError unless the reply is whole.

    `read` gives at most so many bytes, and none at the end.
    """
    opening = _exactly(read, len(OPENING))
    if opening != OPENING:
        raise ReplyError(
            "the operator's reply is in a later format: upgrade this fleetprof"
            if opening.startswith(_NAME)
            else "what answered is not fleetprof's operator"
        )
    try:
        yield from _events(read)
    except (ValueError, DecodeError, RecursionError) as error:
        raise ReplyError(f"the operator's reply is damaged: {error}") from error


def _events(read: Callable[[int], bytes]) -> Iterator[Event]:
    kind, _, body = _next_frame(read)
    if kind != b"P":
        raise ValueError("it does not start with a plan")
    plan = _record(Plan, body)
    yield plan
    unfinished: dict[int, bytearray] = {}
    finished: set[int] = set()
    while True:
        kind, slot, body = _next_frame(read)
        if kind in b"CAM" and (slot in finished or slot >= plan.nodes):
            raise ValueError("it has more nodes than its plan")
        if kind == b"C":
            unfinished.setdefault(slot, bytearray()).extend(body)
            if len(unfinished) > MAX_OPEN_SLOTS or len(unfinished[slot]) > MAX_UPLOAD_BYTES:
                raise ValueError("it holds more at once than the protocol allows")
        elif kind in b"AM":
            finished.add(slot)
            profile = bytes(unfinished.pop(slot, b""))
            yield _answer(body, profile) if kind == b"A" else _record(Missing, body)
        elif kind == b"W":
            yield Waiting()
        elif kind == b"E":
            if not slot == len(finished) == plan.nodes:
                raise ValueError(f"it ends after {len(finished)} of {plan.nodes} nodes")
            return


def _answer(body: bytes, profile: bytes) -> Answer:
    node, _, rest = body.partition(b"\n")
    end = UploadEnd.FromString(rest)
    if end.HasField("failure"):
        profile = b""
    elif end.bytes != len(profile):
        raise ValueError(f"a profile has {len(profile)} of its {end.bytes} bytes")
    return Answer(node.decode(), profile, end)


def _record(model: type[_Record], body: bytes) -> _Record:
    try:
        return _ADAPTERS[model].validate_json(body, strict=True)  # type: ignore[no-any-return]
    except ValidationError as error:
        where = error.errors()[0]["loc"]
        raise ValueError(
            f"a frame lacks its {where[0] if where else fields(model)[0].name}"
        ) from None


def _next_frame(read: Callable[[int], bytes]) -> tuple[bytes, int, bytes]:
    kind, slot, length = _HEAD.unpack(_exactly(read, _HEAD.size))
    if length > _MAX_BODY_BYTES:
        raise ValueError(f"a frame has {length} bytes")
    return kind, slot, _exactly(read, length)


def _exactly(read: Callable[[int], bytes], length: int) -> bytes:
    data = bytearray()
    while len(data) < length:
        if not (more := read(length - len(data))):
            raise ReplyError("the operator's reply was cut off before its end. Fetch again")
        data += more
    return bytes(data)
