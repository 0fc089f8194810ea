"""What is exported of one interval, sorted by whose it is: a container's, or a host service's."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fleetprof.profiles.model import Interval, Pod, Stack
from fleetprof_agent.export.settings import Settings
from fleetprof_agent.export.writer import Piece
from fleetprof_agent.pods.names import Identity
from fleetprof_agent.sampling.stacks import RawStack

_MAX_NAME_LENGTH = 253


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

    owner: Owner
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


def text(name: str) -> str:
    """Protobuf takes only UTF-8, and a process's name or a file's can be any bytes."""
    return name if name.isascii() else name.encode(errors="backslashreplace").decode()


def series_of(
    piece: Piece,
    named: Mapping[RawStack, Stack],
    identity_of: Callable[[int], Identity],
    settings: Settings,
) -> list[Series]:
    """An interval whose samples were all dropped gets an empty series, to carry its ledger."""
    counts: defaultdict[Owner, Counter[Stack]] = defaultdict(Counter)
    events: defaultdict[Owner, dict[Stack, list[tuple[int, ...]]]] = defaultdict(dict)
    owners: dict[int | str, Owner] = {}
    for raw, count in piece.exported.items():
        stack = named[raw]
        key = raw.cgroup_id if stack.pod else stack.process
        if key not in owners:
            owners[key] = _owner(stack, identity_of(raw.cgroup_id), settings)
        counts[owners[key]][stack] += count
        if piece.exported_timeline:
            events[owners[key]].setdefault(stack, []).extend(piece.exported_timeline[raw])
    series = []
    for owner, stacks in counts.items():
        timeline = events.get(owner)
        entries = [Entry(s, count, timeline[s] if timeline else ()) for s, count in stacks.items()]
        series.append(Series(owner, entries))
    return series or [Series(NOBODY, ())]


def _owner(stack: Stack, identity: Identity, settings: Settings) -> Owner:
    if (pod := stack.pod) is None:
        # The kernel's threads are kworker/3:1 and the like, and would each be a service.
        service = text(stack.process.partition("/")[0] or stack.process)[:_MAX_NAME_LENGTH]
        return Owner(service) if service else NOBODY
    labels = identity.labels
    service = next(filter(None, map(labels.get, settings.service_name_labels)), "")
    chosen = tuple((key, labels[key]) for key in settings.pod_labels if labels.get(key))
    return Owner(
        service or pod.workload or pod.name, pod, identity.pod_uid, identity.container_id, chosen
    )
