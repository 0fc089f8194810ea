"""Puts plans into force in the kernel, and reads what was counted under the last one.

The settings, filters, ledgers and counts exist twice, as two map sets. To read, or to change
anything, the agent writes the plan into the idle set and points a map-in-map slot at it. That
update returns only when every program that saw the old set has finished. So each event is counted
whole under exactly one plan, reading never races with counting, and an edit loses nothing.

Both sets use the same buffers, and each record says which set it is from. To grow a buffer, the
idle set is given a new one, and the old one is drained and closed after the swap.
"""

import contextlib
import logging
import math
import platform
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from fleetprof.api.reasons import FailureReason
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.collectors.balance import BalanceCheck
from fleetprof_agent.collectors.buffers import Buffers
from fleetprof_agent.collectors.collector import Collector, Context, Swap
from fleetprof_agent.collectors.kept import KeptStacks
from fleetprof_agent.collectors.map_set import Counts, MapSet
from fleetprof_agent.collectors.maps import BYTES_PER_COUNT, MAP_SETS, MapGroup, Maps
from fleetprof_agent.collectors.perf_events import SUPPORTED_ARCHITECTURES
from fleetprof_agent.collectors.plan import FILLING, Plan, Reading
from fleetprof_agent.collectors.processes import Processes
from fleetprof_agent.collectors.records import RecordReader
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.collectors.stacks import StackTable
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem, ProblemError, explaining_refusals
from fleetprof_agent.unwind.late.finisher import Finisher
from fleetprof_agent.unwind.late.memory import Room
from fleetprof_agent.unwind.ranges import CodeRanges
from fleetprof_agent.unwind.unwinder import Unwinder
from fleetprof_agent.worker.scheduler import JobScheduler

_MAX_STREAMED = 100_000
_DRAIN_EVERY_S = 0.02

logger = logging.getLogger(__name__)


