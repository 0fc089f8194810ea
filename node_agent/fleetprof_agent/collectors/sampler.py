"""Puts plans into force in the kernel, and reads what was counted under the last one.

The settings, filters, ledgers and counts exist on two sides. To read, or to change anything, the
agent writes the plan into the idle side and points a map-in-map slot at it. That update returns
only when every tick that saw the old side has finished. So each tick is counted whole under
exactly one plan, reading never races with counting, and an edit loses nothing.

Both sides use the same buffers, and each record says which side it is from. To grow a buffer, the
idle side is given a new one, and the old one is drained and closed after the swap.
"""

import contextlib
import platform
import time
from collections import Counter
from collections.abc import Callable, Collection

from fleetprof_agent.bpfload.layout import layout_of, shared
from fleetprof_agent.bpfload.libbpf import ProgramType, possible_cpus
from fleetprof_agent.bpfload.programs import Programs
from fleetprof_agent.collectors.balance import BalanceCheck
from fleetprof_agent.collectors.buffers import Ring, Stream, stream_bytes
from fleetprof_agent.collectors.maps import BYTES_PER_COUNT, SIDES, Maps
from fleetprof_agent.collectors.offcpu import switches
from fleetprof_agent.collectors.offcpu.blocks import OpenBlocks, unpack_block
from fleetprof_agent.collectors.offcpu.hook import Hook, needs_btf
from fleetprof_agent.collectors.oncpu.timers import SUPPORTED_ARCHITECTURES, Timers
from fleetprof_agent.collectors.plan import FILLING, Plan, Reading
from fleetprof_agent.collectors.side import Side
from fleetprof_agent.collectors.stacks import StackTable, unpack_header, unpack_runtime_record
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import ProblemError, explaining_refusals
from fleetprof_agent.unwind.ranges import CodeRanges
from fleetprof_agent.unwind.unwinder import Unwinder
from fleetprof_agent.worker.scheduler import JobScheduler

