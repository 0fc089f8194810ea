"""The agent's one stream to the operator. Sampling never depends on it.

Each attempt is a new connection, so that a Service picks an endpoint afresh. A standby's refusal
names the leader, which is dialled once, directly; whatever comes of that, the next attempt goes to
the Service again.
"""

import asyncio
import contextlib
import logging
import random
import re
import time
from collections.abc import Callable
from typing import Any

import grpc

from fleetprof import __version__
from fleetprof.api import agent_pb2
from fleetprof.api.protocol import (
    ADMITTED_KEY,
    AGENT_FEATURES,
    CONNECT_METHOD,
    LEADER_KEY,
    MAX_MESSAGE_BYTES,
    TOKEN_KEY,
)
from fleetprof.daemon.address import Address, parse_address
from fleetprof.daemon.backoff import Backoff
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof_agent.control.report_changes import may_leave_out
from fleetprof_agent.control.trust import Trust
from fleetprof_agent.control.uploads import Answer, Uploads
from fleetprof_agent.engine.loop import MAX_SLEEP_S
from fleetprof_agent.engine.snapshot import Snapshot

_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 5.0
_FIRST_DIAL_S, _LONGEST_DIAL_S = 1.5, 12.0
"""Short, since the endpoint may be dead; then longer, since the operator may just be busy."""
_STEADY_S = 10.0
"""A stream that ends sooner does not reset the backoff: two agents may be ousting each other."""
_MAX_CAUSES = 16
_TLS_FAILURE = re.compile(r"tls|ssl|handshake|certificate|peer name", re.IGNORECASE)
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    # The channel must not follow a proxy setting off this host, or out of the cluster.
    ("grpc.enable_http_proxy", 0),
)
# A leader whose node dies closes nothing, and must be missed before its Lease runs out. Over plain
# text there is no other node.
_TLS_PINGS, _PLAIN_PINGS = (("grpc.keepalive_time_ms", ms) for ms in (5_000, 30_000))

logger = logging.getLogger(__name__)