class Sampler:
    """Raises ProblemError when the kernel refuses; the plan in force then stays so.

    `listen` is given each descriptor that becomes readable when `drain` should be called.
    """

    def __init__(
        self,
        scheduler: JobScheduler,
        runtimes: Runtimes,
        meter: Meter,
        listen: Callable[[int], None],
        max_map_bytes: int,
    ) -> None:
        if platform.machine() not in SUPPORTED_ARCHITECTURES:
            message = f"The agent runs on x86-64 and aarch64, not on {platform.machine()}."
            raise ProblemError(FailureReason.UNSUPPORTED_ARCHITECTURE, message)
        self.scheduler, self._meter, self._max_map_bytes = scheduler, meter, max_map_bytes
        with explaining_refusals(), contextlib.ExitStack() as resources:
            self.maps = resources.enter_context(contextlib.closing(Maps()))
            self.programs = Programs(self.maps.fixed, scheduler.disk, meter)
            resources.callback(self.programs.close)
            self._code_ranges = CodeRanges(self.programs)
            resources.callback(self._code_ranges.close)
            self.unwinder = Unwinder(self.maps.unwind, scheduler, meter)
            room = Room(self.maps.keeping.refused)
            self.finisher = Finisher(
                self.programs, self.unwinder.tables, room, runtimes, scheduler, meter
            )
            self._kept = resources.enter_context(
                contextlib.closing(KeptStacks(self.maps.keeping.ring, self.finisher, meter))
            )
            self._context = Context(
                self.maps,
                self.programs,
                meter,
                max_map_bytes,
                self._catch_up,
                listen,
                scheduler,
                self.finisher,
            )
            self._collectors_maps = resources.enter_context(contextlib.closing(MapGroup()))
            # Whatever the policies take: it shows whether this kernel can run any programs.
            first = COLLECTORS[DEFAULT_KIND](self._context, self._collectors_maps)
            self._resources = resources.pop_all()
        self.collectors: dict[ProfileKind, Collector[Any]] = {DEFAULT_KIND: first}
        self.without_btf = self.programs.without_btf
        self.has_tables = not self.without_btf and platform.machine() == "x86_64"
        self.runtimes = runtimes
        runtimes.attach(self.programs, self._code_ranges)
        if not self.without_btf:
            self.finisher.load()
        map_sets = [MapSet(index, self.maps, self._new_table()) for index in MAP_SETS]
        self._active, self._idle = map_sets
        self._buffers = Buffers(self.maps.buffers, listen)
        listen(self._kept.fd)
        self._records = RecordReader(self._buffers, self._kept, map_sets, self.unwinder, meter)
        self._records.add(first)
        self._balance = BalanceCheck()
        self._holds_tables = False

    @property
    def plan(self) -> Plan:
        return self._active.plan

    @property
    def map_bytes(self) -> int:
        maps = self.maps.fixed.bytes + self.maps.counts.bytes + self.later_map_bytes
        return maps + self._buffers.bytes + self.unwinder.map_bytes

    @property
    def later_map_bytes(self) -> int:
        """Of the programs that are loaded apart from the rest, if at all."""
        return self.runtimes.map_bytes + self._code_ranges.map_bytes + self._collectors_maps.bytes

    @property
    def memory_is_short(self) -> bool:
        """Whether to swap before any interval ends, to bound the agent's own memory."""
        streamed = sum(map(len, self._active.streamed.values()))
        return self._active.table.is_full or streamed > _MAX_STREAMED

    @property
    def filling(self) -> set[str]:
        """The policies with autoGrow that need a swap now, to be read and to grow."""
        active, plan = self._active, self.plan
        ring_is_short = plan.ring_can_grow and active.ring and active.ring.fullest >= FILLING
        short = {uid for uid, stream in active.streams.items() if stream.fullest >= FILLING}
        return active.filling | {
            uid
            for uid, slot in plan.slots.items()
            if slot.auto_grow and (ring_is_short or (slot.can_grow and uid in short))
        }

    @property
    def problems(self) -> list[Problem]:
        of_collectors = [problem for each in self.collectors.values() for problem in each.problems]
        return [*of_collectors, *self.unwinder.problems, *self._balance.problems]

    def load(self, kind: ProfileKind) -> None:
        """Must come before a plan that has this kind. It takes seconds, and drains meanwhile."""
        if kind in self.collectors:
            return
        own = MapGroup()

        def make() -> Collector[Any]:
            with self._meter.preparing(), explaining_refusals():
                return COLLECTORS[kind](self._context, own)

        with ThreadPoolExecutor(1, thread_name_prefix=kind.lower()) as thread:
            making = thread.submit(make)
            while not wait([making], _DRAIN_EVERY_S).done:
                self.drain()
        if error := making.exception():
            own.close()
            raise error
        self.collectors[kind] = making.result()
        self._collectors_maps += own
        self._records.add(self.collectors[kind])
        logger.info("loaded the BPF programs for %s", kind.value)

    def drain(self) -> None:
        """Empties the buffers, and opens the binaries of new processes while they are there."""
        self._records.drain(self._active)

    def attend(self) -> None:
        """Call after `drain`, between swaps."""
        for collector in self.collectors.values():
            collector.attend()

    def swap(self, plan: Plan, cpus_changed: bool = False) -> Reading:
        try:
            with explaining_refusals():
                self._write_idle(plan, cpus_changed)
                swapped_at_s = time.monotonic()
                self.maps.active.set(0, self.maps.configs[self._idle.index].fd)
            self._active, self._idle = self._idle, self._active
            return self._read_idle(swapped_at_s)
        finally:
            self._release_unused()

    def release_tables(self) -> None:
        """Call now and then. They outlast the last policy by as long as its stacks need them."""
        self.finisher.review()
        if self._holds_tables and not self.plan.uses_tables and self.finisher.is_idle:
            self._holds_tables = False
            self._kept.forget_unclaimed(math.inf)
            self.unwinder.review(max_bytes=0)
            self.runtimes.review(is_sampling=bool(self.plan.slots))

    def close(self) -> None:
        for collector in self.collectors.values():
            collector.close()
        self.finisher.close()
        self.runtimes.close()
        self.unwinder.close()
        self._buffers.keep_only(None, ())
        self._resources.close()

    def _catch_up(self) -> None:
        self._records.catch_up(self._active)

    def _write_idle(self, plan: Plan, cpus_changed: bool) -> None:
        active, idle, collectors = self._active, self._idle, self.collectors.values()
        # A perf buffer dies with its CPU, as a timer does.
        found_dead = [each.detach_dead(cpus_changed) for each in collectors]
        reusable = {} if any(found_dead) else active.streams
        idle.use_ring(self._buffers.ring(plan.ring_bytes, active.ring))
        idle.streams = {
            uid: self._buffers.stream(uid, slot.buffer_pages, plan.cpus, reusable.get(uid))
            for uid, slot in plan.slots.items()
            if slot.buffer_pages
        }
        table = active.table
        if table.is_full or table.is_old or not plan.slots:
            table = self._new_table()
        epoch = (active.epoch + 1) % (1 << 32)
        config = idle.write(plan, table, epoch, with_start_times=not self.without_btf)
        if plan.uses_tables:
            self._holds_tables = True
            self.unwinder.review(self._bytes_for_tables(idle))
        for collector in collectors:
            collector.attach(plan, config)
        self.maps.configs[idle.index].set(0, config)

    def _read_idle(self, swapped_at_s: float) -> Reading:
        idle = self._idle
        reading = Reading(swapped_at_s, {uid: {} for uid in idle.plan.slots})
        counts = Counts(dict)
        if idle.ring and idle.plan.slots:
            self.drain()
            self._catch_up()
            counts = self._take_counts(idle)
            reading.ring_fullest, idle.ring.fullest = idle.ring.fullest, 0.0
        for uid, stream in idle.streams.items():
            reading.streams_fullest[uid], stream.fullest = stream.fullest, 0.0
        swap = Swap(idle, self._active, swapped_at_s, counts)
        for kind, collector in self.collectors.items():
            reading.node[kind], policies = collector.read(swap)
            for uid, policy in policies.items():
                reading.policies[uid][kind] = policy
        self._balance.settle(reading)
        return reading

    def _take_counts(self, map_set: MapSet) -> Counts:
        """Each policy is charged by its share of the stacks."""
        started_ns = time.thread_time_ns()
        counts = map_set.take_counts()
        spent_ns, uids = time.thread_time_ns() - started_ns, list(map_set.plan.slots)
        stacks: Counter[str] = Counter()
        for key, own in counts.items():
            stacks[uids[key % shared.MAX_POLICIES]] += len(own)
        for uid, own_stacks in stacks.items():
            self._meter.charge([uid], spent_ns * own_stacks // stacks.total())
        return counts

    def _release_unused(self) -> None:
        """Leaves nothing held that the active map set does not need."""
        active, idle, plan = self._active, self._idle, self.plan
        for collector in self.collectors.values():
            collector.detach(plan)
        idle.table, idle.streams = active.table, {}
        idle.streamed.clear()
        if active.ring:
            idle.use_ring(active.ring)
        self._buffers.keep_only(idle.ring, active.streams.values())
        if self.maps.counts[idle.index].entries > plan.map_entries:
            self.maps.resize_counts(idle.index, plan.map_entries)
        self.runtimes.review(is_sampling=bool(plan.slots) or not self.finisher.is_idle)
        self.release_tables()

    def _bytes_for_tables(self, map_set: MapSet) -> int:
        """What its plan leaves of the node's ceiling."""
        plan, streams = map_set.plan, sum(each.map_bytes for each in map_set.streams.values())
        taken = self.maps.fixed.bytes + plan.ring_bytes + plan.map_entries * BYTES_PER_COUNT
        return max(self._max_map_bytes - taken - streams - self.later_map_bytes, 1)

    def _new_table(self) -> StackTable:
        runtimes = self.runtimes.new_table()
        processes = Processes(self.scheduler.binaries, self.unwinder.follow, runtimes)
        return StackTable(processes, runtimes)
