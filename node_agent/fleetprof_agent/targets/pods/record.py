"""The little that the agent keeps of a Pod object."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from fleetprof.api import pod_digest
from fleetprof.api.workloads import Workload, has_ended, workload_of
from fleetprof.profiles.labels import Pod

GONE = "gone"
"""In place of the UID of a namespace that has been removed, and whose UID was never read."""

_MIRROR = "kubernetes.io/config.mirror"
_STATUS_LISTS = {
    "initContainerStatuses": "initContainers",
    "containerStatuses": "containers",
    "ephemeralContainerStatuses": "ephemeralContainers",
}
_MAX_IMAGE_LENGTH = 512
_MAX_LABELS = 256


class Container(NamedTuple):
    name: str
    image: str


class PodRecord(NamedTuple):
    """Two are equal unless something that the agent uses has changed."""

    uid: str
    namespace: str
    name: str
    labels: Mapping[str, str] | None
    """None where there are too many to keep. No selector matches then."""
    workload: Workload
    containers: Mapping[str, Container]
    """By the runtime's ID; a restarted container has its last two."""
    container_names: tuple[str, ...]
    is_running: bool
    static_uid: str
    """For the mirror of a static pod, the UID that the kubelet names its cgroup by."""
    namespace_uid: str
    ended_at_s: float | None
    """Once it has succeeded or failed: when its last container ended, as Unix time, or zero."""
    digest_row: bytes

    def describe(self, container_id: str) -> Pod:
        container = self.containers.get(container_id, Container("", ""))
        return Pod(self.namespace, self.name, *container, *self.workload, self.namespace_uid)

    def describe_all(self) -> list[Pod]:
        """One for each container that it declares."""
        return [self.describe("")._replace(container=name) for name in self.container_names]


def record_of(pod: Mapping[str, Any], namespace_uid: str = "") -> PodRecord:
    metadata, spec, status = pod["metadata"], pod.get("spec") or {}, pod.get("status") or {}
    labels, workload = metadata.get("labels") or {}, workload_of(metadata)
    containers, is_running, ended_at_s = {}, False, 0.0
    names: list[str] = []
    for statuses, declared in _STATUS_LISTS.items():
        # The status has the runtime's name for the image, which can be a bare hash.
        images = {each["name"]: each.get("image", "") for each in spec.get(declared) or ()}
        names += images
        for each in status.get(statuses) or ():
            container = Container(each["name"], images.get(each["name"], "")[:_MAX_IMAGE_LENGTH])
            earlier = (each.get("lastState") or {}).get("terminated") or {}
            for url in filter(None, (earlier.get("containerID"), each.get("containerID"))):
                containers[url.rpartition("://")[2]] = container
            state = each.get("state") or {}
            is_running |= "running" in state
            if finished := (state.get("terminated") or {}).get("finishedAt"):
                ended_at_s = max(ended_at_s, datetime.fromisoformat(finished).timestamp())
    return PodRecord(
        metadata["uid"],
        metadata["namespace"],
        metadata["name"],
        labels if len(labels) <= _MAX_LABELS else None,
        workload,
        containers,
        tuple(names),
        is_running,
        (metadata.get("annotations") or {}).get(_MIRROR, ""),
        namespace_uid,
        ended_at_s if has_ended(pod) else None,
        pod_digest.row_of(metadata["namespace"], metadata["name"], workload.name),
    )
