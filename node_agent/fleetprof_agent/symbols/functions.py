"""Decides which function each place in a file belongs to. Runs only in the worker.

A symbol with a size comes first. What none covers goes to the unwind entry that it lies in, as a
function with no name. Last come labels, which is all that much assembly has, such as the loader's
`_start`. One names the unwind entry that begins at it. Otherwise it reaches to whatever comes next,
but only if that is near: a longer stretch may hold functions whose symbols were removed.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

from fleetprof.symbols.demangling import demangle
from fleetprof_agent.process.symbol_table import MAX_NAME_BYTES, Function
from fleetprof_agent.symbols.metadata import Segment

# Past this many, a file's time is better spent on having a table at all.
MAX_DEMANGLED = 500_000
# Unnamed ones take 12 bytes each, and must never be what makes a table too large.
MAX_FUNCTIONS_WITH_UNNAMED = 500_000
MAX_LABEL_BYTES = 256
LABEL = -1
"""In place of a binding. The size is then what is left of its section."""

_BINDING_RANK = {1: 0, 2: 1}  # Global, then weak, then the rest.

Symbol = tuple[int, int, bytes, int]
"""Address, size, name and binding."""
_Entry = tuple[int, bytes, int]
"""The same without the address."""


class Functions:
    """One name for each place in the file."""

    def __init__(self, code: Sequence[Segment]) -> None:
        self._code = code
        self._at: dict[int, _Entry] = {}
        self._labels: dict[int, _Entry] = {}

    def add(self, symbols: Iterable[Symbol]) -> None:
        for address, size, name, binding in symbols:
            if (place := self._place_of(address, size)) is not None:
                at, entry = self._labels if binding == LABEL else self._at, (size, name, binding)
                known = at.setdefault(place, entry)
                if known[1] != name and _rank(entry) < _rank(known):
                    at[place] = entry

    def add_placed(self, functions: Iterable[Function]) -> None:
        for place, size, name in functions:
            self._at.setdefault(place, (size, name, 0))

    def add_unnamed(self, ranges: Iterable[tuple[int, int]]) -> None:
        """Takes addresses and sizes, after all symbols."""
        found: dict[int, int] = {}
        for address, size in ranges:
            if len(self._at) + len(found) >= MAX_FUNCTIONS_WITH_UNNAMED:
                break
            if (place := self._place_of(address, size)) is not None and place not in self._at:
                found[place] = size
        for place, size in self._in_gaps(found):
            self._at[place] = size, self._labels[place][1] if place in self._labels else b"", 0

    def in_order(self) -> list[Function]:
        """Uses it up."""
        for place, size in self._in_gaps({at: entry[0] for at, entry in self._labels.items()}):
            if size <= MAX_LABEL_BYTES:
                self._at[place] = size, self._labels[place][1], 0
        functions, demangled = [], 0
        for place in sorted(self._at):
            size, name, _ = self._at.pop(place)
            if name.startswith((b"_Z", b"_R")) and name.isascii() and demangled < MAX_DEMANGLED:
                demangled += 1
                symbol, at, suffix = name.decode().partition("@")
                name = (demangle(symbol) + at + suffix).encode().replace(b"\0", b"")
            functions.append((place, size, name[:MAX_NAME_BYTES]))
        return functions

    def _place_of(self, address: int, size: int) -> int | None:
        for start, end, offset in self._code:
            if start <= address <= end - size:
                return address - start + offset
        return None

    def _in_gaps(self, sizes: dict[int, int]) -> Iterator[tuple[int, int]]:
        """Those that begin in no function so far, each cut short at the next of either sort."""
        if not sizes:
            return
        known = sorted(self._at)
        ends = (place + self._at[place][0] for place in known)
        reach = array("Q", accumulate(ends, max, initial=0))
        starts = sorted([*known, *sizes, 1 << 64])
        for place, size in sizes.items():
            if reach[bisect_right(known, place)] <= place:
                yield place, min(size, starts[bisect_right(starts, place)] - place)


def _rank(entry: _Entry) -> tuple[int, int, int, bytes]:
    """Among aliases, the name that a programmer would have written comes first."""
    _, name, binding = entry
    return len(name) - len(name.lstrip(b"_")), _BINDING_RANK.get(binding, 2), len(name), name
