"""What a stored sample says of its export, so that it can be sent long after its pod is gone.

Only a sample that is its policy's to export has the label `export`. It is JSON: the
version and, in a pod, the service, the pod's UID, the container's id and the chosen labels.
"""

import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from fleetprof.errors import BadInputError
from fleetprof.profiles.labels import EXPORT, Labels, Pod
from fleetprof.profiles.model import Stack

if TYPE_CHECKING:
    from fleetprof_agent.collectors.stacks import RawStack
    from fleetprof_agent.export.settings import Settings
    from fleetprof_agent.pipeline.parts import IntervalPart
    from fleetprof_agent.targets.pods.names import Identity

VERSION = 1
_MAX_NAME_LENGTH = 253


class Owner(NamedTuple):
    service: str
    pod: Pod | None = None
    pod_uid: str = ""
    container_id: str = ""
    labels: tuple[tuple[str, str], ...] = ()


NOBODY = Owner("unknown_service")


def text(name: str) -> str:
    """Protobuf takes only UTF-8, and a process's name or a file's can be any bytes."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def mark(
    piece: "IntervalPart",
    named: Mapping["RawStack", Stack],
    identity_of: Callable[[int], "Identity"],
    settings: "Settings",
) -> None:
    """Rewrites the piece's interval. A stack that is exported for only some of it becomes two."""
    marked: dict[tuple[Labels, int], Labels] = {}
    counts: Counter[Stack] = Counter()
    timeline: dict[Stack, list[tuple[int, ...]]] = {}

    def add(stack: Stack, count: int, events: list[tuple[int, ...]]) -> None:
        counts[stack] = counts.get(stack, 0) + count
        if events:
            timeline.setdefault(stack, []).extend(events)

    for raw, count in piece.counts.items():
        stack, exported = named[raw], piece.exported.get(raw, 0)
        events = piece.exported_timeline.get(raw, [])
        if exported:
            if (labels := marked.get(key := (stack.labels, raw.cgroup_id))) is None:
                mark = _mark_of(stack.pod, identity_of(raw.cgroup_id), settings)
                labels = marked[key] = stack.labels.updated({EXPORT: sys.intern(mark)})
            add(Stack(stack.frames, labels), exported, events)
        if exported < count or not exported:
            others = Counter(piece.timeline.get(raw)) - Counter(events) if piece.timeline else None
            add(stack, count - exported, list(others.elements()) if others else [])
    piece.interval.counts, piece.interval.timeline = counts, timeline


def _mark_of(pod: Pod | None, identity: "Identity", settings: "Settings") -> str:
    fields: list[object] = []
    if pod:
        labels = identity.labels
        service = next(filter(None, map(labels.get, settings.service_name_labels)), "")
        chosen = {key: labels[key] for key in settings.pod_labels if labels.get(key)}
        fields = [service, identity.pod_uid, identity.container_id, chosen]
    return json.dumps([VERSION, *fields], separators=(",", ":"))


def owner_of(mark: str, process: str, pod: Pod | None) -> Owner:
    """Raises BadInputError."""
    try:
        version, *fields = json.loads(mark)
        if version != VERSION:
            raise BadInputError("its samples were marked for export by a newer agent")
        if pod is None:
            # The kernel's threads are kworker/3:1 and the like, and would each be a service.
            service = text(process.partition("/")[0] or process)[:_MAX_NAME_LENGTH]
            return Owner(service) if service else NOBODY
        service, pod_uid, container_id, labels = fields
        # A pod that is known only by its cgroup has no namespace, and a name that is no service's.
        service = str(service or pod.workload or (pod.namespace and pod.name) or NOBODY.service)
        chosen = tuple((key, str(value)) for key, value in labels.items())
        return Owner(service, pod, str(pod_uid), str(container_id), chosen)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise BadInputError("its marks for export are malformed") from None
