"""Which policy exports a process that several cover.

With each stack, the kernel says which policies' targets include the process at that moment,
whichever timer fired. The best of them exports its own samples, and the others leave theirs out.
All policies are read at the same swaps, and rank changes only at one, so every moment of a
process's life has one exporter, however their intervals fall. Going by who has samples of it would
not do: a short-lived process that the best policy happened to miss would then count too much.
"""

from collections.abc import Mapping

from fleetprof_agent.collectors.plan import Plan, PolicyReading, Reading


def share_out(plan: Plan, reading: Reading) -> None:
    """Marks what each policy exports of the reading that was taken under this plan."""
    on_cpu, off_cpu = {}, {}
    for uid, (is_tenant, priority, name) in plan.exporters.items():
        # A plan that the kernel refused in part has lost some of its policies.
        if (slot := plan.slots.get(uid)) and (own := reading.policies.get(uid)):
            if slot.frequency_hz:
                on_cpu[is_tenant, -priority, -slot.frequency_hz, name, uid] = own
            if slot.blocks and own.off_cpu:
                off_cpu[is_tenant, -priority, slot.blocks.min_block_ns, name, uid] = own.off_cpu
    _share_out(on_cpu)
    _share_out(off_cpu)


def _share_out(by_rank: Mapping[tuple[bool, int, int, str, str], PolicyReading]) -> None:
    better: set[str] = set()
    for rank in sorted(by_rank):
        reading = by_rank[rank]
        reading.exported = [each for each in reading.counts if better.isdisjoint(each.covered_by)]
        better.add(rank[-1])
