"""Joins packed profiles into one, as streams: memory follows their frames, and not their stacks.

Intervals are joined only as `merge.append` allows. Every stack and label is kept, and no timestamp.
"""

import heapq
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, repeat
from typing import NamedTuple

from fleetprof.profiles import merge
from fleetprof.profiles.model import Frame, Interval
from fleetprof.profiles.packed.frames import FrameNumbers
from fleetprof.profiles.packed.reader import PackedFile
from fleetprof.profiles.packed.rows import BLOCK_ROWS, MAX_ROWS, Row, Rows
from fleetprof.profiles.packed.sections import as_json, compressor
from fleetprof.profiles.packed.writer import Owner, assemble, sorted_owners
from fleetprof.profiles.resampling import Resampler

SUMMARY_FROM_ROWS = 30_000
_SUMMARY_RATIO = 48
_LEVEL = 9
# Roughly the bytes of memory that each takes.
_FRAME_BYTES, _FUNCTION_BYTES, _OWNER_BYTES, _OPEN_ROW_BYTES = 170, 300, 900, 70


class _Input(NamedTuple):
    file: PackedFile
    frames: Sequence[int]
    owners: list[Owner]


class Join:
    def __init__(self) -> None:
        self.intervals: list[Interval] = []
        """Outlines, as a PackedFile has."""
        self._numbers = FrameNumbers()
        self._latest: dict[int, Interval] = {}
        """Of the intervals that each of `intervals` has taken in."""
        self._inputs: list[_Input] = []
        self._inputs_bytes = self._rows = 0

    def takes_more(self, max_bytes: int) -> bool:
        frames, functions = len(self._numbers.frames), len(self._numbers.functions)
        taken = self._inputs_bytes + frames * _FRAME_BYTES + functions * _FUNCTION_BYTES
        return taken < max_bytes and self._rows < MAX_ROWS // 4 and frames < sys.maxunicode // 2

    def add(self, file: PackedFile) -> None:
        """Uses the file up. Raises BadInputError, and then has none of its samples."""
        with file.checking():
            frames = self._numbers.of(file.frames())
        numbers = []
        for interval in file.outline.intervals:
            merge.append(self.intervals, interval)
            numbers.append(len(self.intervals) - 1)
            self._latest[numbers[-1]] = interval
            interval.counts.clear()
            self._inputs_bytes += sum(map(_late_name_bytes, interval.late_names.values()))
        owners = [Owner(numbers[number], labels) for number, labels in file.owners]
        self._inputs.append(_Input(file, frames, owners))
        self._rows += file.rows.row_count
        self._inputs_bytes += file.size + 8 * len(frames) + _OWNER_BYTES * len(owners)
        self._inputs_bytes += _OPEN_ROW_BYTES * min(file.rows.row_count, BLOCK_ROWS)

    def content(self, node: str) -> bytes:
        """Uses it up. Raises BadInputError."""
        profile = replace(self._inputs[0].file.outline, node=node, intervals=self.intervals)
        frames, frame_sections = self._numbers.pack()
        kept = list(map(self._not_replaced, self._inputs))
        owners = dict(zip(sorted_owners(filter(None, set().union(*kept))), count(), strict=False))
        ranks = [[owners[owner] if owner else -1 for owner in own] for own in kept]
        totals = [0] * (len(owners) + 1)
        for each, own in zip(self._inputs, ranks, strict=True):
            for rank, total in zip(own, each.file.totals, strict=True):
                totals[rank] += total
        streams = list(map(_renumbered, self._inputs, repeat(frames), ranks))
        self._numbers, self._inputs = FrameNumbers(), []
        compress = compressor(_LEVEL)
        tables = [(1, rows := Rows.packed(heapq.merge(*streams), compress))]
        if rows.row_count >= SUMMARY_FROM_ROWS:
            tables.append(_summary(rows, len(owners), self.intervals[0].start_ns, compress))
        by_owner = dict(zip(owners, totals, strict=False))
        return assemble(profile, by_owner, frame_sections, tables, compress=compress)

    def _not_replaced(self, each: _Input) -> Sequence[Owner | None]:
        """Its owners, with None for one of a snapshot that a later interval has replaced."""
        if not each.file.outline.kind.type.has_snapshots:
            return each.owners
        intervals = (each.file.outline.intervals[number] for number, _ in each.file.owners)
        return [
            None if own is not self._latest[owner.interval] and is_snapshot else owner
            for own, owner in zip(intervals, each.owners, strict=True)
            for is_snapshot in [own.value_of(owner.labels).is_snapshot]
        ]


def _late_name_bytes(frame: Frame) -> int:
    """Its texts are shared with no other's, and are held once more as the index is written."""
    return 900 + 3 * len(as_json((frame.name, frame.binary)))


def _renumbered(each: _Input, frames: Sequence[int], owners: Sequence[int]) -> Iterator[Row]:
    """Without the rows of owners whose number is -1."""
    own_frames = array("I", [0, *map(frames.__getitem__, each.frames)])
    with each.file.checking():
        rows = each.file.rows.renumbered(own_frames, owners)
        yield from (row for row in rows if row[1] >= 0) if -1 in owners else rows


def _summary(
    table: Rows, owner_count: int, seed: int, compress: Callable[[bytes], bytes]
) -> tuple[int, Rows]:
    """A query that would keep fewer stacks than these reads them, and skips the rest."""
    _, owners, counts, _ = table.select([True] * owner_count)
    resampler = Resampler(seed)
    resampler.fit(counts, table.row_count // _SUMMARY_RATIO)
    picked = resampler.pick(owners, counts)
    rows = zip(
        table.paths(list(picked)), map(owners.__getitem__, picked), picked.values(), strict=True
    )
    return resampler.step, Rows.packed(rows, compress)
