"""The gRPC server: one two-way stream for each agent, with assignments down and reports up.

Each message is the node's whole state, so a lost or repeated one harms nothing, and a second stream
for a node simply replaces the first. A standby refuses an agent with the leader's address, which
the agent dials directly, so an ordinary Service is enough.

A stream past its rate of messages or bytes is read more slowly. Handshakes, idle connections and
the wait for a Hello have deadlines. A peer that keeps opening connections can still take all of
--max-connections: only a NetworkPolicy prevents that.
"""

import asyncio
import logging
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

import grpc
from google.protobuf.message import DecodeError

from fleetprof.api import agent_pb2, protocol
from fleetprof.api.names import OBJECT_NAME
from fleetprof.daemon.address import Address
from fleetprof.daemon.bucket import Bucket
from fleetprof.daemon.probes import listen
from fleetprof.errors import FleetprofError
from fleetprof_operator.channel.admission import Admission, Identity
from fleetprof_operator.channel.assignment import assignment_for, fingerprint
from fleetprof_operator.channel.bounds import MAX_WORD, bounded, clip
from fleetprof_operator.channel.refusals import Reason, RefusalError, RefusalLog
from fleetprof_operator.channel.tokens import Tokens
from fleetprof_operator.channel.transit import SendClock
from fleetprof_operator.channel.uploads import CALLS_PER_CONNECTION, AgentStream, Uploads
from fleetprof_operator.kube.election import Leader
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.state.fleet import Fleet

KEEPALIVE_S = 20.0
"""A peer is pinged after this long in silence, and has half as long again to answer."""
_HELLO_TIMEOUT_S = 10.0
_SHORTEST_PING_GAP_MS = 4_000
MESSAGES_PER_S, MESSAGES_AT_ONCE = 50, 100
_BYTES_PER_S = 1 << 20
_MESSAGES_A_TURN = 8
"""gRPC hands over one new call in a turn of the loop, so long turns would keep agents out."""

Context = grpc.aio.ServicerContext[bytes, agent_pb2.OperatorMessage]

logger = logging.getLogger(__name__)


class Security(NamedTuple):
    credentials: grpc.ServerCredentials
    tokens: Tokens
    max_connections: int


@dataclass(eq=False)
class _Stream:
    node: str
    version: str
    connected_s: float
    fleet: Fleet
    identity: Identity
    send_clock: SendClock = field(default_factory=SendClock)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Future[None] = field(default_factory=asyncio.Future)
    writing: asyncio.Future[None] | None = None


