"""The entries of one reading of a map, as one block of bytes that is searched in place.

It is a symbol table whose functions may overlap, and that also has each one's *position*: where its
line ends in the map. Positions give the order in which code came, and growth.py tells their times.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from fleetprof_agent.process.symbol_table import SymbolTable, pack

NEVER = (1 << 64) - 1
"""Past every position."""

_HEADER = struct.Struct("=??2xIQQQ")
_MAX_STEPS = 512

Line = tuple[int, int, bytes, int]
"""Start, size, name and position."""


class Progress(NamedTuple):
    is_anew: bool = False
    """The map no longer begins with what was read before."""
    continues: bool = False
    """The entries add to the earlier ones, rather than take their place."""
    fingerprint: int = 0
    position: int = 0
    """The end of the last whole line."""
    whole_from: int = 0
    """No entry is left out whose code was still there at this position."""


class Entry(NamedTuple):
    position: int
    start: int
    end: int
    number: int


class CrowdedError(Exception):
    """So many entries lie at an address that they are not searched."""


def pack_entries(lines: Sequence[Line], progress: Progress) -> bytes:
    """`lines` is sorted by start."""
    ends = (min(start + size, NEVER) for start, size, _, _ in lines)
    return b"".join(
        [
            _HEADER.pack(*progress, len(lines)),
            array("Q", (line[3] for line in lines)).tobytes(),
            array("Q", accumulate(ends, max)).tobytes(),
            pack([line[:3] for line in lines], b""),
        ]
    )


class Entries(SymbolTable):
    def __init__(self, packed: bytes) -> None:
        """Raises ValueError if `packed` is not laid out as such a table."""
        if len(packed) < _HEADER.size:
            raise ValueError("the table has no header")
        *progress, count = _HEADER.unpack_from(packed)
        table_at = _HEADER.size + 16 * count
        super().__init__(packed[table_at:])
        if len(self) != count:
            raise ValueError("the table's columns differ in length")
        self.progress, self.size_bytes = Progress(*progress), len(packed)
        columns = memoryview(packed[_HEADER.size : table_at]).cast("Q")
        # An entry's reach is the farthest end among it and those before it.
        self._positions, self._reaches = columns[:count], columns[count:]

    def overlapping(self, start: int, end: int) -> Iterator[Entry]:
        """Raises CrowdedError."""
        last = bisect_left(self._starts, end) - 1
        for number in range(last, -1, -1):
            if self._reaches[number] <= start:
                return
            if last - number >= _MAX_STEPS:
                raise CrowdedError
            first = self._starts[number]
            if (past := first + self._sizes[number]) > start:
                yield Entry(self._positions[number], first, past, number)

    def name_of(self, entry: Entry) -> str:
        return self._name(entry.number)
