"""The processes that a target has at this moment. The kernel's filter decides what is sampled."""

import os
from collections.abc import Iterator
from pathlib import Path

from fleetprof_agent.system.cgroups import CgroupTree, processes_in
from fleetprof_agent.targets.resolver import Resolved

_MAX_CGROUPS = 8192


def members_of(targets: Resolved, tree: CgroupTree | None, root: str) -> Iterator[tuple[int, int]]:
    """Each one's PID, and its cgroup's id if that is known."""
    yield from ((pid, 0) for pid, _ in targets.processes)
    chosen = targets.cgroups.union(*targets.pods)
    if not (tree and (root_id := tree.id_of(root)) and (chosen or targets.everything)):
        return
    to_visit = [(str(tree.folder(root)), root_id, targets.everything, False)]
    for _ in range(_MAX_CGROUPS):
        if not to_visit:
            return
        folder, cgroup_id, is_chosen, is_held = to_visit.pop()
        if cgroup_id in targets.excluded:
            continue
        is_chosen |= cgroup_id in chosen
        is_held = (is_held or cgroup_id in targets.held) and cgroup_id not in targets.released
        if is_chosen and not is_held:
            yield from ((pid, cgroup_id) for pid in processes_in(Path(folder)) if pid)
        to_visit += [(it.path, it.inode(), is_chosen, is_held) for it in _children(folder)]


def _children(folder: str) -> list[os.DirEntry[str]]:
    try:
        return [each for each in os.scandir(folder) if each.is_dir()]
    except OSError:
        return []