class Link:
    def __init__(
        self,
        operator: Address,
        node: str,
        on_assignment: Callable[[agent_pb2.Assignment], None],
        trust: Trust | None = None,
        answer: Answer | None = None,
    ) -> None:
        """Without `trust` the stream is plain text, and carries no token."""
        self._operator, self._node, self._on_assignment = operator, node, on_assignment
        self._trust, self._answer = trust, answer
        self._token = ""
        """The one that the operator was last sent, and so need not review again."""
        self._latest: Snapshot | None = None
        self._has_report = asyncio.Event()
        self._fewer_reports = False
        self._dials: dict[bool, Backoff] = {}
        """Apart for the Service and a named leader, which may be far busier than a standby."""
        self._connected_s = 0.0
        self.connected = False
        self.away_since_s: float | None = time.monotonic()
        """Since when an assignment may not have reached this agent."""

    def report(self, snapshot: Snapshot) -> None:
        """Each report is the whole state, so only the latest is ever kept."""
        self._latest = snapshot
        self._has_report.set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            if self._trust:
                group.create_task(self._trust.keep_fresh())
            await self._keep_dialling()

    async def _keep_dialling(self) -> None:
        backoff = Backoff(_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)
        logged: set[str] = set()
        while True:
            began_s = time.monotonic()
            cause, leader = await self._attempt(self._operator)
            if leader is not None and not self.connected:
                cause, _ = await self._attempt(leader)
            if self.connected:
                logged.clear()
                began_s = time.monotonic()
                if began_s - self._connected_s >= _STEADY_S:
                    backoff.reset()
            if cause not in logged and len(logged) < _MAX_CAUSES:
                logged.add(cause)
                fields = {"operator": str(self._operator), "cause": cause}
                logger.warning("no operator; sampling goes on as assigned", extra=fields)
            self.connected = False
            # Time spent waiting for an answer counts as backoff.
            due_s = began_s + backoff.fail()
            await asyncio.sleep(max(due_s - time.monotonic(), random.uniform(0, _FIRST_BACKOFF_S)))

    async def _attempt(self, address: Address) -> tuple[str, Address | None]:
        """Return why it ended, and the leader if a standby named one."""
        try:
            await self._stream(address)
        except grpc.aio.AioRpcError as error:
            details = error.details() or ""
            if self._trust and _TLS_FAILURE.search(details):
                self._trust.doubt()
            return f"{error.code().name}: {details}", self._leader_in(error)
        except TimeoutError:
            return f"{address} did not answer in time", None
        except FleetprofError as error:
            return str(error), None
        return "the operator ended the stream", None

    def _leader_in(self, error: grpc.aio.AioRpcError) -> Address | None:
        named = (error.trailing_metadata() or grpc.aio.Metadata()).get(LEADER_KEY)
        try:
            leader = parse_address(str(named or ""))
        except BadInputError:
            return None
        return leader if self._trust or leader.is_loopback else None

    async def _open(self, address: Address) -> grpc.aio.Channel:
        if self._trust is None:
            return grpc.aio.insecure_channel(str(address), (*_CHANNEL_OPTIONS, _PLAIN_PINGS))
        credentials = grpc.ssl_channel_credentials(await self._trust.authorities())
        name = ("grpc.ssl_target_name_override", self._trust.name)
        return grpc.aio.secure_channel(
            str(address), credentials, (*_CHANNEL_OPTIONS, _TLS_PINGS, name)
        )

    async def _stream(self, address: Address) -> None:
        token = self._token = self._trust.token() if self._trust else ""
        async with await self._open(address) as channel:
            call: Any = channel.stream_stream(
                CONNECT_METHOD,
                request_serializer=agent_pb2.AgentMessage.SerializeToString,
                response_deserializer=agent_pb2.OperatorMessage.FromString,
            )(metadata=((TOKEN_KEY, f"Bearer {token}"),) if token else ())
            await self._reach(call, is_service=address is self._operator)
            answered = asyncio.Event()
            sending = asyncio.create_task(self._send(call, answered))
            uploads = self._answer and Uploads(channel, self._node, self._answer)
            try:
                async for message in call:
                    answered.set()
                    if not self.connected:
                        logger.info("connected", extra={"operator": str(address)})
                        self.connected, self._connected_s = True, time.monotonic()
                    if message.HasField("assignment"):
                        self._fewer_reports = message.assignment.fewer_reports
                        self._on_assignment(message.assignment)
                        self.away_since_s = None
                    elif uploads and message.HasField("fetch"):
                        uploads.start(message.fetch, self._token)
            finally:
                self.away_since_s = self.away_since_s or time.monotonic()
                sending.cancel()
                if uploads:
                    uploads.cancel()

    async def _reach(self, call: Any, is_service: bool) -> None:
        dial = self._dials.pop(is_service, Backoff(_FIRST_DIAL_S, _LONGEST_DIAL_S))
        try:
            async with asyncio.timeout(dial.next_s):
                await call.wait_for_connection()
        except TimeoutError:
            dial.fail()
            self._dials[is_service] = dial
            raise

    async def _send(self, call: Any, answered: asyncio.Event) -> None:
        """A write that meets a refusal hides it behind INTERNAL, so each step awaits an answer."""
        # The receiving side learns why the stream broke.
        with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
            if self._trust and ADMITTED_KEY not in await call.initial_metadata():
                return
            hello = agent_pb2.Hello(node=self._node, agent_version=__version__)
            await call.write(agent_pb2.AgentMessage(hello=hello, sent_s=time.monotonic()))
            await answered.wait()
            while True:
                self._has_report.clear()
                # Reports are at most 30 s apart, and a token is replaced 2 minutes before its end.
                if (renewed := self._token_now()) not in ("", self._token):
                    await call.write(agent_pb2.AgentMessage(token=renewed))
                    self._token = renewed
                if sent := self._latest:
                    report = sent.report_now()
                    if self._answer:
                        report.host.features.extend(AGENT_FEATURES)
                    await call.write(agent_pb2.AgentMessage(report=report, sent_s=time.monotonic()))
                await self._next_is_due(sent)

    async def _next_is_due(self, sent: Snapshot | None) -> None:
        """With every other report left out, a measurement is still renewed before it is stale."""
        await self._has_report.wait()
        if self._fewer_reports and sent and self._latest and may_leave_out(self._latest, sent):
            self._has_report.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(sent.taken_at_s + MAX_SLEEP_S - time.monotonic()):
                    await self._has_report.wait()

    def _token_now(self) -> str:
        with contextlib.suppress(FleetprofError):  # The next attempt to connect reports it.
            return self._trust.token() if self._trust else ""
        return ""
