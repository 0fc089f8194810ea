"""Sends a query down an agent's stream, and takes the Upload call that answers it.

The handler only checks who calls. The fetch that asked then reads the call itself, as fast as its
own reader takes the bytes, so gRPC's flow control holds the agent back and nothing piles up here.

An upload is admitted by the token of the stream that was asked, or by a review of another. It is
taken only from that stream's node, once, under the query's random id.
"""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from fleetprof.api import protocol
from fleetprof.api.agent_pb2 import Fetch, UploadEnd, UploadPart, UploadReceipt
from fleetprof.api.reply import Absence
from fleetprof_operator.channel.admission import Admission, Identity
from fleetprof_operator.channel.refusals import Reason, RefusalError, RefusalLog

START_TIMEOUT_S = 15.0
_END_TIMEOUT_S = protocol.MAX_FETCH_S + 5
_MAX_END_BYTES = 64 << 10
_MAX_CHUNKS = 2048
CALLS_PER_CONNECTION = 5
"""Connect, two uploads, and two more that are being wound up."""

Context = grpc.aio.ServicerContext[bytes, UploadReceipt]
Take = Callable[[bytes], Awaitable[None]]


class Answered(NamedTuple):
    end: UploadEnd
    sent_s: float
    """When the query went out, which the answer's ages count back from."""


