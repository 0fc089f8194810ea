"""Reads the operator's reply as it arrives. fleetprof.api.reply has the format."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.api.protocol import MAX_UPLOAD_BYTES
from fleetprof.api.reply import HEAD, NAME, OPENING, Answer, Event, Missing, Plan, Waiting
from fleetprof.errors import FleetprofError

MAX_OPEN_SLOTS = 64
_MAX_BODY_BYTES = 1 << 20
_Record = TypeVar("_Record", Plan, Missing)
_ADAPTERS: dict[type, TypeAdapter[Any]] = {each: TypeAdapter(each) for each in (Plan, Missing)}


class ReplyError(FleetprofError):
    """The reply is cut off or damaged. What came before it is not the whole profile."""


def read_reply(read: Callable[[int], bytes]) -> Iterator[Event]:
    """A Plan, then the rest as it comes. Raises ReplyError unless the reply is whole.

    `read` gives at most so many bytes, and none at the end.
    """
    opening = _exactly(read, len(OPENING))
    if opening != OPENING:
        raise ReplyError(
            "the operator's reply is in a later format: upgrade this fleetprof"
            if opening.startswith(NAME)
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
    kind, slot, length = HEAD.unpack(_exactly(read, HEAD.size))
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
