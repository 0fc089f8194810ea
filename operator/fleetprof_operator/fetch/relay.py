"""One fetch: asks a few nodes at a time, and frames what they upload. It parses no profile."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import Fetch, UploadEnd
from fleetprof.api.protocol import NAMESPACE_UID_FEATURE
from fleetprof.api.reply import Absence, Answer, Missing, Plan
from fleetprof.coverage.shortfall import Asked, lacks
from fleetprof_operator.channel.uploads import AbsentError, Answered, Take, Uploads
from fleetprof_operator.fetch import expected_nodes
from fleetprof_operator.fetch.audit import ANSWERED, FAILED
from fleetprof_operator.fetch.first_release import FirstReleaseAgents
from fleetprof_operator.fetch.scope import Scope

NODES_AT_ONCE = 32
FETCH_TIMEOUT_S = 600.0
STALL_S = 30.0
_POLL_S = 0.1
_MAX_CAUSES = 32


class CutError(Exception):
    """The reader has gone, or has stopped reading."""


class Relay:
    def __init__(self, scope: Scope, uploads: Uploads) -> None:
        self._scope, self._uploads = scope, uploads
        self._fleet = scope.records.fleet
        self._first_release = FirstReleaseAgents(scope)
        self._deadline_s = time.monotonic() + FETCH_TIMEOUT_S
        self._writing = asyncio.Lock()
        self.outcomes: Counter[str] = Counter()
        self.causes: set[str] = set()
        """Why the reply is partial."""
        self.bytes = 0

    async def run(self, write: Callable[[bytes], Awaitable[None]]) -> None:
        """Write the whole reply, or raise CutError."""
        self._write, scope = write, self._scope
        expected = expected_nodes.nodes_to_ask(scope, self._uploads.streams)
        plan = Plan(
            len(expected.nodes),
            scope.confined_to,
            expected.departures_unknown,
            tuple(scope.refusals()),
            policy_exists=scope.policy is not None,
        )
        self._judge(plan)
        await self._send(reply.OPENING + reply.plan_frame(plan))
        slots = enumerate(expected.nodes)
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
            event: Answer | Missing
            try:
                end, sent_s = await self._ask(slot, node)
            except AbsentError as absent:
                outcome: str = absent.reason
                event = self._missing(node, absent)
                frame = reply.missing_frame(slot, event)
            else:
                outcome = FAILED if end.HasField("failure") else ANSWERED
                self._scope.explain_gaps(node, end, sent_s)
                has_samples = outcome == ANSWERED and end.bytes > 0
                event = Answer(node if has_samples else self._shown(node), b"", end)
                frame = reply.answer_frame(slot, event.node, end)
            await self._send(frame)
            self._judge(event)
            self.outcomes[outcome] += 1
            await asyncio.sleep(0)  # A run of missing nodes waits for nothing else.

    def _judge(self, event: reply.Event) -> None:
        asked = Asked(self._scope.start_s, self._scope.end_s, self._scope.created_s)
        for each in lacks(event, asked):
            if len(self.causes) < _MAX_CAUSES:
                self.causes.add(each.reason[:64])

    def _missing(self, node: str, absent: AbsentError) -> Missing:
        ages_s = [0.0, 0.0]
        if absent.reason in (Absence.LEFT_CLUSTER, Absence.AGENT_REMOVED):
            ages_s = [self._scope.created_s - at_s for at_s in self._scope.span_on(node)]
        return Missing(self._shown(node), absent.reason, str(absent), *ages_s)

    async def _ask(self, slot: int, node: str) -> Answered:
        async def take(chunk: bytes) -> None:
            await self._send(reply.chunk_frame(slot, chunk))
            self.bytes += len(chunk)

        fleet, streams, scope = self._fleet, self._uploads.streams, self._scope
        nothing = Answered(UploadEnd(), scope.created_s)
        if scope.start_s >= scope.end_s:
            return nothing
        late = AbsentError(Absence.TIMED_OUT, "the fetch ran out of time: narrow it")
        if (left_s := self._deadline_s - time.monotonic()) <= 0:
            raise late
        try:
            async with asyncio.timeout(left_s):
                was_awaited = False
                while expected_nodes.is_awaited(fleet, streams, node, time.monotonic()):
                    was_awaited = True
                    await asyncio.sleep(_POLL_S)
                if expected_nodes.can_answer(fleet, streams, node):
                    return await self._ask_agent(node, take)
        except TimeoutError:
            raise late from None
        if was_awaited and not scope.spec.nodes and not expected_nodes.is_missed(scope, node):
            return nothing  # Its pods have been looked at meanwhile.
        raise AbsentError(*expected_nodes.absence_of(fleet, scope.records.departures, node))

    async def _ask_agent(self, node: str, take: Take) -> Answered:
        scope, stream = self._scope, self._uploads.streams[node]
        is_current = NAMESPACE_UID_FEATURE in self._fleet.agents[node].head.host.features

        def ask(from_s: float, to_s: float, take: Take) -> Awaitable[Answered]:
            query = _query(scope, from_s, to_s, with_uid=is_current)
            return self._uploads.ask(stream, query, scope.created_s, take)

        needs_care = scope.tenancy and not is_current
        if needs_care and not scope.may_have_had(node, scope.start_s, scope.end_s):
            answered = Answered(UploadEnd(), scope.created_s)  # It would tell of others' drops.
        elif needs_care and self._first_release.may_hold_predecessor:
            answered = await self._first_release.ask(ask, take)
        else:
            answered = await ask(scope.start_s, scope.end_s, take)
        if not is_current:
            self._first_release.note_pauses(answered)
        return answered

    def _shown(self, node: str) -> str:
        scope = self._scope
        if not scope.tenancy or node in scope.spec.nodes or scope.has_hosted(node):
            return node
        return node if expected_nodes.hosts(self._fleet, node, scope.confined_to) else ""

    async def _send(self, frame: bytes) -> None:
        """`write` takes the whole frame before it waits, so a cancellation never splits one."""
        async with self._writing:
            try:
                async with asyncio.timeout(STALL_S):
                    await self._write(frame)
            except (TimeoutError, OSError) as error:
                raise CutError from error


def _query(scope: Scope, from_s: float, to_s: float, with_uid: bool) -> Fetch:
    spec = scope.spec
    query = Fetch(
        policy=spec.policy,
        kind=spec.profile,
        from_age_s=scope.created_s - from_s,
        to_age_s=max(scope.created_s - to_s, 0),
        namespace=spec.namespace,
        workload=spec.workload,
        revision=spec.revision,
        pod=spec.pod,
        container=spec.container,
        confined_to=scope.confined_to,
        timestamps=spec.timestamps,
    )
    if scope.tenancy and with_uid:
        query.confined_uid = scope.tenancy.uid
        query.confined_age_s = scope.created_s - scope.tenancy.created_s
    return query