_MAX_STREAMED = 100_000
_NOTICE = layout_of(shared.filling_notice)
_STREAMED = layout_of(shared.stream_sample)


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
            raise ProblemError("UnsupportedArchitecture", message)
        self.scheduler, binaries = scheduler, scheduler.binaries
        self._binaries, self._meter, self._listen = binaries, meter, listen
        with explaining_refusals(), contextlib.ExitStack() as resources:
            self.maps = resources.enter_context(contextlib.closing(Maps()))
            self.programs = Programs(self.maps.named_in_programs, scheduler.disk, meter)
            resources.callback(self.programs.close)
            fds = self.programs.load_collector("oncpu", ProgramType.PERF_EVENT)
            self._code_ranges = resources.enter_context(
                contextlib.closing(CodeRanges(self.programs))
            )
            self._resources = resources.pop_all()
        self.timers = Timers(fds["oncpu_filter"])
        self.calibration_program_fd = fds["oncpu_calibrate"]
        self.without_btf = self.programs.without_btf
        self.has_tables = not self.without_btf and platform.machine() == "x86_64"
        self._max_map_bytes = max_map_bytes
        self.unwinder = Unwinder(self.maps.unwind, scheduler, meter)
        self.runtimes = runtimes
        runtimes.attach(self._code_ranges)
        self._sides = [Side(index, self.maps, self._new_table()) for index in SIDES]
        self._active = self._sides[0]
        self._rings: list[Ring] = []
        self._streams: dict[Stream, str] = {}
        self.hook: Hook | None = None
        self.open_blocks = OpenBlocks()
        self.balance = BalanceCheck()

    @property
    def plan(self) -> Plan:
        return self._active.plan

    @property
    def map_bytes(self) -> int:
        streams = sum(stream_bytes(each.pages, len(each.cpus)) for each in self._streams)
        rings = sum(ring.map.bytes for ring in self._rings)
        return self.maps.bytes + streams + rings + self.unwinder.bytes + self.later_map_bytes

    @property
    def later_map_bytes(self) -> int:
        """Of the programs that are loaded only when they are needed."""
        runtimes = self.runtimes.map_bytes + self._code_ranges.map_bytes
        return runtimes + (self.hook.map_bytes if self.hook else 0)

    @property
    def memory_is_short(self) -> bool:
        """Whether to swap before any interval ends, to bound the agent's own memory."""
        streamed = sum(map(len, self._active.streamed.values()))
        streamed += len(self._active.streamed_blocks)
        return self._active.table.is_full or streamed > _MAX_STREAMED

    @property
    def filling(self) -> set[str]:
        """The policies with autoGrow that need a swap now, to be read and to get more room."""
        side = self._active
        ring_is_short = side.plan.ring_can_grow and side.ring and side.ring.fullest >= FILLING
        short = {uid for uid, stream in side.streams.items() if stream.fullest >= FILLING}
        return side.filling | {
            uid
            for uid, slot in side.plan.slots.items()
            if slot.auto_grow and (ring_is_short or (slot.can_grow and uid in short))
        }

    def drain(self) -> None:
        """Empties the buffers, and opens the binaries of new processes while they are there."""
        for ring in self._rings:
            self._drain_ring(ring)
        for stream, uid in self._streams.items():
            with self._meter.working_for([uid]):
                samples, blocks = stream.read()
                for sample in _STREAMED.iter_unpack(b"".join(samples)):
                    self._sides[sample[1]].streamed.setdefault(uid, []).append(sample)
                for block in map(unpack_block, blocks):
                    self._sides[block.epoch != self._sides[0].epoch].streamed_blocks.append(block)

    def load_hook(self) -> None:
        """Must come before a plan that needs it."""
        if self.without_btf:
            raise needs_btf(self.without_btf)
        self.hook = Hook(self.programs, self._meter, self._max_map_bytes, self.drain)

    def swap(self, plan: Plan, suspect_cpus: Collection[int] = ()) -> Reading:
        """Timers on `suspect_cpus` are checked, and replaced if their CPU has been offline."""
        old, new = self._active, self._sides[1 - self._active.index]
        try:
            with explaining_refusals():
                self._prepare(new, plan, cpu_was_away=self.timers.close_stopped(suspect_cpus))
                if plan.uses_tables:
                    self.unwinder.review(self._room_for_tables(new))
                self.timers.start(plan.rates_hz, plan.cpus)
                if self.hook and plan.needs_hook:
                    self.hook.attach()
                swapped_at_s = time.monotonic()
                self.maps.active.set(0, self.maps.side_configs[new.index].fd)
            self._active = new
            throttled_ns = self.timers.take_throttled_ns()
            self.timers.keep_only(plan.rates_hz, plan.cpus)
            reading = self._read(old, swapped_at_s)
            for uid, slot in old.plan.slots.items():
                reading.policies[uid].throttled_ns = throttled_ns.get(slot.frequency_hz, {})
            self.balance.settle(reading)
            return reading
        finally:
            self._release_unused()
            self.runtimes.review(is_sampling=bool(self.plan.slots))
            if not self.plan.uses_tables:
                self.unwinder.review(max_bytes=0)

    def close(self) -> None:
        self.timers.keep_only((), ())
        self.runtimes.close()
        if self.hook:
            self.hook.close()
        self.unwinder.close()
        for ring in self._rings:
            ring.close()
        for stream in self._streams:
            stream.close()
        self._resources.close()

    def _drain_ring(self, ring: Ring) -> None:
        started_ns = time.thread_time_ns()
        wanted_by: Counter[tuple[int, int]] = Counter()
        for record in ring.read():
            tag = record[0]
            if tag == shared.RECORD_STACK:
                header = unpack_header(record)
                side, covered_by = self._sides[header.side], header.covered_by
                covering = side.uids_in(covered_by) if covered_by else ()
                side.table.add(header, record, covering, side.uids_in)
                wanted_by[header.side, header.policies] += 1
            elif tag == shared.RECORD_RUNTIME:
                header = unpack_runtime_record(record)
                self._sides[header.side].table.add_runtime_record(header, record)
                wanted_by[header.side, header.policies] += 1
            elif tag == shared.RECORD_FILLING:
                _, index, policy = _NOTICE.unpack(record)
                self._sides[index].filling.update(self._sides[index].uids_in(1 << policy))
            elif tag == shared.RECORD_TABLE_WANTED:
                with self._meter.preparing():
                    self.unwinder.take_notice(record)
            elif tag == shared.RECORD_BLOCK:
                self.open_blocks.note_end(record)
                wanted_by[self._active.index, self._active.off_cpu_mask] += 1
        spent_ns, records = time.thread_time_ns() - started_ns, wanted_by.total()
        for (index, mask), count in wanted_by.items():
            self._meter.charge(self._sides[index].uids_in(mask), spent_ns * count // records)

    def _prepare(self, side: Side, plan: Plan, cpu_was_away: bool) -> None:
        ring, table = self._active.ring, self._active.table
        if ring is None or ring.map.entries != plan.ring_bytes:
            ring = Ring(plan.ring_bytes)
            self._rings.append(ring)
            self._listen(ring.map.fd)
        side.use_ring(ring)
        side.streams = {}
        for uid, slot in plan.slots.items():
            if slot.buffer_pages:
                # A perf buffer dies with its CPU, as a timer does.
                stream = None if cpu_was_away else self._active.streams.get(uid)
                if stream is None or (stream.pages, stream.cpus) != (slot.buffer_pages, plan.cpus):
                    stream = self._open_stream(uid, slot.buffer_pages, plan.cpus)
                side.streams[uid] = stream
        if table.is_full or table.is_old or not plan.slots:
            table = self._new_table()
        epoch = (self._active.epoch + 1) % (1 << 32)
        side.write(plan, table, epoch, with_start_times=not self.without_btf)

    def _room_for_tables(self, side: Side) -> int:
        """What its plan leaves of the node's ceiling."""
        plan = side.plan
        streams = sum(stream_bytes(each.pages, len(each.cpus)) for each in side.streams.values())
        taken = self.maps.fixed_bytes + plan.ring_bytes + plan.map_entries * BYTES_PER_COUNT
        return max(self._max_map_bytes - taken - streams - self.later_map_bytes, 1)

    def _new_table(self) -> StackTable:
        return StackTable(self._binaries, self.unwinder.follow, self.runtimes.new_table())

    def _open_stream(self, uid: str, pages: int, cpus: tuple[int, ...]) -> Stream:
        taken = {stream.first_key for stream in self._streams}
        keys = range(0, self.maps.buffers.entries, possible_cpus())
        stream = Stream(self.maps.buffers, next(k for k in keys if k not in taken), pages, cpus)
        self._streams[stream] = uid
        for fd in stream.fds:
            self._listen(fd)
        return stream

    def _read(self, side: Side, swapped_at_s: float) -> Reading:
        reading = side.take_ledgers(swapped_at_s)
        if self.hook and self.hook.is_attached:
            switches.take_ledgers(self.hook, side, reading)
        if side.ring is None or not side.plan.slots:
            return reading
        self.drain()
        started_ns = time.thread_time_ns()
        side.take_stacks(reading, self.drain)
        spent_ns = time.thread_time_ns() - started_ns
        weights = {
            uid: sum(each.weight for each in policy.of_each_kind)
            for uid, policy in reading.policies.items()
        }
        for uid, weight in weights.items():
            self._meter.charge([uid], spent_ns * weight // max(sum(weights.values()), 1))
        if self.hook and side.plan.needs_hook:
            blocks = self.open_blocks
            with self._meter.working_for(side.uids_in(side.off_cpu_mask)):
                switches.take_blocks(self.hook, blocks, side, reading, self.plan, self._catch_up)
                if side.table is not self._active.table:
                    blocks.let_go_of_tables()
        reading.ring_fullest, side.ring.fullest = side.ring.fullest, 0.0
        for uid, stream in side.streams.items():
            reading.policies[uid].stream_fullest, stream.fullest = stream.fullest, 0.0
        return reading

    def _catch_up(self) -> None:
        """A record that another CPU is still writing hides the finished ones behind it."""
        for ring in self._rings:
            read, reserved = ring.positions()
            while read < reserved:
                self._drain_ring(ring)
                read = ring.positions()[0]

    def _release_unused(self) -> None:
        """Leaves the idle side holding nothing that the active one does not."""
        active, idle = self._active, self._sides[1 - self._active.index]
        self.timers.keep_only(active.plan.rates_hz, active.plan.cpus)
        if self.hook and not active.plan.needs_hook:
            self.hook.detach()
        idle.table, idle.streams = active.table, {}
        for stream in self._streams.keys() - set(active.streams.values()):
            del self._streams[stream]
            stream.close()
        if active.ring:
            idle.use_ring(active.ring)
            for ring in [each for each in self._rings if each is not active.ring]:
                self._rings.remove(ring)
                ring.close()
        if self.maps.side_counts[idle.index].entries > active.plan.map_entries:
            self.maps.resize_counts(idle.index, active.plan.map_entries)
