"""Packs a profile. The agent does this every interval, for every policy."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from operator import itemgetter
from typing import Any, NamedTuple

from fleetprof.profiles import timeline
from fleetprof.profiles.header import Header, format_header
from fleetprof.profiles.labels import EXPORT, LEADING, STATE, Labels
from fleetprof.profiles.model import Frame, Profile, Stack
from fleetprof.profiles.packed.frames import pack_frames, pack_late_names
from fleetprof.profiles.packed.rows import Rows
from fleetprof.profiles.packed.sections import as_json, compressor, join_sections

_QUICK_LEVEL = 1


class Owner(NamedTuple):
    """All that a sample says besides its frames."""

    interval: int
    labels: Labels


def encode(profile: Profile) -> bytes:
    """Equal profiles give equal bytes. Raises OSError for more frames than a file can number."""
    met = defaultdict[Frame, int](count().__next__)
    totals: dict[Owner, int] = {}
    entries: dict[Owner, list[tuple[Sequence[int], int, Stack]]] = {}
    for number, interval in enumerate(profile.intervals):
        by_owner = defaultdict[Labels, list[tuple[Sequence[int], int, Stack]]](list)
        for stack, amount in interval.counts.items():
            if amount:
                path = _each(stack.frames, met)[::-1]
                by_owner[stack.labels].append((path, amount, stack))
        for labels, own in by_owner.items():
            entries[owner := Owner(number, labels)] = own
            totals[owner] = sum(map(itemgetter(1), own))
    ranks, frame_sections = pack_frames(list(met))
    characters, owners = list(map(chr, ranks)), sorted_owners(totals)
    rows = sorted(
        ("".join(_each(path, characters)), rank, amount, stack)
        for rank, owner in enumerate(owners)
        for path, amount, stack in entries[owner]
    )
    timelines = [b""] * len(profile.intervals)
    for number, interval in enumerate(profile.intervals):
        if interval.timeline:
            counts = {row[3]: row[2] for row in rows if owners[row[1]].interval == number}
            timelines[number] = timeline.pack(replace(interval, counts=Counter(counts)))
    compress = compressor(_QUICK_LEVEL)
    table = Rows.packed(map(itemgetter(0, 1, 2), rows), compress)
    totals = {owner: totals[owner] for owner in owners}
    return assemble(profile, totals, frame_sections, [(1, table)], timelines, compress=compress)


def _each(keys: Sequence[Any], table: Any) -> Any:
    return itemgetter(*keys)(table) if len(keys) > 1 else [table[key] for key in keys]


def sorted_owners(owners: Iterable[Owner]) -> list[Owner]:
    """The order is part of the format: a join takes it that all files have the same."""

    @functools.cache
    def others(labels: Labels) -> tuple[Any, ...]:
        unranked = tuple(each for each in labels.as_dict().items() if each[0] not in LEADING)
        return labels.pod or (), labels.get(STATE), repr(unranked), labels.get(EXPORT)

    def key(owner: Owner) -> tuple[Any, ...]:
        process, pid, rest = owner.labels.split()
        pod, *last = others(rest)
        return owner.interval, pod, process, pid, *last

    return sorted(owners, key=key)


def assemble(
    profile: Profile,
    totals: Mapping[Owner, int],
    frame_sections: Iterable[bytes],
    tables: Sequence[tuple[int, Rows]],
    timelines: Sequence[bytes] = (),
    *,
    compress: Callable[[bytes], bytes],
) -> bytes:
    """Takes only the header of `profile`, sorted owners, and each table after its step."""
    labels = defaultdict[Labels, int](count().__next__)
    index: dict[str, object] = {
        "header": format_header(Header(profile, {})),
        "owners": [
            (owner.interval, process, pid, labels[rest], total)
            for owner, total in totals.items()
            for process, pid, rest in [owner.labels.split()]
        ],
        "labels": list(map(Labels.as_dict, labels)),
        "tables": [(step, rows.row_count, len(rows.sections)) for step, rows in tables],
        "timelines": list(map(len, timelines)),
    }
    if any(each.late_names for each in profile.intervals):
        index["lateNames"] = [pack_late_names(each.late_names) for each in profile.intervals]
    front = map(compress, (as_json(index), *frame_sections, b"".join(timelines)))
    return join_sections(chain(front, *(rows.sections for _, rows in tables)))
