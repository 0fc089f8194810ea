"""Off-CPU profiles: the stack at which a thread left the CPU, weighted by how long it stayed away.

One such stay is a block, and the counts are nanoseconds. For each policy:

    blocks = filtered + short + thinned + recorded + dropped

A CPU that leaves idle and a thread that exits make no block. A stack can be read only as its thread
leaves the CPU, so one that was blocked before the policy started shows from its next block on. Each
policy is charged the hook's work on every switch of the node, as it would pay alone.
"""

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
    unpack_block,
)
from fleetprof_agent.collectors.offcpu.hook import Hook
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.plan import Plan, PolicyReading
from fleetprof_agent.collectors.usage import FULL_RATE_HZ, Usage
from fleetprof_agent.system.host import Limits
from fleetprof_agent.system.problems import Problem

_SCHEDULER = "__schedule"
_MAX_HOOK_FRAMES = 8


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
    count_per_sample = 1_000_000

    @staticmethod
    def settings_for(
        spec: PolicySpec, rate_hz: int, limits: Limits
    ) -> tuple[OffCpuSettings, list[Problem]]:
        min_block_ns, one_in = spec.off_cpu.min_block_ns, -(-FULL_RATE_HZ // rate_hz)
        stacks = (spec.sampling.stack_depth, spec.sampling.kernel_stacks, spec.sampling.unwind)
        return OffCpuSettings(min_block_ns, one_in, (spec.target, stacks, min_block_ns)), []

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
        self.open_blocks.note_end(record)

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
        if readings:
            with self._meter.working_for(readings.keys()):
                self._add_uncounted(swap, readings)
        node = Usage(
            filter_ns=sum(row.filter_ns for row in hook_rows),
            sample_ns=sum(row.sample_ns for row in hook_rows),
        )
        return node, readings

    def _add_uncounted(self, swap: Swap, readings: dict[str, PolicyReading]) -> None:
        """Adds the blocks that the kernel did not count: streamed ones, and those of a swap."""
        old, packed = swap.old, self.hook.blocks.read_all()[1]
        self._catch_up()
        lasting = [
            unpack_block(packed[at : at + BLOCK_BYTES]) for at in range(0, len(packed), BLOCK_BYTES)
        ]
        uids, stacks = list(old.plan.slots), old.table.stacks
        counter = BlockCounter(readings, old.streams.keys(), swap.at_s)
        for uid in readings:
            for block in map(unpack_block, old.streamed.get((self.record_tag, uid), ())):
                counter.add(uid, stacks[block.stack_id], block, (block.since_ns, block.until_ns))
        before, after = ({u: s for _, u, s in self.policies(each.plan)} for each in (old, swap.new))
        blocks = self.open_blocks
        blocks.adopt(blocks.take_new(old.epoch, lasting), uids, stacks.get)
        blocks.count(counter, before)
        kept = {uid for uid in before.keys() & after if before[uid].terms == after[uid].terms}
        blocks.end_all_of(before.keys() - kept, counter)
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
