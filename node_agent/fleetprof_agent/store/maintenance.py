"""Keeps the window in shape while the agent runs: ages it out, merges it, and books the cost.

Merging is work that a policy causes, so it is in that policy's tax. It comes in lumps, though, and
a lump in one interval could suspend a policy that is well within its budget. So each is charged
evenly, over as long as it took to build up. That holds for a day's backlog after an upgrade too.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from fleetprof.api.protocol import State
from fleetprof.coverage.timeline import Value
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.engine.profiler import Profiler
from fleetprof_agent.engine.snapshot import Snapshot
from fleetprof_agent.store.child import working_on
from fleetprof_agent.store.clock import boot_ns_at
from fleetprof_agent.store.jobs import Merged, MergeJob
from fleetprof_agent.store.observing import Observer, idle_policies
from fleetprof_agent.store.policy_folder import folder_name
from fleetprof_agent.store.profile_store import ProfileStore

_TIDY_EVERY_S = 60.0
_MERGE_EVERY_S = 3600.0
"""Starting a process costs more than an hour of a small policy's merges."""
_LONGEST_ROUND_S = 600.0
_SHORTEST_TERM_S = 300.0
_PATIENCE_WITH_READERS_S = 15

_Result = TypeVar("_Result")

logger = logging.getLogger(__name__)


@dataclass
class _Debt:
    folder: str
    left_ns: int
    ns_per_s: float
    paid_at_s: float


class Maintenance:
    """For the event loop's thread.

    `charge` books a child's CPU time to some policies, by UID, or with none as work done once.
    """

    def __init__(
        self,
        window: ProfileStore,
        charge: Callable[[Collection[str], int], None],
        excluded_namespaces: Collection[str] = (),
    ) -> None:
        self.window, self._charge = window, charge
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="window")
        self._observer = Observer(self._window_ns, excluded_namespaces)
        self._profiler: Profiler | None = None
        self._idle_at_stop: dict[str, Value] = {}
        self._turned_at_s = time.monotonic()
        self._debts: list[_Debt] = []
        self.merges = 0
        self.merge_cpu_ns = 0

    async def on_disk(self, work: Callable[[], _Result]) -> _Result:
        return await asyncio.wrap_future(self._disk.submit(work))

    def soon_on_disk(self, work: Callable[[], object]) -> None:
        self._disk.submit(work).add_done_callback(_log_failure)

    def assign(
        self, orders: Sequence[AssignedPolicy], away_since_s: float | None, is_stored: bool
    ) -> None:
        """Call before the engine hears of them."""
        policies, now_ns = self._observer.assigned(orders), self._window_ns(time.monotonic())
        away_since_ns = None if away_since_s is None else self._window_ns(away_since_s)
        self.soon_on_disk(lambda: self.window.assign(policies, now_ns, away_since_ns, is_stored))

    def on_turn(self, profiler: Profiler) -> None:
        """For the engine's thread."""
        times_s = profiler.swapped_at_s, self._turned_at_s
        self._profiler, self._turned_at_s = profiler, times_s[0]
        if (seen := self._observer.seen(profiler)) is not None:
            at_ns, previous_ns = map(self._window_ns, times_s)
            self.soon_on_disk(lambda: self.window.follow(seen, at_ns, previous_ns))

    def follow(self, snapshot: Snapshot) -> None:
        if self._debts:
            uids = (each.uid for each in snapshot.report.policies if each.state == State.PROFILING)
            self._pay({folder_name(snapshot.policies[uid].policy.full_name): uid for uid in uids})

    async def run(self) -> None:
        merged_at_s = time.monotonic() - _MERGE_EVERY_S
        while True:
            await asyncio.sleep(_TIDY_EVERY_S)
            since_s = time.monotonic() - merged_at_s
            try:
                if await self.look_after(since_s) or since_s >= _MERGE_EVERY_S:
                    merged_at_s = time.monotonic()
            except Exception:
                logger.exception("could not look after the window; sampling goes on")
                merged_at_s = time.monotonic()

    async def look_after(self, since_merging_s: float = _MERGE_EVERY_S) -> bool:
        """Returns whether there was a round of merges."""

        def tidy_and_plan() -> list[MergeJob]:
            self.window.tidy()
            if since_merging_s < _SHORTEST_TERM_S:
                return []
            return self.window.plan_merges(only_if_pressed=since_merging_s < _MERGE_EVERY_S)

        if jobs := await self.on_disk(tidy_and_plan):
            await self._merge(jobs, min(since_merging_s, _MERGE_EVERY_S))
            await self.on_disk(self.window.tidy)
        return bool(jobs)

    def before_stop(self) -> None:
        """Call before the engine is told to stop, so that what runs after this was not seen."""
        if self._profiler:
            self._idle_at_stop = idle_policies(self._profiler)

    async def close(self) -> None:
        """Call once the engine has ended."""
        stopped_ns = self._window_ns(self._profiler.swapped_at_s) if self._profiler else None
        await self.on_disk(lambda: self.window.close(stopped_ns, self._idle_at_stop))

    def _window_ns(self, monotonic_s: float) -> int:
        return self.window.origin_ns + boot_ns_at(monotonic_s)

    async def _merge(self, jobs: list[MergeJob], term_s: float) -> None:
        shares = Counter(dict.fromkeys((job.folder for job in jobs), 1))
        sampled_ns: Counter[str] = Counter()
        being_read: set[str] = set()

        def owe(cpu_ns: int) -> None:
            self.merge_cpu_ns += cpu_ns
            for folder, share in shares.items():
                owed_ns = cpu_ns * share // shares.total()
                ns_per_s = owed_ns / max(term_s, sampled_ns[folder] / 1e9)
                self._debts.append(_Debt(folder, owed_ns, ns_per_s, time.monotonic()))

        try:
            async with asyncio.timeout(_LONGEST_ROUND_S), working_on(jobs, owe) as child:
                while merged := await child.next_result():
                    shares[merged.folder] += merged.cpu_ns
                    sampled_ns[merged.folder] += sum(s.end_ns - s.start_ns for s in merged.sources)
                    if merged.folder not in being_read and not await self._commit(merged):
                        being_read.add(merged.folder)
        except OSError as error:
            logger.warning("merging is put off", extra={"error": repr(error)})

    async def _commit(self, merged: Merged) -> bool:
        """Returns False if readers were in the way for too long."""
        for _ in range(_PATIENCE_WITH_READERS_S):
            try:
                self.merges += await self.on_disk(lambda: self.window.commit(merged))
                return True
            except BlockingIOError:
                await asyncio.sleep(1)
        return False

    def _pay(self, uids: dict[str, str]) -> None:
        """What a policy that has stopped still owes is shown as work done once."""
        now_s = time.monotonic()
        for debt in self._debts:
            uid = uids.get(debt.folder)
            due_ns = round(debt.ns_per_s * (now_s - debt.paid_at_s)) if uid else debt.left_ns
            due_ns = min(due_ns, debt.left_ns)
            self._charge([uid] if uid else [], due_ns)
            debt.left_ns, debt.paid_at_s = debt.left_ns - due_ns, now_s
        self._debts = [each for each in self._debts if each.left_ns]


def _log_failure(done: Future[object]) -> None:
    if error := done.exception():
        logger.error("could not keep the window; sampling goes on", exc_info=error)
