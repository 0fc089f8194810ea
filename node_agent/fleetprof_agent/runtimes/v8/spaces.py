"""Finds where a process's isolates put their compiled code, from its mappings.

Each reserves one large range, and makes all of it executable, or a page at a time. Most put a copy
of the builtins at its end, so that calls to them are short. That is mapped from the program's file
where V8 can open that, and is otherwise anonymous, as it is on an overlay filesystem.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.mappings import MAX_MAPS_BYTES
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.v8.builds import Build
from fleetprof_agent.runtimes.v8.layouts import PAGE_BYTES
from fleetprof_agent.unwind.ranges import Range

_SMALL_RANGE_BYTES, _LARGE_RANGE_BYTES = 128 << 20, 512 << 20
_MAX_BYTES = (1 << 32) - 1
_MAX_PLACES_TRIED = 1024
_MAPPING = re.compile(rb"(?m)^([0-9a-f]+)-([0-9a-f]+) (...)p \S+ \S+ (\d+)")


class Space(NamedTuple):
    start: int
    end: int
    builtins: int
    """Where its copy of them starts. `end` if it has none."""


class _Mapping(NamedTuple):
    start: int
    end: int
    permissions: bytes
    has_file: bool

    @property
    def is_code(self) -> bool:
        return b"x" in self.permissions


def read_maps(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return maps.read(MAX_MAPS_BYTES)
    except OSError as error:
        raise ReadError("its mappings can't be read") from error


def find_spaces(maps: bytes, memory: ProcessMemory, build: Build, original: int) -> list[Space]:
    """`original` is the address of the builtins in the program."""
    tries = iter(range(_MAX_PLACES_TRIED))

    def is_copy(address: int) -> bool:
        sample = build.builtins_sample
        if address == original or next(tries, None) is None:
            return False
        return memory.read_up_to(address, len(sample)) == sample

    mappings = [
        _Mapping(int(start, 16), int(end, 16), permissions, inode != b"0")
        for start, end, permissions, inode in _MAPPING.findall(maps)
    ]
    copies = sorted({at for each in mappings for at in _places(each, build) if is_copy(at)})
    own = (each for each in mappings if not each.has_file or each.start in copies)
    spaces = []
    for first, end in _reservations(own):
        start = first
        for copy in (at for at in copies if first <= at < end):
            past = min(copy + _in_pages(build.builtins_bytes), end)
            spaces.append(Space(max(start, past - _LARGE_RANGE_BYTES), past, copy))
            start = past
        if end - start >= _SMALL_RANGE_BYTES - PAGE_BYTES:
            spaces += [Space(at, to, to) for at, to in _pieces(start, end)]
    return spaces[: shared.MAX_V8_SPACES]


def ranges_over(spaces: Sequence[Space], most: int) -> list[Range]:
    """Joins the nearest neighbours until there are few enough, or all are too far apart."""
    ranges = [(space.start, space.end) for space in spaces]
    while len(ranges) > most:
        gaps = [
            (upper[0] - lower[1], at)
            for at, (lower, upper) in enumerate(pairwise(ranges))
            if upper[1] - lower[0] <= _MAX_BYTES
        ]
        if not gaps:
            break
        _, at = min(gaps)
        ranges[at : at + 2] = [(ranges[at][0], ranges[at + 1][1])]
    return ranges[-most:]


def _in_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def _places(mapping: _Mapping, build: Build) -> Iterable[int]:
    """Where it may hold a copy. The kernel joins the ranges of isolates that lie side by side."""
    if not mapping.is_code or mapping.end - mapping.start < build.builtins_bytes:
        return ()
    if mapping.has_file:
        return (mapping.start,)
    last = mapping.end - _in_pages(build.builtins_bytes)
    return (mapping.start, *range(last, mapping.start, -_SMALL_RANGE_BYTES)[:_MAX_PLACES_TRIED])


def _reservations(mappings: Iterable[_Mapping]) -> Iterator[Range]:
    """Each run of mappings without a gap, from its first code to the end of what may become so."""
    start = end = past = limit = 0
    for each in mappings:
        is_data = each.permissions == b"rw-" and each.end - each.start >= PAGE_BYTES // 2
        if start and (each.start != past or is_data):
            yield start, end
            start = 0
        past = each.end
        if each.is_code:
            start, limit = start or each.start, each.end + _LARGE_RANGE_BYTES
        if each.is_code or each.permissions == b"---":
            end = min(each.end, limit)
    if start:
        yield start, end


def _pieces(start: int, end: int) -> Iterator[Range]:
    for at in range(start, end, 4 * _LARGE_RANGE_BYTES)[: shared.MAX_V8_SPACES]:
        yield at, min(at + 4 * _LARGE_RANGE_BYTES, end)
