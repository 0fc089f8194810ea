"""Finds the threads that are off the CPU already, which the hook never sees leave.

A census visits every thread of the node in the kernel, and puts it through the filter. It is taken
when a policy starts, is edited or has other targets, and when a process changes cgroups. On each
thread that is wanted it leaves a marker, which the hook sends to the agent when the thread runs.
From there on, the wait is like any block that has outlasted a swap. It counts from when the policy
began to cover it. One that ends in the moment before the census reaches it is not seen.

The census also settles the blocks that the agent has: one that its policy no longer targets ends,
and one that was read by other settings is read again and goes on.

It knows all threads that wait, so it thins none. Under thinning, a block that was drawn weighs one
from then on, as does one that was passed over. Totals thus stay right on average.

It runs on the engine's thread, in slices, and is work done once.
"""

import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from fleetprof.api.reasons import NoticeReason
from fleetprof_agent.collectors.map_set import MapSet
from fleetprof_agent.collectors.offcpu.blocks import OpenBlocks, View, Wait, monotonic_offset_ns
from fleetprof_agent.collectors.offcpu.iterator import Sleeper, ThreadIterator
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.offcpu.sleeping_stacks import SleepingStacks
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.system.problems import Problem

_RETRY_NS = 30_000_000_000

logger = logging.getLogger(__name__)


class _Policy(NamedTuple):
    settings: OffCpuSettings
    view: View
    targets: object
    covers_from_ns: int
    """When its targets last changed."""


class Census:
    """For the engine's thread. Its times are the kernel's."""

    def __init__(
        self, threads: ThreadIterator, blocks: OpenBlocks, stacks: SleepingStacks, preparation: Pace
    ) -> None:
        self._preparation = preparation
        self._threads, self._blocks, self._stacks = threads, blocks, stacks
        self._active: MapSet | None = None
        self._uids: list[str] = []
        self._policies: dict[str, _Policy] = {}
        self._swapped_ns = self._retry_at_ns = 0
        self._failure = threads.failure
        self._for_edits, self._for_others = Pace(0.02, burst_s=10), Pace(0.002, burst_s=0.5)
        """Pods and cgroups can change without end, and an edit should not wait behind them."""
        self._due: Pace | None = None
        self._paying = self._for_edits
        self._has_seen_move = False
        self.unsettled: set[str] = set()
        """The policies that have been edited, and may not want the blocks that they have."""

    @property
    def problems(self) -> list[Problem]:
        if not (self._failure and self._policies):
            return []
        message = (
            "OffCPU shows a thread only from its next block on, since the kernel would not list "
            f"those that are blocked already ({self._failure}). Report it with the output of "
            "`fleetprof doctor`."
        )
        return [Problem(NoticeReason.SLEEPERS_NOT_FOUND, message)]

    def follow(self, active: MapSet, settings: Mapping[str, OffCpuSettings], at_ns: int) -> None:
        """Call after each swap, once the blocks of the last plan have been counted."""
        plan, before, self._policies = active.plan, self._policies, {}
        edited, has_changed = set(), bool(plan.exporters) and self._uids != list(plan.slots)
        for uid, own in settings.items():
            slot, old = plan.slots[uid], before.get(uid)
            view, targets = View.of(slot), (slot.targets, plan.root_cgroup)
            from_ns = old.covers_from_ns if old and old.targets == targets else at_ns
            self._policies[uid] = _Policy(own, view, targets, from_ns)
            has_changed |= from_ns == at_ns
            if old is None or (old.settings.terms, old.view) != (own.terms, view):
                edited.add(uid)
        self._active, self._uids, self._swapped_ns = active, list(plan.slots), at_ns
        self.unsettled = (self.unsettled | edited) & settings.keys()
        if self._stacks.has_failed and at_ns >= self._retry_at_ns:
            self._stacks.has_failed, self._retry_at_ns, has_changed = False, at_ns + _RETRY_NS, True
        if edited or not settings:
            self._threads.stop()
            self._due = self._for_edits if edited else None
        elif has_changed or self._has_seen_move:
            self._due = self._due or self._for_others
        self._has_seen_move = False

    def note_move(self) -> None:
        # Once more after the next swap, since until then its newest blocks are the kernel's.
        self._has_seen_move = True
        if self._policies:
            self._due = self._due or self._for_others

    @property
    def has_work(self) -> bool:
        is_due = self._due is not None and self._due.next_start() <= time.monotonic()
        return is_due or self._threads.is_under_way

    def advance(self) -> None:
        """Takes one short step. Call only if it has work."""
        started_s = time.thread_time()
        try:
            if self._due and not self._threads.is_under_way:
                self._paying, self._due = self._due, None
                self._threads.start()
                self._stacks.start_afresh(time.monotonic_ns() - monotonic_offset_ns())
            for sleeper in self._threads.read():
                self._take(sleeper)
            self._failure = ""
        except OSError as error:
            logger.warning("could not list the blocked threads", extra={"error": error})
            self._failure = str(error)
            self._threads.stop()
            self._blocks.end_all_of(self.unsettled)
        if not self._threads.is_under_way:
            self.unsettled = set()
            self._stacks.start_afresh(0)
        for pace in (self._paying, self._preparation):
            pace.charge(time.thread_time() - started_s, time.monotonic(), self._policies.keys())

    def _take(self, sleeper: Sleeper) -> None:
        assert self._active
        sighting, marker, header = sleeper.sighting, sleeper.marker, sleeper.header
        covering = self._active.plan.uids_in(header.covered_by)
        covering = covering if len(covering) > 1 else []
        unread: dict[View, list[Wait]] = {}
        for at, uid in enumerate(self._uids):
            if not (policy := self._policies.get(uid)):
                continue
            wait = self._blocks.find(uid, marker.task, (marker.since_ns, sighting.begun_ns))
            if not sighting.wanted >> at & 1:
                if wait:
                    self._blocks.end(wait, sighting.moved_ns)
            elif sighting.unserved >> at & 1 and (wait := wait or self._begin(uid, sleeper)):
                wait.one_in = 1
                if not wait.is_read_as(policy.view, header.cgroup_id, covering):
                    unread.setdefault(policy.view, []).append(wait)
        for view, waits in unread.items():
            self._stacks.read(sleeper, view, waits, covering, self._active.table)

    def _begin(self, uid: str, sleeper: Sleeper) -> Wait | None:
        sighting, policy = sleeper.sighting, self._policies[uid]
        # A kernel that does not say when the thread left has it do so just before it was covered.
        from_ns = max(policy.covers_from_ns, sighting.moved_ns, sighting.left_ns)
        if policy.settings.one_in > 1:
            if sighting.left_ns > max(self._swapped_ns, sighting.moved_ns):
                return None  # The hook passed it over, and the kernel counts those that it drew.
            from_ns = max(from_ns, self._swapped_ns)
        if not sighting.is_marked:
            self._blocks.lose(uid, sleeper.marker.cpu)
            return None
        wait = Wait(sleeper.marker, uid, sighting.left_ns or from_ns, from_ns, policy.view)
        self._blocks.add(wait)
        return wait
