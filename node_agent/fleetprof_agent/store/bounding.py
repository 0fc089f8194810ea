"""Keeps the coverage record small. What it has to forget reads as a loss, never as a pause.

The namespace that holds the most gives way, and the cluster's policies count as one.
"""

from collections import Counter

from fleetprof.coverage.gaps import RECORD_FULL
from fleetprof.coverage.record import ANYONE, NODE, SOMETHING, Record, Topic, namespace_of
from fleetprof.coverage.timeline import OPEN
from fleetprof.profiles.model import ProfileKind

MAX_WEIGHT = 2 << 20
"""About the bytes that it takes on the disk."""
_LINE_WEIGHT = 64
_LONG_HISTORY = 64
_MAX_HOLDERS = 512


def bound(record: Record) -> None:
    weights = {owner: _weight(record, owner) for owner in record.owners}
    held = Counter[str]()
    for owner, weight in weights.items():
        held[namespace_of(owner)] += weight
    excess = held.total() - MAX_WEIGHT
    while excess > 0 and held:
        [(namespace, before)] = held.most_common(1)
        own = [each for each in record.owners if namespace_of(each) == namespace]
        longest = max(own, key=lambda each: _length(record, each))
        if _length(record, longest) > _LONG_HISTORY:
            _forget_older_half(record, longest)
        else:
            _forget_removed(record, namespace, own)
        held[namespace] = sum(_weight(record, each) for each in own)
        excess -= before - held[namespace]
        if held[namespace] >= before:
            del held[namespace]
    holders = [each for each in record.owners if each.endswith("_")]
    for holder in holders[:-_MAX_HOLDERS]:
        _forget(record, NODE, [holder])


def _weight(record: Record, owner: str) -> int:
    entries = (each for one in record.owners.get(owner, {}).values() for each in one.entries)
    return sum(_LINE_WEIGHT + len(owner) + sum(map(len, each.value)) for each in entries)


def _length(record: Record, owner: str) -> int:
    return sum(len(each.entries) for each in record.owners[owner].values())


def _end_ns(record: Record, owner: str) -> int:
    ends_ns = (each.entries[-1].end_ns for each in record.owners[owner].values() if each.entries)
    return max(ends_ns, default=0)


def _forget_older_half(record: Record, owner: str) -> None:
    timelines = record.owners[owner]
    starts_ns = sorted(entry.start_ns for each in timelines.values() for entry in each.entries)
    span = starts_ns[0], starts_ns[len(starts_ns) // 2]
    for topic, timeline in list(timelines.items()):
        if topic == Topic.AGENT or topic in tuple(ProfileKind):
            record.set(owner, topic, *span, RECORD_FULL)
        elif topic in (Topic.TARGETS, Topic.UNKNOWN_PODS):
            if any(value for _, _, value in timeline.parts(*span)):
                record.set(owner, topic, *span, (SOMETHING, ANYONE))
        elif topic == Topic.UID and len(timeline.entries) > 2:
            record.set(owner, topic, span[0], timeline.entries[-2].start_ns, ("",))


def _forget_removed(record: Record, namespace: str, owners: list[str]) -> None:
    holder = f"{namespace}_"
    policies = [each for each in owners if each not in (NODE, holder)]
    removed = sorted((_end_ns(record, each), each) for each in policies)
    removed = [each for each in removed if each[0] < OPEN]
    if removed:
        _forget(record, holder, [owner for _, owner in removed[: (len(removed) + 1) // 2]])


def _forget(record: Record, holder: str, owners: list[str]) -> None:
    until_ns = max(_end_ns(record, each) for each in owners)
    record.set(holder, Topic.FORGOTTEN, 0, until_ns, RECORD_FULL)
    for owner in owners:
        for topic in list(record.owners[owner]):
            record.set(owner, topic, 0, OPEN, None)
        del record.owners[owner]
