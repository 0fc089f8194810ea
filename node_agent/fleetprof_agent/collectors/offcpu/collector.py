"""Off-CPU profiles: the stack at which a thread left the CPU, weighted by how long it stayed away.

One such stay is a block, and the counts are nanoseconds. For each policy:

    blocks = filtered + short + thinned + recorded + dropped

A CPU that leaves idle and a thread that exits make no block. A thread that was blocked before the
policy covered it makes one when a census finds it. Each policy is charged the hook's work on every
switch of the node, as it would pay alone.
"""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.collector import Collector, Context, Metrics, Swap
from fleetprof_agent.collectors.maps import MapGroup
from fleetprof_agent.collectors.offcpu.blocks import (
    BLOCK_BYTES,
    STATES,
    BlockCounter,
    OpenBlocks,
    View,
    Wait,
    unpack_block,
)
from fleetprof_agent.collectors.offcpu.census import Census
from fleetprof_agent.collectors.offcpu.hook import Hook
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.offcpu.sleeping_stacks import SleepingStacks
from fleetprof_agent.collectors.plan import Plan, PolicyReading
from fleetprof_agent.collectors.usage import FULL_RATE_HZ, Usage
from fleetprof_agent.system.host import Limits
from fleetprof_agent.system.problems import Problem

_SCHEDULER = "__schedule"
_MAX_HOOK_FRAMES = 8
_SLICE_S = 0.02


