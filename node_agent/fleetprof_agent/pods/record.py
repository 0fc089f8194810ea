"""The little that the agent keeps of a Pod object."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from fleetprof.profiles.model import Pod

_MIRROR = "kubernetes.io/config.mirror"
_STATUS_LISTS = {
    "initContainerStatuses": "initContainers",
    "containerStatuses": "containers",
    "ephemeralContainerStatuses": "ephemeralContainers",
}
# A CronJob names each Job after itself and the minute since the epoch that it is for.
_SCHEDULED_JOB = re.compile(r"(.+)-([0-9]{8})")
_MAX_IMAGE_LENGTH = 512
_MAX_LABELS = 256


class Container(NamedTuple):
    name: str
    image: str


class Workload(NamedTuple):
    kind: str = ""
    name: str = ""
    revision: str = ""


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

    def describe(self, container_id: str) -> Pod:
        container = self.containers.get(container_id, Container("", ""))
        return Pod(self.namespace, self.name, *container, *self.workload)


def record_of(pod: Mapping[str, Any]) -> PodRecord:
    metadata, spec, status = pod["metadata"], pod.get("spec") or {}, pod.get("status") or {}
    labels = metadata.get("labels") or {}
    containers, is_running = {}, False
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
            is_running |= "running" in (each.get("state") or {})
    return PodRecord(
        metadata["uid"],
        metadata["namespace"],
        metadata["name"],
        labels if len(labels) <= _MAX_LABELS else None,
        _workload(metadata.get("ownerReferences") or (), labels),
        containers,
        tuple(names),
        is_running,
        (metadata.get("annotations") or {}).get(_MIRROR, ""),
    )


def _workload(owners: Any, labels: Mapping[str, str]) -> Workload:
    """Told from the pod alone, so that the agent needs no right to read anything else."""
    owner = next((each for each in owners if each.get("controller")), None)
    if owner is None or owner["kind"] == "Node":
        return Workload()
    kind, name = owner["kind"][:63], owner["name"][:253]
    template_hash = labels.get("pod-template-hash")
    if kind == "ReplicaSet" and template_hash and name.endswith(f"-{template_hash}"):
        return Workload("Deployment", name.removesuffix(f"-{template_hash}"), template_hash)
    if kind == "Job" and (scheduled := _SCHEDULED_JOB.fullmatch(name)) and _is_minute(scheduled[2]):
        return Workload("CronJob", scheduled[1])
    return Workload(kind, name, labels.get("controller-revision-hash", ""))


def _is_minute(digits: str) -> bool:
    """From 2020 to 2084, which leaves out a date such as 20260105."""
    return 26_300_000 <= int(digits) < 60_000_000
