"""Which of the node's pods a policy gets. Pure."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fleetprof.api.pod_target import PodTarget
from fleetprof_agent.targets.pods.inventory import LocalPod
from fleetprof_agent.targets.pods.record import PodRecord


class Scope(NamedTuple):
    """What the operator says of a policy's pods, beside its spec."""

    namespace: str = ""
    """Set for a tenant's policy, which reaches nothing outside it."""
    selected_namespaces: frozenset[str] = frozenset()
    """Those that `pods.namespaceSelector` matches now."""


CLUSTER = Scope()


def matches(target: PodTarget, scope: Scope, pod: PodRecord) -> bool:
    return (
        scope.namespace in ("", pod.namespace)
        and (not target.namespaces or pod.namespace in target.namespaces)
        and (not target.namespace_selector or pod.namespace in scope.selected_namespaces)
        and (
            not target.selector or (pod.labels is not None and target.selector.matches(pod.labels))
        )
    )


def cgroups_of(pod: LocalPod, containers: Collection[str], scope: Scope) -> Iterator[int]:
    if containers:
        for container_id, cgroup_id in pod.cgroup.containers.items():
            container = pod.record.containers.get(container_id)
            if container and container.name in containers:
                yield cgroup_id
    elif scope.namespace:
        # A runtime may keep host processes of its own in the pod's cgroup.
        yield from pod.cgroup.containers.values()
    else:
        yield pod.cgroup.id
