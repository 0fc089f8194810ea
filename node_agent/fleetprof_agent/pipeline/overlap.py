"""Which policy exports a process that several cover.

With each stack, the kernel says which policies' targets include the process at that moment,
whichever timer fired. The best of them exports its own samples, and the others leave theirs out.
All policies are read at the same swaps, and rank changes only at one, so every moment of a
process's life has one exporter, however their intervals fall. Going by who has samples of it would
not do: a short-lived process that the best policy happened to miss would then count too much.
"""

from fleetprof_agent.collectors.plan import Plan, Reading


def share_out(plan: Plan, reading: Reading) -> set[str]:
    """Marks what each policy exports of the reading that was taken under this plan.

    Returns the UIDs of those that export any of it.
    """
    for kind in reading.node:
        by_rank = {}
        for uid, (is_tenant, priority, name) in plan.exporters.items():
            # A plan that the kernel refused in part has lost some of its policies.
            if own := reading.policies.get(uid, {}).get(kind):
                rank = plan.slots[uid].kinds[kind].export_rank
                by_rank[is_tenant, -priority, rank, name, uid] = own
        better: set[str] = set()
        for (*_, uid), own in sorted(by_rank.items()):
            own.exported = [each for each in own.counts if better.isdisjoint(each.covered_by)]
            better.add(uid)
    return {uid for uid, own in reading.policies.items() if any(r.exported for r in own.values())}
