"""Merges files as they age, in a child process, and charges the policies for it.

Files that start in one block of time become one, once the block is old enough (`_TIERS`). Merges
run once an hour. They run up to every five minutes when much waits to be merged, or the store is
three quarters full, or its disk is full. A merged file takes effect by one rename, so an agent that
is killed meanwhile loses no sample and counts none twice.

Merging is work that a policy causes, so it is in that policy's tax. It comes in lumps, though, and
a lump in one interval could suspend a policy that is well within its budget. So each is charged
evenly, over as long as it took to build up. That holds for a day's backlog after an upgrade too.
"""

import asyncio
import functools
import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.stored import Stored, held_still
from fleetprof.profiles import packed
from fleetprof_agent.store.child import MERGE, in_child
from fleetprof_agent.store.folders import folder_name
from fleetprof_agent.store.jobs import Merged, MergeJob
from fleetprof_agent.store.profile_store import ProfileStore

_TIDY_EVERY_S = 60.0
_MERGE_EVERY_S = 3600.0
"""Starting a process costs more than an hour of a small policy's merges."""
_SOONEST_MERGE_S = 300.0
_LONGEST_ROUND_S = 600.0
_WAIT_FOR_READERS_S = 15
_WORTH_A_ROUND_BYTES = 16 << 20
"""Unmerged files take most of a large node's disk and of its queries' time."""
_MINUTE_NS = 60 * 10**9

Charge = Callable[[Collection[str], int], None]
"""Adds a child's CPU time to some policies, by UID, or with none to the node's one-time work."""

logger = logging.getLogger(__name__)


class _Tier(NamedTuple):
    level: int
    block_ns: int
    after_ns: int
    hurried_after_ns: int
    """For a policy that holds more than the average, in a store that is nearly full."""


_TIERS = (
    _Tier(2, 60 * _MINUTE_NS, 180 * _MINUTE_NS, 60 * _MINUTE_NS),
    _Tier(1, 5 * _MINUTE_NS, 30 * _MINUTE_NS, 5 * _MINUTE_NS),
)


@dataclass
class _Debt:
    folder: str
    left_ns: int
    ns_per_s: float
    paid_at_s: float


class Compactor:
    """For the event loop's thread."""

    def __init__(self, store: ProfileStore, charge: Charge) -> None:
        self._store, self._charge = store, charge
        self._debts: list[_Debt] = []
        self.merges = self.cpu_ns = 0

    async def run(self) -> None:
        merged_at_s = time.monotonic() - _MERGE_EVERY_S
        while True:
            await asyncio.sleep(_TIDY_EVERY_S)
            since_s = time.monotonic() - merged_at_s
            try:
                if await self.tidy_and_merge(since_s) or since_s >= _MERGE_EVERY_S:
                    merged_at_s = time.monotonic()
            except Exception:
                logger.exception("could not expire or merge stored profiles; sampling goes on")
                merged_at_s = time.monotonic()

    async def tidy_and_merge(self, since_merging_s: float = _MERGE_EVERY_S) -> bool:
        """Returns whether there was a round of merges."""
        store, is_early = self._store, since_merging_s < _MERGE_EVERY_S
        await store.on_disk(store.tidy)
        if since_merging_s < _SOONEST_MERGE_S:
            return False
        if jobs := await store.on_disk(lambda: plan_merges(store, only_if_pressed=is_early)):
            await self._merge(jobs, min(since_merging_s, _MERGE_EVERY_S))
            await store.on_disk(store.tidy)
        return bool(jobs)

    def charge_due(self, sampling: Mapping[str, str]) -> None:
        """Takes the UIDs of the policies that sample, by name. The node pays for the others."""
        now_s, uids = time.monotonic(), {folder_name(name): uid for name, uid in sampling.items()}
        for debt in self._debts:
            uid = uids.get(debt.folder)
            due_ns = round(debt.ns_per_s * (now_s - debt.paid_at_s)) if uid else debt.left_ns
            due_ns = min(due_ns, debt.left_ns)
            self._charge([uid] if uid else [], due_ns)
            debt.left_ns, debt.paid_at_s = debt.left_ns - due_ns, now_s
        self._debts = [each for each in self._debts if each.left_ns]

    async def _merge(self, jobs: list[MergeJob], term_s: float) -> None:
        shares = Counter(dict.fromkeys((job.folder for job in jobs), 1))
        sampled_ns: Counter[str] = Counter()
        being_read: set[str] = set()

        def owe(cpu_ns: int) -> None:
            self.cpu_ns += cpu_ns
            for folder, share in shares.items():
                owed_ns = cpu_ns * share // shares.total()
                ns_per_s = owed_ns / max(term_s, sampled_ns[folder] / 1e9)
                self._debts.append(_Debt(folder, owed_ns, ns_per_s, time.monotonic()))

        try:
            async with asyncio.timeout(_LONGEST_ROUND_S), in_child(MERGE, jobs, owe) as next_result:
                while merged := await next_result():
                    shares[merged.folder] += merged.cpu_ns
                    sampled_ns[merged.folder] += sum(s.end_ns - s.start_ns for s in merged.sources)
                    if merged.folder not in being_read and not await self._commit(merged):
                        being_read.add(merged.folder)
        except OSError as error:
            logger.warning("merging is put off", extra={"error": repr(error)})

    async def _commit(self, merged: Merged) -> bool:
        """Returns False if readers were in the way for too long."""
        for _ in range(_WAIT_FOR_READERS_S):
            try:
                self.merges += await self._store.on_disk(lambda: commit(self._store, merged))
                return True
            except BlockingIOError:
                await asyncio.sleep(1)
        return False


