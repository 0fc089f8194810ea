"""What is exported of one interval, sorted by the labels that a receiver will see.

An interval becomes one series for each container, and for each name of a host process. Processes of
one name are added up.

The label `export` says whose a sample is. It is JSON: the version and, in a pod, the service, the
pod's UID, the container's id and the chosen labels of the pod.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fleetprof.errors import BadInputError
from fleetprof.profiles.labels import EXPORT, PID, POD_LABELS, PROCESS, Pod
from fleetprof.profiles.model import Frame, FrameKind, Interval, Stack, untagged

SeriesLabels = tuple[tuple[str, str], ...]

LABEL_VERSION = 1
_NOT_OF_A_SAMPLE = (PID, EXPORT, *POD_LABELS)
"""A sample keeps its other labels. Of a PID, Pyroscope would make a series."""
_MAX_NAME_LENGTH = 253
DROPPED = Stack((Frame("[dropped]", FrameKind.MARKER),))
"""With a value of 0, it stands in where every sample was lost: Parca refuses an empty profile."""


class Owner(NamedTuple):
    service: str
    pod: Pod | None = None
    pod_uid: str = ""
    container_id: str = ""
    labels: tuple[tuple[str, str], ...] = ()


NOBODY = Owner("unknown_service")


class Entry(NamedTuple):
    stack: Stack
    value: int
    events: Sequence[tuple[int, ...]] = ()
    """As in an interval's timeline."""


class Series(NamedTuple):
    """It becomes one profile at the receiver."""

    labels: SeriesLabels
    entries: Sequence[Entry]


class Origin(NamedTuple):
    """What all series of an interval have in common."""

    cluster: str
    node: str
    policy: str
    interval: Interval
    """For its time, rate and ledger."""
    ceded: int = 0
    """How much of the interval's counts is left to other policies."""
    is_lossy: bool = False
    has_ledger: bool = True
    """False in the later parts of a series that was cut."""


def text(name: str) -> str:
    """Protobuf takes only UTF-8, and a process's name or a file's can be any bytes."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def label_name(key: str) -> str:
    """A pod's label as Pyroscope can take it."""
    return "label_" + re.sub(r"[^A-Za-z0-9]", "_", key)


def series_of(origin: Origin, labels_of: Callable[[Origin, Owner], SeriesLabels]) -> list[Series]:
    """In the order of their labels. Raises BadInputError.

    Owners that a receiver can't tell apart share one, or Pyroscope would keep only one of theirs.
    An interval whose samples were all dropped gets one too, to carry its ledger.
    """
    interval = origin.interval
    by_labels: dict[SeriesLabels, dict[Stack, Entry]] = {}

    @functools.cache
    def entries_of(*owner: Any) -> dict[Stack, Entry]:
        return by_labels.setdefault(labels_of(origin, _owner_of(*owner)), {})

    places = {
        own: (
            entries_of(own.text(EXPORT), own.text(PROCESS), own.pod),
            own.without(*_NOT_OF_A_SAMPLE),
        )
        for own in interval.label_sets()
        if own.get(EXPORT)
    }
    for stack, value in interval.counts.items():
        if (place := places.get(stack.labels)) is None:
            continue
        entries, bare = place[0], Stack(untagged(stack.frames), place[1])
        entry = Entry(bare, value, interval.timeline[stack] if interval.timeline else ())
        if (known := entries.setdefault(bare, entry)) is not entry:
            entries[bare] = Entry(bare, known.value + value, (*known.events, *entry.events))
    if not by_labels and interval.ledger.dropped and origin.has_ledger:
        return [Series(labels_of(origin, NOBODY), [Entry(DROPPED, 0)])]
    return [Series(labels, list(by_labels[labels].values())) for labels in sorted(by_labels)]


def _owner_of(label: str, process: str, pod: Pod | None) -> Owner:
    """Raises BadInputError."""
    try:
        version, *fields = json.loads(label)
        if version != LABEL_VERSION:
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
