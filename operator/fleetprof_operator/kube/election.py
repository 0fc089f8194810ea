"""Elects one leader among the replicas, with a Lease.

No replica reads another's clock. A standby takes the Lease once it has itself seen it unchanged
for the whole duration. The leader counts from just before it sent its last renewal, which is
earlier than any standby can have seen it, and stops well short of the duration. Every write names
the version that it read, so of two candidates one fails.

The leader renews every 2 s, and after 7 s without success stops writing and ends its streams. A
standby looks every second, and takes the Lease after 10 s, or at once when it has been released.
Every write of the leader's asks `leads` first, so one that was frozen writes nothing when it wakes.
"""

import asyncio
import contextlib
import logging
import random
import secrets
import time
from collections.abc import Callable
from datetime import UTC, datetime
from http import HTTPStatus
from typing import Any, NamedTuple

from fleetprof.api.names import GROUP
from fleetprof.daemon.address import Address, parse_address
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_operator.kube.client import Kube, Resource
from fleetprof_operator.logs import FailureLog
from fleetprof_operator.options import LeaseOptions

ADDRESS = f"{GROUP}/address"
PROCESS = f"{GROUP}/process"
"""Tells a restarted container from its predecessor, and two replicas that share an identity."""
_LONGEST_DURATION_S = 60

logger = logging.getLogger(__name__)


class Timing(NamedTuple):
    duration_s: int = 10
    deadline_s: float = 7.0
    """A leader that has not renewed for this long stops."""
    renew_s: float = 2.0
    poll_s: float = 1.0


class Leader(NamedTuple):
    """Another replica, which has renewed lately."""

    address: Address | None


