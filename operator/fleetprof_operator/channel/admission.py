"""Decides who gets a stream: only the leader admits anyone, and with TLS only on a token.

Nothing that a peer sends is read until its token has passed, so it costs one connection
and its headers. While no leader is known, a standby holds callers instead of refusing them: they
are then in place the moment that it wins, and the fleet doesn't redial meanwhile.

An agent sends each renewed token down its open stream, and the latest is reviewed again now and
then. Whoever can make a pod with the agents' ServiceAccount can speak for that pod's node alone.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from urllib.parse import unquote

from fleetprof.api.protocol import TOKEN_KEY
from fleetprof_operator.channel.refusals import Reason, RefusalError
from fleetprof_operator.channel.tokens import Tokens
from fleetprof_operator.kube.election import Leader
from fleetprof_operator.state.fleet import Fleet

MAX_WAITING = 10_000
_HOLD_S = 15.0
_UNREVIEWED_S = 600.0
"""How long a stream outlasts an API server that can't review its token."""


@dataclass
class Identity:
    """What a peer has proved. Without TLS, nothing."""

    node: str | None = None
    token: str = field(default="", repr=False)
    """The latest that it sent."""


class Admission:
    def __init__(self, tokens: Tokens | None) -> None:
        self.fleet: Fleet | None = None
        """Set while this replica leads."""
        self._tokens = tokens
        self._leader: Leader | None = None
        self._settled = asyncio.Event()
        self._waiting = 0

    def set_leader(self, fleet: Fleet | None, leader: Leader | None = None) -> None:
        self.fleet, self._leader = fleet, leader
        if fleet is None and leader is None:
            self._settled.clear()
        else:
            self._settled.set()

    @contextlib.contextmanager
    def count_waiting(self) -> Iterator[None]:
        if self._waiting >= MAX_WAITING:
            raise RefusalError(Reason.OVERLOADED, "too many peers are waiting to be admitted")
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1

    def leading(self) -> Fleet:
        if self.fleet is None:
            address = self._leader.address if self._leader else None
            raise RefusalError(Reason.STANDBY, "this operator is not the leader", leader=address)
        return self.fleet

    async def admit(self, peer: str, metadata: Iterable[tuple[str, str | bytes]]) -> Identity:
        if not self._settled.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_HOLD_S * random.uniform(0.8, 1.0)):
                    await self._settled.wait()
        self.leading()
        if self._tokens is None:
            return Identity()
        header = next((str(value) for key, value in metadata if key == TOKEN_KEY), "")
        token = header.removeprefix("Bearer ")
        return Identity(await self._tokens.node_of(token, unquote(peer).rpartition(":")[0]), token)

    async def recheck(self, identity: Identity, nodes: Callable[[], int]) -> None:
        """Raises RefusalError once the latest token has expired, or its pod has gone."""
        if self._tokens is None:
            await asyncio.Event().wait()
            return
        passed_s = time.monotonic()
        # The first wait is spread over the whole period, since a fleet connects all at once.
        share = random.uniform(0.1, 1.0)
        while True:
            await asyncio.sleep(self._tokens.recheck_after_s(nodes()) * share)
            share = random.uniform(0.9, 1.0)
            try:
                node = await self._tokens.node_of(identity.token, None)
            except RefusalError as refusal:
                overdue = time.monotonic() >= passed_s + _UNREVIEWED_S
                if overdue or refusal.reason is not Reason.REVIEW_FAILED:
                    raise
                continue
            if node != identity.node:
                raise RefusalError(
                    Reason.WRONG_NODE, f"the new token is for the node {node}, not {identity.node}"
                )
            passed_s = time.monotonic()
