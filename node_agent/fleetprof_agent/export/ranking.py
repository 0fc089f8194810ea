"""Which policy exports a process that several cover.

With each stack, the kernel says which policies' targets include the process at that moment,
whichever timer fired. The best of them exports its own samples, and the others leave theirs out.
All policies are read at the same swaps, and rank changes only at one, so every moment of a
process's life has one exporter, however their intervals fall. Going by who has samples of it would
not do: a short-lived process that the best policy happened to miss would then count too much.
"""

from collections.abc import Mapping
from dataclasses import replace

from fleetprof.api.policy import PolicySpec
from fleetprof_agent.assignment import AssignedPolicy
from fleetprof_agent.collectors.plan import Plan, PolicyReading, Reading


def ranked(plan: Plan, orders: Mapping[str, AssignedPolicy]) -> Plan:
    """`orders` are those of the policies that export."""

    def rank(uid: str, detail: int) -> tuple[bool, int, int, str]:
        order = orders[uid]
        priority = order.spec.priority if isinstance(order.spec, PolicySpec) else 0
        return order.is_tenant, -priority, -detail, order.full_name

    slots = {uid: slot for uid, slot in plan.slots.items() if uid in orders}
    on_cpu = {uid: rank(uid, s.frequency_hz) for uid, s in slots.items() if s.frequency_hz}
    off_cpu = {uid: rank(uid, -s.blocks.min_block_ns) for uid, s in slots.items() if s.blocks}
    return replace(
        plan,
        on_cpu_exporters=tuple(sorted(on_cpu, key=on_cpu.__getitem__)),
        off_cpu_exporters=tuple(sorted(off_cpu, key=off_cpu.__getitem__)),
    )


def share_out(plan: Plan, reading: Reading) -> None:
    """Marks what each policy exports of the reading that was taken under this plan."""
    policies = reading.policies
    _share_out(plan.on_cpu_exporters, policies)
    off_cpu = {uid: each.off_cpu for uid, each in policies.items() if each.off_cpu}
    _share_out(plan.off_cpu_exporters, off_cpu)


def _share_out(best_first: tuple[str, ...], readings: Mapping[str, PolicyReading]) -> None:
    better: set[str] = set()
    for uid in best_first:
        # A plan that the kernel refused in part has lost some of its policies.
        if reading := readings.get(uid):
            reading.exported = [
                each for each in reading.counts if better.isdisjoint(each.covered_by)
            ]
            better.add(uid)