def plan_merges(store: ProfileStore, only_if_pressed: bool) -> list[MergeJob]:
    with store.locked(saving=False):
        folders, used_bytes = store.folders, store.folders.used_bytes
        is_pressed = store.evictor.was_disk_full_lately or used_bytes > 0.75 * folders.max_bytes
        if only_if_pressed and not is_pressed and used_bytes < _WORTH_A_ROUND_BYTES:
            return []
        now_ns, jobs, job_bytes = store.clock.now_ns(), [], 0
        for name, folder in folders.items():
            hurried = is_pressed and folder.used_bytes * len(folders) >= used_bytes
            # Files in another format stay as they are, for the release that wrote them.
            own = [each for each in folder.files if each.suffix == packed.SUFFIX]
            for level, group in _groups(own, now_ns, hurried):
                for run in (each for each in store.split_for_merge(name, group) if len(each) > 1):
                    sources = list(map(folder.source, run))
                    jobs.append(MergeJob(name, level, sources, store.node, store.clock.skew_ns))
                    job_bytes += sum(folder.files[each] for each in run)
    is_due = job_bytes >= _WORTH_A_ROUND_BYTES or (is_pressed and job_bytes >= used_bytes / 8)
    return jobs if is_due or not only_if_pressed else []


def commit(store: ProfileStore, merged: Merged) -> bool:
    """Raises OSError, which is BlockingIOError while the folder is being read."""
    with store.locked():
        folder = store.folders.get(merged.folder)
        if folder is None or any(each not in folder.files for each in merged.sources):
            return False  # Evicted meanwhile, and recorded as such.
        sound = [each for each in merged.sources if each not in merged.corrupt]
        if merged.stored and store.split_for_merge(folder.name, sound) != [sound]:
            return False
        with held_still(folder.path, to_merge=True):
            for each in merged.corrupt:
                is_there = os.path.lexists(path := folder.path_of(each))
                logger.error("a profile is corrupt or gone", extra={"path": path})
                reason = GapReason.CORRUPT if is_there else GapReason.REMOVED
                store.evictor.discard(folder, [each], reason)
            if merged.stored:
                write = functools.partial(folder.write, merged.stored, merged.content)
                store.evictor.write(write, len(merged.content))
        store.evictor.shrink_to_ceiling()
        return merged.stored is not None


def _groups(
    files: Iterable[Stored], now_ns: int, hurried: bool
) -> Iterator[tuple[int, list[Stored]]]:
    """Each with the level that it reaches. No other file of its kind has a number in between."""

    def place(stored: Stored) -> tuple[str, int, int]:
        for level, block_ns, after_ns, hurried_after_ns in _TIERS:
            block = stored.start_ns // block_ns
            if now_ns - (block + 1) * block_ns >= (hurried_after_ns if hurried else after_ns):
                return stored.kind, level, block
        return stored.kind, 0, 0

    in_order = sorted(files, key=lambda each: (each.kind, each.first))
    for (_, level, _), run in groupby(in_order, place):
        group = list(run)
        levels = [each.level for each in group]
        if len(group) > 1 and min(levels) < level and max(levels) <= level:
            yield level, group
