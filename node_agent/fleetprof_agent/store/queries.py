"""Answers the operator's queries. Agents serve no profiles: they answer on the stream they dialled.

If the span reaches into the open interval, the engine writes that out first, so a pod that has just
been killed is there up to its last sample. The files are then read in a child process, which never
holds up sampling and is killed when the operator hangs up. Its CPU time is in the node's tax, and
in no policy's. Each part of the span without a profile is told as a gap, with its recorded cause.

Intervals are never split. One that reaches beyond the span is included whole, and the answer says
by how much.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from concurrent.futures import Future

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import MAX_FETCH_S, FetchFailure, GapReason
from fleetprof.api.reasons import AnswerReason
from fleetprof.coverage.gaps import Gap
from fleetprof_agent.store.child import QUERY, in_child
from fleetprof_agent.store.clock import read_clocks
from fleetprof_agent.store.compaction import Charge
from fleetprof_agent.store.filtering import check_recent
from fleetprof_agent.store.jobs import FetchError, Found, Query, QueryJob
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.query_limits import Flushes, QueryLimits
from fleetprof_agent.store.selection import Selection, is_written, query_from, select
from fleetprof_agent.targets.pods.recent import ByCgroupUid

Send = Callable[[bytes, agent_pb2.UploadEnd], Awaitable[None]]

_LONGEST_FLUSH_S = 30.0
_MAX_POLICIES_NAMED = 100
_REPLACED = (
    AnswerReason.POLICY_REPLACED,
    "Some samples are of an earlier policy of this name, which was deleted. Its target and rate "
    "may have been others. To leave them out, start the span at this policy's creation.",
)

logger = logging.getLogger(__name__)


class Queries:
    """For the event loop's thread."""

    def __init__(
        self,
        store: ProfileStore,
        flush: Callable[[str], Future[None]],
        charge: Charge,
        known_pods: Callable[[], ByCgroupUid] = dict,
        max_node_tax: float = 0.05,
    ) -> None:
        self._store, self._charge, self._known_pods = store, charge, known_pods
        self._flushes, self._limits = Flushes(flush), QueryLimits(max_node_tax)
        self.outcomes: Counter[str] = Counter()
        self.cpu_ns = 0

    async def answer(self, fetch: agent_pb2.Fetch, send: Send) -> None:
        """A query counts against the limits until `send` is done, since it holds the bytes."""
        wall_ns, boot_ns = read_clocks()
        now_ns = self._store.clock.setting.origin_ns + boot_ns
        began_s, outcome = time.monotonic(), "Cancelled"
        timeout_s = fetch.timeout_s if 0 < fetch.timeout_s < MAX_FETCH_S else MAX_FETCH_S
        try:
            with contextlib.ExitStack() as admission:
                try:
                    query = query_from(fetch, now_ns)._replace(known_pods=self._known_pods())
                    admission.enter_context(self._limits.admitted(query.confined_to))
                    selection, found, gaps = await self._find(query, timeout_s)
                    content, end = found.content, _ending(selection, found, gaps, now_ns)
                except FetchError as error:
                    failure = agent_pb2.Notice(reason=error.reason, message=error.message)
                    content, end = b"", agent_pb2.UploadEnd(failure=failure)
                end.clock_ns = wall_ns
                await send(content, end)
                outcome = end.failure.reason or "Answered"
        finally:
            self.outcomes[outcome] += 1
            fields = {"policy": fetch.policy[:320], "confined_to": fetch.confined_to[:63]}
            took_s = round(time.monotonic() - began_s, 3)
            logger.info("query", extra={**fields, "outcome": outcome, "seconds": took_s})

    async def _find(self, query: Query, timeout_s: float) -> tuple[Selection, Found, list[Gap]]:
        store, on_disk = self._store, self._store.on_disk
        holds = contextlib.ExitStack()
        try:
            async with asyncio.timeout(timeout_s):
                is_complete = await on_disk(lambda: is_written(store, query))
                flush_s = min(timeout_s / 2, _LONGEST_FLUSH_S)
                is_complete = is_complete or await self._flushes.done_within(query.policy, flush_s)
                async with self._limits.running(query.confined_to):
                    selection = await on_disk(lambda: select(store, query, is_complete, holds))
                    found = await self._read(selection.job) if selection.job.sources else Found()
                    known = selection.question, found.sampled, _unreadable(selection, found)
                    return selection, found, await on_disk(lambda: store.gaps(*known))
        except TimeoutError:
            message = "The agent ran out of time. Ask for a shorter span, or allow longer."
            raise FetchError(FetchFailure.TIMED_OUT, message) from None
        except OSError as error:
            message = f"The agent could not read its store: {error.strerror}."
            raise FetchError(FetchFailure.FAILED, message) from None
        finally:
            store.soon_on_disk(holds.close)  # After `select`, should that still be running.

    async def _read(self, job: QueryJob) -> Found:
        def spend(cpu_ns: int) -> None:
            self.cpu_ns += cpu_ns
            self._limits.spend(job.query.confined_to, cpu_ns)
            self._charge((), cpu_ns)

        async with in_child(QUERY, job, spend) as next_result:
            result = await next_result()
        if isinstance(result, Found):
            return result
        raise result or FetchError(
            FetchFailure.FAILED,
            "The process that reads the agent's store died, perhaps for lack of memory. "
            "Ask for a shorter span, or fewer pods.",
        )


def _unreadable(selection: Selection, found: Found) -> list[Gap]:
    """A file that the agent itself has removed meanwhile has its cause in the record."""
    return [
        *(Gap(*each[1:3], GapReason.CORRUPT) for each in found.corrupt),
        *(Gap(*each[1:3], GapReason.NEWER_FORMAT) for each in (*selection.newer, *found.newer)),
    ]


def _ending(
    selection: Selection, found: Found, gaps: list[Gap], now_ns: int
) -> agent_pb2.UploadEnd:
    start_ns, end_ns = selection.job.query.span
    doubts = (Gap(max(a, start_ns), min(b, end_ns), reason) for reason, (a, b) in found.doubts)
    sent = [
        agent_pb2.Gap(
            from_age_s=(now_ns - gap.start_ns) / 1e9,
            to_age_s=(now_ns - gap.end_ns) / 1e9,
            reason=gap.reason,
            lost=gap.is_loss,
            message=gap.message,
        )
        for gap in (*gaps, *doubts)
    ]
    notices = list(found.notices)
    if found.covered and min(found.covered)[0] < selection.created_ns:
        notices.append(_REPLACED)
    is_empty = bool(found.names) or not found.content
    edges_ns = [start_ns, end_ns, *(ns for each in found.covered for ns in each)]
    return agent_pb2.UploadEnd(
        bytes=len(found.content),
        gaps=sent,
        early_s=(start_ns - min(edges_ns)) / 1e9,
        late_s=(max(edges_ns) - end_ns) / 1e9,
        notices=[agent_pb2.Notice(reason=reason, message=text) for reason, text in notices],
        policies=selection.policies[:_MAX_POLICIES_NAMED],
        names=[*found.names, *check_recent(selection.job.query)] if is_empty else (),
    )
