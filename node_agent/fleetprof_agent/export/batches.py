"""Cuts an interval's series into requests that a receiver will take."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from fleetprof_agent.export.series import Entry, Origin, Series

_SLACK = 1.25
"""Each part repeats some names, so even shares of the whole would come out too large."""


class Encoded(NamedTuple):
    body: bytes
    size: int
    """As the receiver's limit counts it, which is unpacked."""


Encoder = Callable[[Origin, Sequence[Series]], Encoded]


def requests(
    encode: Encoder, origin: Origin, series: Sequence[Series], max_bytes: int, max_samples: int
) -> Iterator[tuple[bytes | None, int]]:
    """Each body, and the profiles in it. None stands for one stack that is over the limit alone."""
    samples = sum(len(each.entries) for each in series)
    if samples > max_samples:
        parts = _cut(series, max_samples)
    else:
        body, size = encode(origin, series)
        if size <= max_bytes:
            yield body, len(series)
            return
        del body
        if samples > 1:
            parts = _cut(series, math.ceil(samples / math.ceil(_SLACK * size / max_bytes)))
        elif samples and len(series[0].entries[0].events) > 1:
            parts = ([Series(series[0].owner, [half])] for half in _halves(series[0].entries[0]))
        else:
            yield None, len(series)
            return
    for part in parts:
        yield from requests(encode, origin, part, max_bytes, max_samples)


def _cut(series: Sequence[Series], samples: int) -> Iterator[list[Series]]:
    part: list[Series] = []
    room = samples
    for owner, entries in series:
        taken = 0
        while taken < len(entries):
            share = entries[taken : taken + room]
            part.append(Series(owner, share))
            taken, room = taken + len(share), room - len(share)
            if not room:
                yield part
                part, room = [], samples
    if part:
        yield part


def _halves(entry: Entry) -> Iterator[Entry]:
    middle = len(entry.events) // 2
    for events in (entry.events[:middle], entry.events[middle:]):
        value = sum(each[2] for each in events) if entry.stack.state else len(events)
        yield Entry(entry.stack, value, events)
