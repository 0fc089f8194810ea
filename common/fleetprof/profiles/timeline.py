"""An interval's timestamps as bytes, in a field that pprof doesn't define and so skips.

A pprof sample for each timestamp would repeat its stack every time, in the agent's CPU time and in
the file. Here an entry is a time and a thread id, and entries are stored by column: the first byte
of each, then the second of each, and so on. Most columns hardly change, and compress to nothing.

The time has 64 bits and the thread 32, little-endian, and each sample in turn owns as many entries
as its count. Where samples have weights, an entry is three numbers of 64 bits (the event's start,
its thread and its weight), and a sample owns as many as add up to its value.
"""

import struct
from collections.abc import Iterator
from itertools import chain, islice

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.model import Interval, Stack

_ENTRY = struct.Struct("<QI")
_WEIGHTED = struct.Struct("<QQQ")

Timeline = dict[Stack, list[tuple[int, ...]]]


def pack(interval: Interval) -> bytes:
    """In the order of `interval.counts`. Raises ValueError if the two disagree."""
    timeline, counts = interval.timeline, interval.counts
    # Hashing a stack visits every frame, while comparing it with itself visits none.
    in_order = list(timeline) == list(counts)
    moments = list(timeline.values()) if in_order else [timeline.get(each, []) for each in counts]
    if not interval.kind.type.is_periodic:
        if [sum(entry[2] for entry in each) for each in moments] != list(counts.values()):
            raise ValueError("an interval's timeline must add up to its counts")
        rows = b"".join([_WEIGHTED.pack(*entry) for entry in chain.from_iterable(moments)])
        return b"".join([rows[column :: _WEIGHTED.size] for column in range(_WEIGHTED.size)])
    if list(map(len, moments)) != list(counts.values()):
        raise ValueError("an interval's timeline must have one entry for each of its samples")
    numbers = chain.from_iterable(chain.from_iterable(moments))
    wide = struct.pack(f"<{2 * counts.total()}Q", *numbers)
    return b"".join([wide[column::16] for column in range(_ENTRY.size)])


def unpack(columns: bytes, samples: list[tuple[Stack, int]], kind: ProfileKind) -> Timeline:
    """`samples` are the interval's stacks and counts, in the file's order."""
    mismatch, timeline = ValueError("its timestamps don't match its samples"), Timeline()
    if kind.type.is_periodic:
        if len(columns) != sum(count for _, count in samples) * _ENTRY.size:
            raise mismatch
        entries = _entries(columns, _ENTRY)
        for stack, count in samples:
            timeline.setdefault(stack, []).extend(islice(entries, count))
        return timeline
    if len(columns) % _WEIGHTED.size:
        raise mismatch
    entries = _entries(columns, _WEIGHTED)
    for stack, count in samples:
        own, left = timeline.setdefault(stack, []), count
        while left > 0 and (entry := next(entries, None)):
            own.append(entry)
            left -= entry[2]
        if left:
            raise mismatch
    return timeline


def _entries(columns: bytes, entry: struct.Struct) -> Iterator[tuple[int, ...]]:
    rows, total = bytearray(len(columns)), len(columns) // entry.size
    for column in range(entry.size):
        rows[column :: entry.size] = columns[column * total : (column + 1) * total]
    return entry.iter_unpack(rows)