class ControlServer:
    def __init__(
        self, metrics: Metrics, security: Security | None = None, keepalive_s: float = KEEPALIVE_S
    ) -> None:
        """It starts as a standby."""
        self._metrics = metrics
        self._security = security
        self._admission = Admission(security.tokens if security else None)
        self._refusals = RefusalLog(metrics)
        self.uploads = Uploads(self._admission, self._refusals)
        self._streams: dict[str, _Stream] = {}
        self._decoding_slots = asyncio.Semaphore(_MESSAGES_A_TURN)
        metrics.agents.set_function(lambda: len(self._streams))
        handler: Any = grpc.stream_stream_rpc_method_handler(
            self._connect, response_serializer=agent_pb2.OperatorMessage.SerializeToString
        )
        methods = {"Connect": handler, "Upload": self.uploads.handler}
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(protocol.SERVICE, methods)],
            options=[
                *(_bounds_before_admission(security.max_connections) if security else ()),
                ("grpc.so_reuseport", 0),  # Or a second operator would quietly share the port.
                ("grpc.max_receive_message_length", protocol.MAX_MESSAGE_BYTES),
                ("grpc.max_send_message_length", protocol.MAX_MESSAGE_BYTES),
                ("grpc.keepalive_time_ms", int(keepalive_s * 1000)),
                ("grpc.keepalive_timeout_ms", int(keepalive_s * 500)),
                ("grpc.http2.ping_timeout_ms", int(keepalive_s * 500)),
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.max_pings_without_data", 0),
                ("grpc.http2.min_ping_interval_without_data_ms", _SHORTEST_PING_GAP_MS),
                # A whole fleet dials at once after a restart. gRPC would turn away all but 1,000,
                # and those after 30 s, to come back with another handshake.
                ("grpc.server_max_unrequested_time_in_server", 120),
                ("grpc.server.max_pending_requests", 20_000),
                ("grpc.server.max_pending_requests_hard_limit", 30_000),
                # These buffers are kept for each connection, and by default grow with its reports.
                ("grpc.experimental.tcp_max_read_buffer_size", 8192),
                ("grpc.tsi.max_frame_size", 1024),
                ("grpc.enable_channelz", 0),
            ],
        )

    async def start(self, address: Address) -> Address:
        listen(address, "agents").close()  # gRPC would log its own failure, and not say why.
        try:
            if self._security:
                port = self._server.add_secure_port(str(address), self._security.credentials)
            else:
                port = self._server.add_insecure_port(str(address))
        except RuntimeError as error:
            raise FleetprofError(f"cannot listen on {address} for agents") from error
        await self._server.start()
        return Address(address.host, port)

    async def stop(self) -> None:
        await self._server.stop(grace=None)

    def lead(self, fleet: Fleet) -> None:
        fleet.listeners.append(self._wake)
        self._admission.set_leader(fleet)

    def stand_by(self, leader: Leader | None) -> None:
        """End every stream, and turn agents away."""
        self._admission.set_leader(None, leader)
        while self._streams:
            self._streams.popitem()[1].ended.set_result(None)

    def _wake(self, nodes: Iterable[str]) -> None:
        for node in nodes:
            if stream := self._streams.get(node):
                stream.wake.set()

    def wake_all(self) -> None:
        self._wake(self._streams)

    async def _connect(self, _requests: object, context: Context) -> None:
        peer = context.peer()
        try:
            with self._admission.count_waiting():
                identity = await self._admission.admit(peer, context.invocation_metadata() or ())
                await context.send_initial_metadata([(protocol.ADMITTED_KEY, "true")])
                stream = await self._read_hello(context, identity)
            replaced = await self._serve(stream, context)
        except RefusalError as refusal:
            self._refusals.add(refusal, peer)
            if refusal.reason is not Reason.STANDBY:
                self._metrics.streams_ended.labels("refused").inc()
            if refusal.leader:
                context.set_trailing_metadata([(protocol.LEADER_KEY, str(refusal.leader))])
            context.set_code(refusal.code)
            context.set_details(str(refusal))
            return
        except grpc.aio.BaseError:  # The peer has gone.
            return
        if replaced:
            context.set_code(grpc.StatusCode.ABORTED)
            context.set_details("another agent has connected for this node")

    async def _read_hello(self, context: Context, identity: Identity) -> _Stream:
        try:
            async with asyncio.timeout(_HELLO_TIMEOUT_S):
                data = await context.read()
        except TimeoutError:
            data = b""
        message = _decode(data if isinstance(data, bytes) else b"")
        if not message.HasField("hello"):
            raise RefusalError(Reason.PROTOCOL, "the first message must be a Hello")
        node, version = message.hello.node, clip(message.hello.agent_version, MAX_WORD)
        if len(node) > OBJECT_NAME.max_length or not re.fullmatch(OBJECT_NAME.pattern, node):
            shown = clip(node, MAX_WORD)
            raise RefusalError(Reason.PROTOCOL, f"{shown!a} is not the name of a node")
        if identity.node not in (None, node):
            raise RefusalError(
                Reason.WRONG_NODE, f"the token is for the node {identity.node}, not {node}"
            )
        stream = _Stream(node, version, time.monotonic(), self._admission.leading(), identity)
        stream.send_clock.sent_at(message.sent_s, stream.connected_s)
        return stream

    async def _serve(self, stream: _Stream, context: Context) -> bool:
        """Return whether a later stream took this one's place."""
        node, fleet = stream.node, stream.fleet
        if earlier := self._streams.get(node):
            logger.warning("a second stream replaces the first", extra={"node": node})
            earlier.ended.set_result(None)
        self._streams[node] = stream
        logger.info("agent connected", extra={"node": node, "version": stream.version})
        if fleet.synced_s is not None and node not in fleet.nodes:
            logger.warning("no Node has this agent's name; it gets no policy", extra={"node": node})
        fetching = self.uploads.open(node, stream.identity, stream.wake)
        tasks = [
            asyncio.create_task(self._receive(stream, context)),
            asyncio.create_task(self._send(stream, fetching, context)),
            asyncio.create_task(
                self._admission.recheck(stream.identity, lambda: len(fleet.agent_nodes))
            ),
        ]
        refusal = None
        try:
            done, _ = await asyncio.wait(
                [*tasks, stream.ended], return_when=asyncio.FIRST_COMPLETED
            )
            for error in [task.exception() for task in done]:
                if isinstance(error, RefusalError):
                    refusal = error
                elif error is not None and not isinstance(error, grpc.aio.BaseError):
                    logger.error("a stream failed", extra={"node": node}, exc_info=error)
        finally:
            for task in tasks:
                task.cancel()
            self.uploads.close(fetching)
            self._forget(stream, counted=refusal is not None)
        # Ending the call with a write under way keeps gRPC from sending the status.
        if stream.writing:
            await asyncio.wait([stream.writing], timeout=_HELLO_TIMEOUT_S)
            stream.writing.cancel()
        if refusal:
            raise refusal
        self._admission.leading()
        return stream.ended.done()

    def _forget(self, stream: _Stream, counted: bool) -> None:
        if stream.ended.done():
            cause = "replaced" if stream.fleet is self._admission.fleet else "standby"
        else:
            cause = "closed"
            del self._streams[stream.node]
            stream.fleet.mark_disconnected(stream.node, time.monotonic())
            logger.info("agent disconnected", extra={"node": stream.node})
        if not counted:
            self._metrics.streams_ended.labels(cause).inc()

    async def _receive(self, stream: _Stream, context: Context) -> None:
        """A stream past its rate is read more slowly. An agent then skips to its latest report."""
        messages = Bucket(MESSAGES_PER_S, MESSAGES_AT_ONCE)
        volume = Bucket(_BYTES_PER_S, protocol.MAX_MESSAGE_BYTES)
        while isinstance(data := await context.read(), bytes):
            now_s, size = time.monotonic(), len(data)
            async with self._decoding_slots:
                await asyncio.sleep(0)
                if stream.ended.done():
                    return
                self._take(stream, _decode(data), now_s)
            del data  # What a stream holds while it waits is held for every node.
            if delay_s := max(messages.borrow(1, now_s), volume.borrow(size, now_s)):
                self._metrics.held_back.inc()
                await asyncio.sleep(delay_s)

    def _take(self, stream: _Stream, message: agent_pb2.AgentMessage, now_s: float) -> None:
        if message.HasField("report"):
            self._metrics.reports.inc()
            report, at_s = bounded(message.report), stream.send_clock.sent_at(message.sent_s, now_s)
            stream.fleet.put_report(stream.node, stream.version, stream.connected_s, report, at_s)
        elif message.HasField("token"):  # Anything else is from a later release.
            if not re.fullmatch(protocol.TOKEN_PATTERN, message.token):
                raise RefusalError(Reason.INVALID_TOKEN, "what was sent is not a token")
            stream.identity.token = message.token

    async def _send(self, stream: _Stream, fetching: AgentStream, context: Context) -> None:
        """Only the newest assignment is ever sent, so a slow agent has no queue to work off."""
        sent = None
        while not stream.ended.done():
            stream.wake.clear()
            sent = await self._assign(stream, sent, context)
            while query := fetching.next_query():
                await _write(stream, agent_pb2.OperatorMessage(fetch=query), context)
            await stream.wake.wait()

    async def _assign(self, stream: _Stream, sent: bytes | None, context: Context) -> bytes | None:
        """Return the fingerprint of the last assignment that was sent."""
        assignment = assignment_for(stream.fleet, stream.node, datetime.now(UTC))
        if assignment is None or (latest := fingerprint(assignment)) == sent:
            return sent
        await _write(stream, agent_pb2.OperatorMessage(assignment=assignment), context)
        self._metrics.assignments.inc()
        return latest


async def _write(stream: _Stream, message: agent_pb2.OperatorMessage, context: Context) -> None:
    stream.writing = asyncio.ensure_future(context.write(message))
    await asyncio.shield(stream.writing)
    stream.writing = None


def _bounds_before_admission(max_connections: int) -> list[tuple[str, int]]:
    return [
        ("grpc.max_allowed_incoming_connections", max_connections),
        ("grpc.server_handshake_timeout_ms", 15_000),
        ("grpc.max_connection_idle_ms", 15_000),  # Counted only while it has no call.
        ("grpc.max_concurrent_streams", CALLS_PER_CONNECTION),
        ("grpc.max_metadata_size", 8192),
        ("grpc.http2.bdp_probe", 0),  # Or gRPC would buffer megabytes that we have not asked for.
    ]


def _decode(data: bytes) -> agent_pb2.AgentMessage:
    try:
        return agent_pb2.AgentMessage.FromString(data)
    except DecodeError as error:
        raise RefusalError(Reason.PROTOCOL, "a message could not be decoded") from error
