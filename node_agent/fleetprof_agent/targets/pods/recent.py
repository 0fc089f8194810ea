"""The pods that this node has had since the agent started, for a day at most.

They answer what samples can't: whether a pod without any was idle or never there, and whose a
sample is that was taken before its pod was known.
"""

import re
import threading
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleetprof.api import pod_digest
from fleetprof.profiles.labels import Pod
from fleetprof_agent.targets.pods.record import GONE, PodRecord

_KEPT_S = 25 * 3600
_MAX_GONE = 2048
_UNIDENTIFIED = re.compile(r"\[pod (.+)\]")

ByCgroupUid = Mapping[str, PodRecord | None]
"""None for a pod that the API server does not have, such as a static one without a mirror."""


def unidentified(cgroup_uid: str, container_id: str) -> Pod:
    """A sample's labels while all that is known of its pod is the name of its cgroup."""
    return Pod(name=f"[pod {cgroup_uid}]", container=container_id)


def identified(pod: Pod, known: ByCgroupUid) -> Pod | None:
    """The same labels if they need no help or there is none. None for a pod of no namespace."""
    if pod.namespace or not (named := _UNIDENTIFIED.fullmatch(pod.name)) or named[1] not in known:
        return pod
    record = known[named[1]]
    return record and record.describe(pod.container)


class _Entry(NamedTuple):
    record: PodRecord
    gone_at_s: float | None = None


class RecentPods:
    """For any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[str, _Entry] = {}
        self._by_cgroup: dict[str, PodRecord | None] = {}

    def follow(self, records: Mapping[str, PodRecord]) -> None:
        """Takes all that the API server now has, by UID."""
        now_s = time.monotonic()
        with self._lock:
            entries = self._entries
            for uid, (record, gone_at_s) in entries.items():
                if uid not in records and (gone_at_s is None or record.labels is not None):
                    # Without a UID, nothing would show that its namespace has since been replaced.
                    last = record._replace(labels=None, namespace_uid=record.namespace_uid or GONE)
                    entries[uid] = _Entry(last, gone_at_s or now_s)
            for uid, record in records.items():
                if (known := entries.get(uid)) is None or known.record is not record:
                    ended_s = (known and known.gone_at_s) or now_s
                    entries[uid] = _Entry(record, None if record.ended_at_s is None else ended_s)
            gone = sorted((each[1], uid) for uid, each in entries.items() if each[1] is not None)
            for rank, (gone_at_s, uid) in enumerate(gone):
                if rank >= len(gone) - _MAX_GONE and now_s - gone_at_s < _KEPT_S:
                    break
                if uid not in records:
                    del entries[uid]

    def note_cgroups(self, others: Iterable[tuple[str, PodRecord | None]]) -> None:
        """Takes pods' cgroups whose UID is no Pod's: each with its mirror pod, if it has one."""
        with self._lock:
            for uid, record in others:
                self._by_cgroup[uid] = record or self._by_cgroup.get(uid)
            while len(self._by_cgroup) > _MAX_GONE:
                del self._by_cgroup[next(iter(self._by_cgroup))]

    def known(self) -> ByCgroupUid:
        with self._lock:
            return self._by_cgroup | {uid: each.record for uid, each in self._entries.items()}

    def digest(self) -> bytes | None:
        horizon_s = time.monotonic() - pod_digest.LINGER_S
        with self._lock:
            records = [
                record
                for record, gone_at_s in self._entries.values()
                if gone_at_s is None or gone_at_s > horizon_s
            ]
        return pod_digest.digest_of(each.digest_row for each in records)