class AbsentError(Exception):
    def __init__(self, reason: Absence, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(eq=False)
class _PendingQuery:
    stream: "AgentStream"
    query: Fetch
    origin_s: float
    """The moment that the query's ages count back from."""
    call: asyncio.Future[Context | None] = field(default_factory=asyncio.Future)
    """None where the agent has gone."""
    over: asyncio.Event = field(default_factory=asyncio.Event)
    is_whole: bool = False


class AgentStream:
    """One agent's stream, as fetches see it."""

    def __init__(self, node: str, identity: Identity, wake: asyncio.Event) -> None:
        self.node = node
        self.identity = identity
        self.wake = wake
        self.is_open = True
        self.unsent: deque[_PendingQuery] = deque()
        self.turns = {confined: asyncio.Lock() for confined in (False, True)}
        """Tenants share one turn, so that none can keep a node from an administrator."""

    def next_query(self) -> Fetch | None:
        """To be sent at once, since its ages are of this moment."""
        if not self.unsent:
            return None
        ask = self.unsent.popleft()
        since_s = time.monotonic() - ask.origin_s
        ask.query.from_age_s += since_s
        ask.query.to_age_s += since_s
        if ask.query.confined_uid:
            ask.query.confined_age_s += since_s
        ask.origin_s += since_s
        return ask.query


class Uploads:
    def __init__(self, admission: Admission, refusals: RefusalLog) -> None:
        self.streams: dict[str, AgentStream] = {}
        self.admission = admission
        self._refusals = refusals
        self._asks: dict[str, _PendingQuery] = {}
        self.handler: Any = grpc.stream_unary_rpc_method_handler(
            self._upload, response_serializer=UploadReceipt.SerializeToString
        )

    def open(self, node: str, identity: Identity, wake: asyncio.Event) -> AgentStream:
        stream = self.streams[node] = AgentStream(node, identity, wake)
        return stream

    def close(self, stream: AgentStream) -> None:
        stream.is_open = False
        if self.streams.get(stream.node) is stream:
            del self.streams[stream.node]
        for ask in self._asks.values():
            if ask.stream is stream and not ask.call.done():
                ask.call.set_result(None)

    async def ask(self, stream: AgentStream, query: Fetch, origin_s: float, take: Take) -> Answered:
        """Give each chunk of the node's answer to `take`. Raises AbsentError."""
        async with stream.turns[bool(query.confined_to)]:
            with self._queued(stream, query, origin_s) as ask:
                try:
                    async with asyncio.timeout(START_TIMEOUT_S) as limit:
                        if not stream.is_open or (call := await ask.call) is None:
                            raise AbsentError(Absence.BROKEN, "its agent went away")
                        limit.reschedule(asyncio.get_running_loop().time() + _END_TIMEOUT_S)
                        end = await _read_answer(call, take)
                except TimeoutError:
                    message = "its agent did not answer in time"
                    raise AbsentError(Absence.TIMED_OUT, message) from None
                ask.is_whole = True
                return Answered(end, ask.origin_s)

    @contextlib.contextmanager
    def _queued(
        self, stream: AgentStream, query: Fetch, origin_s: float
    ) -> Iterator[_PendingQuery]:
        key = secrets.token_hex(16)
        ask = self._asks[key] = _PendingQuery(stream, Fetch(), origin_s)
        ask.query.CopyFrom(query)
        ask.query.id = key
        stream.unsent.append(ask)
        stream.wake.set()
        try:
            yield ask
        finally:
            ask.over.set()
            del self._asks[key]
            with contextlib.suppress(ValueError):
                stream.unsent.remove(ask)

    async def _upload(self, _requests: object, context: Context) -> UploadReceipt:
        peer = context.peer()
        try:
            with self.admission.count_waiting():
                ask = await self._match(context, await self._node_of(peer, context))
        except RefusalError as refusal:
            self._refusals.add(refusal, peer)
            context.set_code(refusal.code)
            context.set_details(str(refusal))
            return UploadReceipt()
        if ask is not None:
            ask.call.set_result(context)
            await ask.over.wait()
        if ask is None or not ask.is_whole:
            context.set_code(grpc.StatusCode.ABORTED)
            context.set_details("no fetch waits for this upload")
        return UploadReceipt()

    async def _node_of(self, peer: str, context: Context) -> str | None:
        """The token of a stream that was asked is not reviewed again: a fleet has thousands."""
        metadata = list(context.invocation_metadata() or ())
        header = next((str(value) for key, value in metadata if key == protocol.TOKEN_KEY), "")
        token = header.removeprefix("Bearer ").encode()
        for ask in self._asks.values():
            if token and hmac.compare_digest(token, ask.stream.identity.token.encode()):
                return ask.stream.identity.node
        return (await self.admission.admit(peer, metadata)).node

    async def _match(self, context: Context, proven: str | None) -> _PendingQuery | None:
        """None for an upload that comes too late, which is no fault of the agent's."""
        try:
            async with asyncio.timeout(START_TIMEOUT_S):
                part = await _read_part(context)
        except (TimeoutError, AbsentError):
            part = UploadPart()
        if not part.HasField("start"):
            raise RefusalError(Reason.PROTOCOL, "an upload must begin with its start")
        if (ask := self._asks.get(part.start.id)) is None:
            return None
        if part.start.node != ask.stream.node or proven not in (None, ask.stream.node):
            message = "the upload answers a query that was sent to another node"
            raise RefusalError(Reason.WRONG_NODE, message, f"the token is for {proven}")
        return None if ask.call.done() else ask


async def _read_answer(call: Context, take: Take) -> UploadEnd:
    size = 0
    for _ in range(_MAX_CHUNKS):
        part = await _read_part(call)
        if part.HasField("end"):
            if part.end.ByteSize() > _MAX_END_BYTES:
                break
            if part.end.bytes != size and not part.end.HasField("failure"):
                raise AbsentError(Absence.BROKEN, "its upload is not of the size that it states")
            return part.end
        chunk = part.chunk  # Empty for a part of a later release.
        size += len(chunk)
        if len(chunk) > protocol.MAX_CHUNK_BYTES or size > protocol.MAX_UPLOAD_BYTES:
            break
        del part
        if chunk:
            await take(chunk)
    raise AbsentError(Absence.BROKEN, "its upload is larger than the protocol allows")


async def _read_part(call: Context) -> UploadPart:
    try:
        if isinstance(data := await call.read(), bytes):
            return UploadPart.FromString(data)
    except DecodeError:
        raise AbsentError(Absence.BROKEN, "its upload could not be decoded") from None
    except grpc.aio.BaseError:
        pass
    raise AbsentError(Absence.BROKEN, "its upload broke off")