class OffCpuCollector(Collector[OffCpuSettings]):
    kind = ProfileKind.OFF_CPU
    metrics = Metrics(
        ledger=(
            "blocks_total",
            "With OffCPU, the times that a thread left a CPU: as ticks, or short or thinned.",
        ),
        policy={
            "one_block_in": (
                "one_in",
                "With OffCPU, the N of the one block in N that is looked at.",
            )
        },
        node={"switch_hook": ("switch_hook", "1 while the hook on sched_switch is attached.")},
    )
    record_tag = shared.RECORD_BLOCK
    notice_tags = (shared.RECORD_MOVED,)
    count_per_sample = 1_000_000

    @staticmethod
    def settings_for(
        spec: PolicySpec, rate_hz: int, limits: Limits
    ) -> tuple[OffCpuSettings, list[Problem]]:
        min_block_ns, one_in = spec.off_cpu.min_block_ns, -(-FULL_RATE_HZ // rate_hz)
        return OffCpuSettings(min_block_ns, one_in, spec.target), []

    @staticmethod
    def trim(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
        """The kernel's stack is read from inside the tracepoint."""
        for at, frame in enumerate(frames[: _MAX_HOOK_FRAMES + 1]):
            if frame.kind is FrameKind.KERNEL and frame.name.partition(".")[0] == _SCHEDULER:
                return frames[at:]
        return frames

    def __init__(self, context: Context, own: MapGroup) -> None:
        self._meter, self._catch_up = context.meter, context.catch_up
        self.hook = Hook(context.programs, own, context.max_map_bytes)
        self.open_blocks = OpenBlocks()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._wakeup_lock = threading.Lock()
        context.listen(self._wakeup)
        self._stacks = SleepingStacks(context, self._wake)
        self._census = Census(
            self.hook.threads, self.open_blocks, self._stacks, context.scheduler.pace
        )

    def attach(self, plan: Plan, config: Any) -> None:
        config.own[shared.WITH_OFF_CPU] = mask = plan.mask_of(self.kind)
        for at, _, settings in self.policies(plan):
            config.policies[at].own[shared.MIN_BLOCK_NS] = settings.min_block_ns
            config.policies[at].own[shared.ONE_IN] = settings.one_in
        if mask:
            self.hook.attach()

    def detach(self, plan: Plan) -> None:
        if not plan.mask_of(self.kind):
            self.hook.detach()

    def take_record(self, record: bytes) -> None:
        if record[0] == shared.RECORD_MOVED:
            self._census.note_move()
        else:
            self.open_blocks.note_end(record)

    def attend(self) -> None:
        until_s = time.monotonic() + _SLICE_S
        while busy := [each for each in (self._stacks, self._census) if each.has_work]:
            if time.monotonic() > until_s:
                self._wake()
                return
            with self._meter.preparing():
                busy[0].advance()

    def _wake(self) -> None:
        """For any thread."""
        with self._wakeup_lock:
            if self._wakeup >= 0:
                os.eventfd_write(self._wakeup, 1)

    def close(self) -> None:
        super().close()
        self.hook.threads.stop()
        self._stacks.close()
        with self._wakeup_lock:
            os.close(self._wakeup)
            self._wakeup = -1

    @property
    def problems(self) -> list[Problem]:
        return self._census.problems

    def read(self, swap: Swap) -> tuple[Usage, dict[str, PolicyReading]]:
        if not self.hook.is_attached:
            return Usage(), {}
        old, readings = swap.old, {}
        hook_rows = self.hook.take_ledger(old.index)
        # The end of a block is timed in the row that its policy had when it began.
        rows = [self.hook.block_ledgers.take(old.row_of(at)) for at in range(len(old.plan.slots))]
        for at, uid, _ in self.policies(old.plan):
            reading = readings[uid] = _reading_of(hook_rows, rows[at])
            with self._meter.working_for([uid]):
                for number, state in STATES.items():
                    counts = swap.counts[at + number * shared.MAX_POLICIES]
                    reading.counts.update({raw.labelled(state): ns for raw, ns in counts.items()})
        counter = BlockCounter(readings, old.streams.keys(), swap.at_s)
        after = {uid: settings for _, uid, settings in self.policies(swap.new.plan)}
        if readings:
            with self._meter.preparing():
                self._stacks.settle()
            with self._meter.working_for(readings.keys()):
                self._add_uncounted(swap, counter, readings.keys() - after.keys())
        self._census.follow(swap.new, after, counter.cut_ns)
        self.attend()
        if not after:
            self._stacks.wait_for_images()
        node = Usage(
            filter_ns=sum(row.filter_ns for row in hook_rows),
            sample_ns=sum(row.sample_ns for row in hook_rows),
        )
        return node, readings

    def _add_uncounted(self, swap: Swap, counter: BlockCounter, leaving: set[str]) -> None:
        """Adds the blocks that the kernel did not count: streamed ones, and those of a swap."""
        old, packed = swap.old, self.hook.blocks.read_all()[1]
        self._catch_up()
        lasting = [
            unpack_block(packed[at : at + BLOCK_BYTES]) for at in range(0, len(packed), BLOCK_BYTES)
        ]
        before, stacks = {uid: each for _, uid, each in self.policies(old.plan)}, old.table.stacks
        for uid in before:
            view = View.of(old.plan.slots[uid])
            for block in map(unpack_block, old.streamed.get((self.record_tag, uid), ())):
                since_ns, stack = block.since_ns, stacks[block.stack_id]
                wait = Wait(block, uid, since_ns, since_ns, view, stack, block.one_in)
                counter.add(wait, block.until_ns)
        blocks = self.open_blocks
        blocks.adopt(blocks.take_new(old.epoch, lasting), old.plan, stacks.get)
        blocks.count(counter, before, self._census.unsettled, leaving)
        if old.table is not swap.new.table:
            blocks.let_go_of_tables()

    def report(self, host: agent_pb2.Host) -> None:
        host.switch_hook = self.hook.is_attached


def _reading_of(hook_rows: Sequence[Any], own_rows: Sequence[Any]) -> PolicyReading:
    reading = PolicyReading()
    for cpu, (every, own) in enumerate(zip(hook_rows, own_rows, strict=True)):
        if not every.switches:
            continue
        reading.filter_ns += every.filter_ns
        reading.filter_on_targets_ns += every.wanted_filter_ns * own.wanted // (every.wanted or 1)
        reading.sample_ns += own.sample_ns
        reading.target_cpu_ns += own.ran_ns
        outcomes = {
            "filtered": every.blocks - own.wanted,
            "short": own.too_short,
            "thinned": own.thinned,
            "recorded": own.recorded,
            "map_full": own.map_full,
            "buffer_full": own.buffer_full,
        }
        # A block is begun and ended on different CPUs, or under different plans. So only its
        # way through the programs can be checked here.
        unfinished = abs(own.wanted - own.thinned - own.begun)
        reading.ledgers[cpu] = Ledger(sum(outcomes.values()) + unfinished, **outcomes)
    return reading
