"""Reads a packed profile: its header at once, and of its stacks only those that are asked for."""

import contextlib
import functools
import json
import struct
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import compress, count

from fleetprof.errors import BadInputError
from fleetprof.profiles import timeline
from fleetprof.profiles.coverage import Coverage
from fleetprof.profiles.header import parse_header
from fleetprof.profiles.labels import Labels
from fleetprof.profiles.model import Frame, Interval, Profile, Stack
from fleetprof.profiles.packed.frames import FrameTable, unpack_late_names
from fleetprof.profiles.packed.rows import Rows, Selection
from fleetprof.profiles.packed.sections import expanded, split_sections
from fleetprof.profiles.packed.writer import Owner
from fleetprof.profiles.pprof_reader import FrameOf
from fleetprof.profiles.resampling import FRAME_BYTES, NOTE, STACK_BYTES, Resampler, group_of

MAX_STACKS_BYTES = 2 << 30
"""Of memory, for all that one report reads."""
_INDEX, _FRAMES, _TIMELINES, _FIRST_BLOCK = 0, slice(1, 4), 4, 5
_TAIL_FRAMES = 8
"""About what a row adds to the frames that it shares."""

Wanted = Callable[[Labels, Interval], bool]
"""Is asked of each owner, with its interval's outline."""


def everything(_labels: Labels, _interval: Interval) -> bool:
    return True


def decode_packed(
    content: bytes, source: str, timestamps: bool = True, max_bytes: int = MAX_STACKS_BYTES
) -> Profile:
    resampler = Resampler(zlib.crc32(content[:64]))
    profile = PackedFile(content, source).read(timestamps, max_bytes, resampler)
    if resampler.step > 1:
        profile.coverage += Coverage(notes=(f"{NOTE}. Fewer files keep more.",))
    return profile


