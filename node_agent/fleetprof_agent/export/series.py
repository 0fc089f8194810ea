"""What is exported of one interval, sorted by the labels that a receiver will see."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fleetprof.profiles.labels import EXPORT, PROCESS, STATE, VALUE
from fleetprof.profiles.model import Frame, FrameKind, Interval, Stack
from fleetprof_agent.export.marks import NOBODY, Owner, owner_of

Labels = tuple[tuple[str, str], ...]

_SENT = (PROCESS, STATE, VALUE)
"""The labels that a sample keeps within its series."""
DROPPED = Stack((Frame("[dropped]", FrameKind.MARKER),))
"""With a value of 0, it stands in where every sample was lost: Parca refuses an empty profile."""


class Entry(NamedTuple):
    stack: Stack
    """Without its PID, of which Pyroscope would make a series."""
    value: int
    events: Sequence[tuple[int, ...]] = ()
    """As in an interval's timeline."""


class Series(NamedTuple):
    """It becomes one profile at the receiver."""

    labels: Labels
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


def label_name(key: str) -> str:
    """A pod's label as Pyroscope can take it."""
    return "label_" + re.sub(r"[^A-Za-z0-9]", "_", key)


def series_of(origin: Origin, labels_of: Callable[[Origin, Owner], Labels]) -> list[Series]:
    """In the order of their labels. Raises BadInputError.

    Owners that a receiver can't tell apart share one, or Pyroscope would keep only one of theirs.
    An interval whose samples were all dropped gets one too, to carry its ledger.
    """
    interval = origin.interval
    by_labels: dict[Labels, dict[Stack, Entry]] = {}

    @functools.cache
    def entries_of(*owner: Any) -> dict[Stack, Entry]:
        return by_labels.setdefault(labels_of(origin, owner_of(*owner)), {})

    places = {
        own: (entries_of(own.text(EXPORT), own.text(PROCESS), own.pod), own.only(_SENT))
        for own in interval.label_sets()
        if own.get(EXPORT)
    }
    for stack, value in interval.counts.items():
        if (place := places.get(stack.labels)) is None:
            continue
        entries, bare = place[0], Stack(stack.frames, place[1])
        entry = Entry(bare, value, interval.timeline[stack] if interval.timeline else ())
        if (known := entries.setdefault(bare, entry)) is not entry:
            entries[bare] = Entry(bare, known.value + value, (*known.events, *entry.events))
    if not by_labels and interval.ledger.dropped and origin.has_ledger:
        return [Series(labels_of(origin, NOBODY), [Entry(DROPPED, 0)])]
    return [Series(labels, list(by_labels[labels].values())) for labels in sorted(by_labels)]
