"""Reads what the hook on sched_switch counted between two swaps."""

from collections.abc import Callable

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.offcpu.blocks import BLOCK_BYTES, OpenBlocks, Shower, unpack_block
from fleetprof_agent.collectors.offcpu.hook import Hook
from fleetprof_agent.collectors.plan import Plan, PolicyReading, Reading
from fleetprof_agent.collectors.side import Side


def take_ledgers(hook: Hook, side: Side, reading: Reading) -> None:
    """Gives each policy that takes OffCPU its `off_cpu` reading."""
    on_cpus = hook.ledgers.take(side.index)
    call_ns = hook.call_cost.of_each(sum(each.switches for each in on_cpus))
    for each in on_cpus:
        each.filter_ns += each.switches * call_ns
        each.wanted_filter_ns += each.wanted * call_ns
    reading.filter_ns += sum(each.filter_ns for each in on_cpus)
    reading.sample_ns += sum(each.sample_ns for each in on_cpus)
    for at, (uid, slot) in enumerate(side.plan.slots.items()):
        own_rows = hook.block_ledgers.take(side.index * shared.MAX_POLICIES + at)
        if slot.blocks is None:
            continue
        policy = reading.policies[uid].off_cpu = PolicyReading()
        for cpu, (every, own) in enumerate(zip(on_cpus, own_rows, strict=True)):
            if not every.switches:
                continue
            policy.filter_ns += every.filter_ns
            policy.filter_on_targets_ns += (
                every.wanted_filter_ns * own.wanted // (every.wanted or 1)
            )
            policy.sample_ns += own.sample_ns
            policy.ran_ns += own.ran_ns
            outcomes = {
                "filtered": every.blocks - own.wanted,
                "short": own.too_short,
                "thinned": own.thinned,
                "recorded": own.recorded,
                "map_full": own.map_full,
                "buffer_full": own.buffer_full,
            }
            # A block is begun and ended on different CPUs, or under different plans. So only
            # its way through the stages can be checked here.
            unfinished = abs(own.wanted - own.thinned - own.begun)
            policy.ledgers[cpu] = Ledger(sum(outcomes.values()) + unfinished, **outcomes)


def take_blocks(
    hook: Hook,
    open_blocks: OpenBlocks,
    side: Side,
    reading: Reading,
    next_plan: Plan,
    catch_up: Callable[[], None],
) -> None:
    """Adds the blocks that the kernel did not count. `catch_up` reads all that has been sent."""
    packed = hook.blocks.read_all()[1]
    catch_up()
    lasting = [
        unpack_block(packed[at : at + BLOCK_BYTES]) for at in range(0, len(packed), BLOCK_BYTES)
    ]
    plan, stacks, shower = side.plan, side.table.stacks, Shower(reading.swapped_at_s)
    readings = {uid: each.off_cpu for uid, each in reading.policies.items() if each.off_cpu}
    streamed, side.streamed_blocks = side.streamed_blocks, []
    uids = list(plan.slots)
    for block in streamed:
        uid, span = uids[block.policy], (block.since_ns, block.until_ns)
        shower.show(readings[uid], plan.slots[uid], stacks[block.stack_id], block, span)
    open_blocks.adopt(open_blocks.take_new(side.epoch, lasting), plan, stacks.get)
    open_blocks.show(readings, plan, shower)
    open_blocks.keep_for(readings, plan, next_plan)