class Election:
    def __init__(
        self, kube: Kube, options: LeaseOptions, port: int, timing: Timing | None = None
    ) -> None:
        self._kube = kube
        self._options = options
        self._timing = timing or Timing()
        path = f"/apis/coordination.k8s.io/v1/namespaces/{options.namespace}/leases"
        self._leases = Resource("Lease", path)
        host = options.advertised_host
        self._address = str(Address(host, port)) if host else ""
        self._process = secrets.token_hex(8)
        self._lease: dict[str, Any] | None = None
        self._changed_s = float("-inf")
        self._renewed_s = float("-inf")
        self._was_held = False
        """By another, when last seen. Deleting the Lease does not stop its holder at once."""

    def leads(self) -> bool:
        """Judged by the clock, so it is right even just after the process was frozen."""
        return time.monotonic() < self._renewed_s + self._timing.deadline_s

    async def check(self) -> None:
        """Raises FleetprofError where the Lease can't be read."""
        try:
            await self._read()
        except ApiError as error:
            raise FleetprofError(f"cannot read the Lease: {error}. See docs/install.md") from error

    async def win(self, tell: Callable[[Leader | None], None]) -> None:
        """Return as the leader. Until then, `tell` hears who is."""
        failures = FailureLog(logger, "cannot stand for election; will retry")
        while True:
            try:
                async with asyncio.timeout(self._timing.deadline_s - self._timing.renew_s):
                    await self._read()
                    if self._is_free():
                        await self._claim()
                        return
                failures.clear()
            except (ApiError, TimeoutError) as error:
                if getattr(error, "status", None) != HTTPStatus.CONFLICT:  # Another was faster.
                    failures.add(str(error) or "no answer in time")
            tell(self._other_leader())
            await asyncio.sleep(self._timing.poll_s * random.uniform(0.7, 1.0))

    async def hold(self) -> str:
        """Renew the Lease. Return why this replica no longer leads."""
        timing, cause = self._timing, "no answer in time"
        pause_s = timing.renew_s
        while self.leads():
            left_s = self._renewed_s + timing.deadline_s - time.monotonic()
            try:
                # Shorter than all that is left, so that one dead connection isn't the end.
                async with asyncio.timeout(min(left_s, pause_s + timing.deadline_s / 2)):
                    await asyncio.sleep(pause_s)
                    if not await self._renew():
                        cause = "another replica holds the Lease"
                        break
                pause_s = timing.renew_s
            except (ApiError, TimeoutError) as error:
                cause, pause_s = str(error) or "no answer in time", timing.renew_s / 8
        self._renewed_s = float("-inf")
        return cause

    async def release(self) -> None:
        """Let a standby take over at once. Call it only after the last write."""
        self._renewed_s = float("-inf")
        if not self._is_ours():
            return
        try:
            async with asyncio.timeout(self._timing.deadline_s / 2):
                await self._read()  # A renewal may have been cancelled on its way.
                if self._lease is not None and self._is_ours():
                    await self._write({"holderIdentity": ""}, {ADDRESS: "", PROCESS: ""})
                    logger.info("released the Lease")
        except (ApiError, TimeoutError) as error:
            logger.warning("cannot release the Lease; it will expire", extra={"error": str(error)})

    async def _renew(self) -> bool:
        try:
            await self._claim()
        except ApiError as error:
            if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.NOT_FOUND):
                raise
            await self._read()
            if self._lease is not None and not self._is_ours():
                return False
            await self._claim()
        return True

    async def _read(self) -> None:
        self._note(await self._kube.get(self._leases, self._options.name))

    def _note(self, lease: dict[str, Any] | None) -> None:
        if _version(lease) != _version(self._lease):
            self._changed_s = time.monotonic()
        self._lease = lease
        if lease is not None:
            # One that releases the Lease clears both. Anyone else who clears the holder doesn't.
            taken = self._spec().get("holderIdentity") or self._annotation(PROCESS)
            self._was_held = bool(taken) and not self._is_ours()

    def _spec(self) -> dict[str, Any]:
        return (self._lease or {}).get("spec") or {}

    def _annotation(self, key: str) -> str:
        metadata = (self._lease or {}).get("metadata", {})
        return str((metadata.get("annotations") or {}).get(key, ""))

    def _is_ours(self) -> bool:
        holder = self._spec().get("holderIdentity")
        return holder == self._options.identity and self._annotation(PROCESS) == self._process

    def _is_free(self) -> bool:
        stated_s = min(self._spec().get("leaseDurationSeconds") or 0, _LONGEST_DURATION_S)
        wait_s = max(stated_s, self._timing.duration_s)
        return not self._was_held or time.monotonic() >= self._changed_s + wait_s

    def _other_leader(self) -> Leader | None:
        quiet_s = time.monotonic() - self._changed_s
        if not self._was_held or quiet_s > self._timing.renew_s + self._timing.poll_s:
            return None
        with contextlib.suppress(BadInputError):
            return Leader(parse_address(self._annotation(ADDRESS)))
        return Leader(None)

    async def _claim(self) -> None:
        began_s = time.monotonic()
        # For people; no replica reads it.
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {
            "holderIdentity": self._options.identity,
            "leaseDurationSeconds": self._timing.duration_s,
            "renewTime": now,
        }
        if not self._is_ours():
            transitions = self._spec().get("leaseTransitions", -1) + 1
            spec |= {"acquireTime": now, "leaseTransitions": transitions}
        await self._write(spec, {ADDRESS: self._address, PROCESS: self._process})
        self._renewed_s = began_s

    async def _write(self, spec: dict[str, Any], annotations: dict[str, str]) -> None:
        name = self._options.name
        metadata: dict[str, Any] = dict(self._lease["metadata"]) if self._lease else {"name": name}
        metadata["annotations"] = (metadata.get("annotations") or {}) | annotations
        body = {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": metadata,
            "spec": self._spec() | spec,
        }
        self._note(await self._kube.save(self._leases, body))


def _version(lease: dict[str, Any] | None) -> str | None:
    return lease["metadata"]["resourceVersion"] if lease else None
