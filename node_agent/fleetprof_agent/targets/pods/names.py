"""Which pod and container a cgroup is, or was: samples are named up to an interval later."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

from fleetprof.profiles.labels import Pod
from fleetprof_agent.targets.pods.inventory import PodInventory
from fleetprof_agent.targets.pods.recent import unidentified
from fleetprof_agent.targets.pods.record import PodRecord

_KEPT_S = 600.0
"""Twice the longest interval."""
_MAX_GONE = 8192
STATUS_WAIT_S = 3.0
"""A kubelet reports a container a second or so after it has started."""


class Identity(NamedTuple):
    """What an export says of a container, beyond what a stored profile does."""

    pod_uid: str = ""
    container_id: str = ""
    labels: Mapping[str, str] = MappingProxyType({})


@dataclass(slots=True)
class _Cgroup:
    pod_uid: str
    container_id: str
    awaited_until_s: float
    pod: Pod | None = None
    gone_at_s: float | None = None
    record: PodRecord | None = None

    @property
    def is_named(self) -> bool:
        return self.pod is not None and bool(self.pod.container or not self.container_id)


class PodNames:
    """`update` is for the engine's thread, and the look-ups for any other."""

    def __init__(self) -> None:
        self._cgroups: dict[int, _Cgroup] = {}
        self._updated = threading.Condition()
        self._is_new = True

    def pod_of(self, cgroup_id: int) -> Pod | None:
        """Waits for the status of a container that has only just started. None outside pods."""
        cgroup = self._cgroups.get(cgroup_id)
        if cgroup and not cgroup.is_named:
            with self._updated:
                while (
                    not cgroup.is_named
                    and (left_s := cgroup.awaited_until_s - time.monotonic()) > 0
                ):
                    self._updated.wait(left_s)
        return (cgroup.pod or unidentified(cgroup.pod_uid, cgroup.container_id)) if cgroup else None

    def namespace_of(self, cgroup_id: int) -> str:
        """Empty outside pods. Never waits."""
        cgroup = self._cgroups.get(cgroup_id)
        return cgroup.record.namespace if cgroup and cgroup.record else ""

    def identity_of(self, cgroup_id: int) -> Identity:
        cgroup = self._cgroups.get(cgroup_id)
        if cgroup is None or cgroup.record is None:
            return Identity()
        return Identity(cgroup.record.uid, cgroup.container_id, cgroup.record.labels or {})

    def update(self, inventory: PodInventory) -> None:
        now_s = time.monotonic()
        present = {
            cgroup_id: (pod.uid, container_id)
            for root in inventory.roots
            for pod in root.pods
            for container_id, cgroup_id in (
                *pod.containers.items(),
                *(("", each) for each in (pod.id, *pod.others)),
            )
        }
        records = {
            **inventory.pods.by_uid,
            **{each[1].uid: each[0] for each in inventory.local_pods},
        }
        with self._updated:
            # What was there at the first look has had its time, unless the first list is under way.
            is_old = self._is_new and (inventory.pods.were_listed or inventory.pods.failure)
            until_s = 0 if is_old else now_s + STATUS_WAIT_S
            for cgroup_id in present.keys() - self._cgroups.keys():
                self._cgroups[cgroup_id] = _Cgroup(*present[cgroup_id], until_s)
            for cgroup_id, cgroup in self._cgroups.items():
                cgroup.gone_at_s = None if cgroup_id in present else cgroup.gone_at_s or now_s
                record = records.get(cgroup.pod_uid)
                cgroup.record = record or cgroup.record
                # A name is kept once it is whole: the spec's image may be the next container's.
                if not cgroup.is_named and record:
                    cgroup.pod = record.describe(cgroup.container_id)
            self._is_new = False
            self._forget(now_s)
            self._updated.notify_all()

    def stop_waiting(self) -> None:
        with self._updated:
            for cgroup in self._cgroups.values():
                cgroup.awaited_until_s = 0
            self._updated.notify_all()

    def _forget(self, now_s: float) -> None:
        gone = sorted(
            (each.gone_at_s, key) for key, each in self._cgroups.items() if each.gone_at_s
        )
        for rank, (gone_at_s, cgroup_id) in enumerate(gone):
            if rank >= len(gone) - _MAX_GONE and now_s - gone_at_s < _KEPT_S:
                break
            del self._cgroups[cgroup_id]