class PackedFile:
    """Raises BadInputError for a damaged file, and NewerVersionError."""

    def __init__(self, content: bytes, source: str) -> None:
        self.source, self.size = source, len(content)
        with self.checking():
            self._sections = split_sections(content, source)
            index = json.loads(expanded(self._sections[_INDEX]))
            header = parse_header(index["header"], source)
            self.outline = header.profile
            """Its stacks have no frames: there is one for each owner, with its total."""
            self.owners: list[Owner] = []
            self.totals: list[int] = []
            shared = [Labels.parse(each).split()[2] for each in index["labels"]]
            labels_of = functools.cache(Labels.of_process)
            intervals = dict(enumerate(self.outline.intervals))
            for number, process, pid, which, total in index["owners"]:
                labels = labels_of(shared[which], str(process), int(pid))
                intervals[number].counts[Stack((), labels)] += total
                self.owners.append(Owner(int(number), labels))
                self.totals.append(total)
            if tuple(each.counts.total() for each in intervals.values()) != header.totals:
                raise ValueError("its samples don't add up to its ledger")
            for number, rows in enumerate(index.get("lateNames", ())):
                intervals[number].late_names = unpack_late_names(rows)
            self._timeline_sizes = list(index["timelines"])
            self._tables, end = list[tuple[int, Rows]](), _FIRST_BLOCK
            for step, row_count, length in index["tables"]:
                sections = self._sections[end : (end := end + length)]
                self._tables.append((int(step), Rows(sections, int(row_count))))
            self.rows = self._tables[0][1]
            """All of them. A large file also has a summary: the same, resampled."""

    def frames(self, frame_of: FrameOf = Frame._make) -> FrameTable:
        return FrameTable(map(expanded, self._sections[_FRAMES]), frame_of)

    def read(
        self,
        timestamps: bool,
        max_bytes: int,
        resampler: Resampler,
        wanted: Wanted = everything,
        frame_of: FrameOf = Frame._make,
    ) -> Profile:
        """An owner that is not wanted stays as in the outline.

        Stacks that would take over `max_bytes` of memory raise the resampler's step. At any step
        but 1 there are no timestamps.
        """
        with self.checking():
            is_wanted = self._ask(wanted)
            intervals = [replace(each, counts=Counter()) for each in self.outline.intervals]
            for (number, labels), total, is_in in zip(
                self.owners, self.totals, is_wanted, strict=True
            ):
                if not is_in:
                    intervals[number].counts[Stack((), labels)] += total
            if any(is_wanted):
                table, chosen = self._choose(is_wanted, max_bytes, resampler)
                stacks = list(self._stacks(table, chosen, frame_of))
                for number, stack, amount in stacks:
                    counts = intervals[number].counts
                    counts[stack] = counts.get(stack, 0) + amount
                if timestamps and resampler.step == 1 and any(self._timeline_sizes):
                    self._add_timelines(intervals, dict(zip(chosen.rows, stacks, strict=True)))
            return replace(self.outline, intervals=intervals)

    def each_stack(self, wanted: Wanted) -> Iterator[tuple[int, Stack, int]]:
        """Exactly, in the file's order and in little memory: its interval, itself and its count."""
        with self.checking():
            yield from self._stacks(self.rows, self._select(self.rows, self._ask(wanted)))

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, AttributeError, OverflowError, struct.error):
            raise BadInputError(f"{self.source} is damaged: its parts don't fit.") from None
        except (ValueError, RecursionError) as error:
            raise BadInputError(f"{self.source} is damaged: {error}.") from None

    def _ask(self, wanted: Wanted) -> list[bool]:
        return [wanted(labels, self.outline.intervals[number]) for number, labels in self.owners]

    def _select(self, table: Rows, is_wanted: list[bool]) -> Selection:
        selection, left = table.select(is_wanted), self.totals.copy()
        for owner, amount in zip(selection.owners, selection.counts, strict=True):
            left[owner] -= amount
        if any(compress(left, is_wanted)):
            raise ValueError("its samples don't add up to its ledger")
        return selection

    def _choose(
        self, is_wanted: list[bool], max_bytes: int, resampler: Resampler
    ) -> tuple[Rows, Selection]:
        """From the coarsest table that is as fine as what would be kept of it."""
        for step, table in reversed(self._tables):
            rows, owners, counts, frames = selection = self._select(table, is_wanted)
            depth = frames // max(len(rows), 1) + _TAIL_FRAMES
            resampler.fit(counts, max_bytes // (STACK_BYTES + FRAME_BYTES * depth))
            if resampler.step >= step:
                break
        if resampler.step == 1:
            return table, selection
        numbers, group = defaultdict[Owner, int](count().__next__), functools.cache(group_of)
        groups = [numbers[Owner(number, group(labels))] for number, labels in self.owners]
        picked = resampler.pick(array("I", map(groups.__getitem__, owners)), counts)
        rows, owners = ([column[at] for at in picked] for column in (rows, owners))
        return table, Selection(rows, owners, list(picked.values()), 0)

    def _stacks(
        self, table: Rows, chosen: Selection, frame_of: FrameOf = Frame._make
    ) -> Iterator[tuple[int, Stack, int]]:
        frame_at = self.frames(frame_of).__getitem__
        for path, owned, amount in zip(table.paths(chosen.rows), *chosen[1:3], strict=True):
            number, labels = self.owners[owned]
            yield number, tuple.__new__(Stack, (tuple(map(frame_at, path[::-1])), labels)), amount

    def _add_timelines(
        self, intervals: Sequence[Interval], stacks: dict[int, tuple[int, Stack, int]]
    ) -> None:
        samples = defaultdict[int, list[tuple[Stack, int]]](list)
        for row, owner, amount in zip(
            *self.rows.select([True] * len(self.owners))[:3], strict=True
        ):
            number, labels = self.owners[owner]
            stack = stacks[row][1] if row in stacks else Stack((), labels)
            samples[number].append((stack, amount))
        columns, end = expanded(self._sections[_TIMELINES]), 0
        for number, size in enumerate(self._timeline_sizes):
            if size:
                own = columns[end : (end := end + size)]
                intervals[number].timeline = timeline.unpack(
                    own, samples[number], self.outline.kind
                )
