"""A plan in the form that the programs read. A policy's bit is its position in the plan."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.plan import FILLING, Plan

FilterKey = tuple[int, int, int]
"""The fields of struct filter_key after the map set."""


def config_for(
    plan: Plan, map_set: int, seed: int, epoch: int, first_buffers: Mapping[str, int]
) -> Any:
    config = shared.config(map_set=map_set, seed=seed, epoch=epoch, root_cgroup=plan.root_cgroup)
    if len(plan.slots) > 1 and plan.exporters:
        config.contenders, config.lineup = (1 << len(plan.slots)) - 1, hash(tuple(plan.slots))
    for at, (uid, slot) in enumerate(plan.slots.items()):
        bit, targets = 1 << at, slot.targets
        config.policies[at] = shared.policy_config(
            stack_depth=slot.stack_depth,
            max_stacks=slot.max_stacks,
            first_buffer=first_buffers.get(uid, 0),
            wake_at=math.ceil(FILLING * slot.max_stacks) * slot.auto_grow,
            id=_id_of(uid),
        )
        config.with_stream |= bit * bool(slot.buffer_pages)
        config.with_all |= bit * targets.everything
        by_cgroup = (targets.cgroups, targets.pods, targets.excluded, targets.held, targets.guards)
        config.with_cgroups |= bit * any((*by_cgroup, plan.pod_parents))
        config.with_pids |= bit * bool(targets.processes)
        config.with_kernel_stacks |= bit * slot.kernel_stacks
        config.with_tables |= bit * (slot.unwind != "FramePointer")
        config.with_tables_only |= bit * (slot.unwind == "Dwarf")
    return config


def filters_for(plan: Plan, with_start_times: bool) -> dict[FilterKey, tuple[int, ...]]:
    """For each cgroup, process and policy, the fields of its struct filter_value."""
    filters: defaultdict[FilterKey, Counter[str]] = defaultdict(Counter)

    def of_cgroup(cgroup_id: int) -> Counter[str]:
        return filters[shared.FILTER_CGROUP, cgroup_id, 0]

    for cgroup_id in plan.pod_parents:
        of_cgroup(cgroup_id)["has_pods"] = 1
    for at, (uid, slot) in enumerate(plan.slots.items()):
        targets = slot.targets
        filters[shared.FILTER_POLICY, _id_of(uid), 0]["include"] = at
        for mask, cgroup_ids in (
            ("include", targets.cgroups.union(*targets.pods)),
            ("exclude", targets.excluded),
            ("hold", targets.held),
            ("release", targets.released),
        ):
            for cgroup_id in cgroup_ids:
                of_cgroup(cgroup_id)[mask] |= 1 << at
        for cgroup_id, newest_child in targets.guards:
            entry = of_cgroup(cgroup_id)
            entry["guard"] |= 1 << at
            entry["newest_child"] = min(newest_child, entry.get("newest_child", newest_child))
        for pid, start_ticks in targets.processes:
            filters[shared.FILTER_PID, pid, start_ticks * with_start_times]["include"] |= 1 << at
    names = [name for name, _ in shared.filter_value._fields_]
    return {key: tuple(entry[name] for name in names) for key, entry in filters.items()}


def _id_of(uid: str) -> int:
    return hash(uid) % (1 << 64)
