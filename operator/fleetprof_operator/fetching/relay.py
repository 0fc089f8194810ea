"""One fetch: asks a few nodes at a time, and frames what they upload. It parses no profile."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import Fetch, UploadEnd
from fleetprof.api.profile_request import RequestSpec
from fleetprof.api.reply import Absence, Missing, Plan
from fleetprof_operator.fetching import roll
from fleetprof_operator.fetching.audit import ANSWERED, FAILED
from fleetprof_operator.fetching.departures import Departures
from fleetprof_operator.fetching.uploads import AbsentError, Uploads
from fleetprof_operator.fleet import Fleet
from fleetprof_operator.resources import Moment

NODES_AT_ONCE = 32
FETCH_TIMEOUT_S = 600.0
STALL_S = 30.0
_POLL_S = 0.1


class CutError(Exception):
    """The reader has gone, or has stopped reading."""


class Relay:
    def __init__(
        self,
        fleet: Fleet,
        uploads: Uploads,
        departures: Departures,
        spec: RequestSpec,
        confined_to: str,
        created_s: float,
    ) -> None:
        self._fleet = fleet
        self._uploads = uploads
        self._departures = departures
        self._spec = spec
        self._confined_to = confined_to
        self._created_s = created_s
        self._query = Fetch(
            policy=spec.policy,
            kind=spec.profile,
            from_age_s=spec.from_age_ms / 1000,
            to_age_s=spec.to_age_ms / 1000,
            namespace=spec.namespace,
            workload=spec.workload,
            revision=spec.revision,
            pod=spec.pod,
            container=spec.container,
            confined_to=confined_to,
            timestamps=spec.timestamps,
        )
        self._deadline_s = time.monotonic() + FETCH_TIMEOUT_S
        self._writing = asyncio.Lock()
        self.outcomes: Counter[str] = Counter()
        self.bytes = 0

    async def run(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Write the whole reply, or raise CutError."""
        self._write = write
        wall = datetime.now(UTC) - timedelta(seconds=time.monotonic() - self._created_s)
        called = roll.call_roll(
            self._fleet,
            self._departures,
            self._uploads.lines,
            self._spec,
            Moment(self._created_s, wall),
        )
        plan = Plan(len(called.nodes), self._confined_to, called.departures_unknown)
        await self._send(reply.OPENING + reply.plan_frame(plan))
        slots = enumerate(called.nodes)
        workers = [asyncio.create_task(self._work(slots)) for _ in range(NODES_AT_ONCE)]
        try:
            while True:
                done, busy = await asyncio.wait(
                    workers, timeout=reply.WAITING_EVERY_S, return_when=asyncio.FIRST_EXCEPTION
                )
                for worker in done:
                    worker.result()
                if not busy:
                    break
                await self._send(reply.waiting_frame())
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
        await self._send(reply.end_frame(plan.nodes))

    async def _work(self, slots: Iterator[tuple[int, str]]) -> None:
        for slot, node in slots:
            try:
                end = await self._ask(slot, node)
            except AbsentError as absent:
                outcome: str = absent.reason
                frame = reply.missing_frame(slot, Missing(self._shown(node), outcome, str(absent)))
            else:
                outcome = FAILED if end.HasField("failure") else ANSWERED
                has_samples = outcome == ANSWERED and end.bytes > 0
                frame = reply.answer_frame(slot, node if has_samples else self._shown(node), end)
            await self._send(frame)
            self.outcomes[outcome] += 1
            await asyncio.sleep(0)  # A run of missing nodes waits for nothing else.

    async def _ask(self, slot: int, node: str) -> UploadEnd:
        async def take(chunk: bytes) -> None:
            await self._send(reply.chunk_frame(slot, chunk))
            self.bytes += len(chunk)

        fleet, lines = self._fleet, self._uploads.lines
        late = AbsentError(Absence.TIMED_OUT, "the fetch ran out of time: narrow it")
        if (left_s := self._deadline_s - time.monotonic()) <= 0:
            raise late
        try:
            async with asyncio.timeout(left_s):
                while roll.is_awaited(fleet, lines, node, time.monotonic()):
                    await asyncio.sleep(_POLL_S)
                if not roll.can_answer(fleet, lines, node):
                    raise AbsentError(*roll.absence_of(fleet, self._departures, lines, node))
                return await self._uploads.ask(lines[node], self._query, self._created_s, take)
        except TimeoutError:
            raise late from None

    def _shown(self, node: str) -> str:
        namespace = self._confined_to
        if not namespace or node in self._spec.nodes or roll.hosts(self._fleet, node, namespace):
            return node
        return ""

    async def _send(self, frame: bytes) -> None:
        """`write` takes the whole frame before it waits, so a cancellation never splits one."""
        async with self._writing:
            try:
                async with asyncio.timeout(STALL_S):
                    await self._write(frame)
            except (TimeoutError, OSError) as error:
                raise CutError from error
