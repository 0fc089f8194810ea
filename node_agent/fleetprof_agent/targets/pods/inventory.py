"""Joins what the API server says of this node's pods with the cgroups that exist."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fleetprof_agent.targets.pods.feed import Pods
from fleetprof_agent.targets.pods.layout import PodCgroup, PodsRoot
from fleetprof_agent.targets.pods.record import PodRecord


class LocalPod(NamedTuple):
    """A pod that has been identified."""

    record: PodRecord
    cgroup: PodCgroup


@dataclass(frozen=True)
class PodInventory:
    pods: Pods
    roots: tuple[PodsRoot, ...] = ()
    """Those that hold this node's pods. While none is known to, all that might."""
    local_pods: tuple[LocalPod, ...] = ()

    def without_own_record(self) -> list[tuple[str, PodRecord | None]]:
        """The UID of each cgroup that no Pod has, and the mirror pod that is proven to be its."""
        mirrors = {cgroup.uid: record for record, cgroup in self.local_pods if record.static_uid}
        uids = (pod.uid for root in self.roots for pod in root.pods)
        return [(uid, mirrors.get(uid)) for uid in uids if uid not in self.pods.by_uid]


def take_inventory(
    pods: Pods, roots_by_depth: Iterable[Sequence[PodsRoot]], earlier: PodInventory | None
) -> PodInventory:
    """The nearest roots with a known pod are the kubelet's. Deeper ones are other clusters'."""
    proven = (
        {(each.record.uid, each.cgroup.id) for each in earlier.local_pods} if earlier else set()
    )
    candidates: list[PodsRoot] = []
    for roots in roots_by_depth:
        found = [(root, list(_local_pods(pods.by_uid, root, proven))) for root in roots]
        if local_pods := tuple(each for _, in_root in found for each in in_root):
            return PodInventory(pods, tuple(root for root, in_root in found if in_root), local_pods)
        candidates += roots
    return PodInventory(pods, tuple(candidates))


def _local_pods(
    records: Mapping[str, PodRecord], root: PodsRoot, proven: set[tuple[str, int]]
) -> Iterator[LocalPod]:
    mirrors = [record for record in records.values() if record.static_uid]
    for cgroup in root.pods:
        if record := records.get(cgroup.uid):
            yield LocalPod(record, cgroup)
            continue
        # Whoever may create a pod can make it claim to mirror any other. Only the kubelet can
        # put a container's ID in its status, so that is the proof.
        for mirror in mirrors:
            if mirror.static_uid == cgroup.uid and (
                (mirror.uid, cgroup.id) in proven or mirror.containers.keys() & cgroup.containers
            ):
                yield LocalPod(mirror, cgroup)
                break
