"""An interval's timestamps as bytes, in a field that pprof doesn't define and so skips.

A pprof sample for each timestamp would repeat its stack every time, in the agent's CPU time and in
the file. Here an entry is a time and a thread id, and entries are stored by column: the first byte
of each, then the second of each, and so on. Most columns hardly change, and compress to nothing.
Off-CPU an entry also has its nanoseconds.
"""

import struct
from collections.abc import Iterator
from itertools import chain, islice

from fleetprof.profiles.model import Interval, ProfileKind, Stack

_ENTRY = struct.Struct("<QI")
_BLOCK = struct.Struct("<QQQ")


def pack(interval: Interval) -> bytes:
    """In the order of `interval.counts`. Raises ValueError if the two disagree."""
    timeline, counts = interval.timeline, interval.counts
    # Hashing a stack visits every frame, while comparing it with itself visits none.
    in_order = list(timeline) == list(counts)
    moments = list(timeline.values()) if in_order else [timeline.get(each, []) for each in counts]
    if interval.kind is ProfileKind.OFF_CPU:
        if [sum(entry[2] for entry in each) for each in moments] != list(counts.values()):
            raise ValueError("an interval's timeline must add up to its counts")
        rows = b"".join([_BLOCK.pack(*entry) for entry in chain.from_iterable(moments)])
        return b"".join([rows[column :: _BLOCK.size] for column in range(_BLOCK.size)])
    if list(map(len, moments)) != list(counts.values()):
        raise ValueError("an interval's timeline must have one entry for each of its samples")
    numbers = chain.from_iterable(chain.from_iterable(moments))
    wide = struct.pack(f"<{2 * counts.total()}Q", *numbers)
    return b"".join([wide[column::16] for column in range(_ENTRY.size)])


def unpack(columns: bytes, samples: list[tuple[Stack, int]]) -> dict[Stack, list[tuple[int, ...]]]:
    """`samples` are the interval's stacks and counts, in the file's order."""
    total = sum(count for _, count in samples)
    if len(columns) != total * _ENTRY.size:
        raise ValueError("its timestamps don't match its samples")
    entries = _entries(columns, _ENTRY)
    timeline: dict[Stack, list[tuple[int, ...]]] = {}
    for stack, count in samples:
        timeline.setdefault(stack, []).extend(islice(entries, count))
    return timeline


def unpack_blocks(
    columns: bytes, samples: list[tuple[Stack, int]]
) -> dict[Stack, list[tuple[int, ...]]]:
    """The same off-CPU, where a stack's entries end when they add up to its count."""
    if len(columns) % _BLOCK.size:
        raise ValueError("its timestamps don't match its samples")
    entries = _entries(columns, _BLOCK)
    timeline: dict[Stack, list[tuple[int, ...]]] = {}
    for stack, count in samples:
        own, left_ns = timeline.setdefault(stack, []), count
        while left_ns > 0 and (entry := next(entries, None)):
            own.append(entry)
            left_ns -= entry[2]
        if left_ns:
            raise ValueError("its timestamps don't match its samples")
    return timeline


def _entries(columns: bytes, entry: struct.Struct) -> Iterator[tuple[int, ...]]:
    rows, total = bytearray(len(columns)), len(columns) // entry.size
    for column in range(entry.size):
        rows[column :: entry.size] = columns[column * total : (column + 1) * total]
    return entry.iter_unpack(rows)
