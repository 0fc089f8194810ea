"""A file's frames: a table of functions, and for each frame its function, offset and line."""

import errno
import json
import sys
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, count, repeat
from operator import itemgetter, xor
from typing import Any

from fleetprof.profiles.model import Frame, FrameKind, LateNames
from fleetprof.profiles.packed.sections import as_json, pack_columns, unpack_columns
from fleetprof.profiles.pprof_reader import FrameOf

Function = tuple[str, str, str, str, str, int]
"""A name, kind, binary, build ID, file and size."""
Sections = tuple[bytes, bytes, bytes]

_function_of, _order_of = itemgetter(0, 1, 2, 3, 5, 7), itemgetter(0, 1, 2, 3, 5, 7, 4, 6)
_name_of, _place_of, _size_of = itemgetter(0), itemgetter(1, 2, 3, 4), itemgetter(5)
_offset_of, _line_of = itemgetter(4), itemgetter(6)
_BITS = 64
_MASK = (1 << _BITS) - 1


def pack_frames(frames: Sequence[Frame]) -> tuple[Sequence[int], Sections]:
    """Takes distinct ones. Returns each one's number in the file, from 1."""
    order = list(range(len(frames)))
    # Texts sort far faster than tuples, and leave the second pass little to do.
    for key in (_name_of, _order_of):
        order.sort(key=list(map(key, frames)).__getitem__)
    in_order = list(map(frames.__getitem__, order))
    functions = defaultdict[Function, int](count().__next__)
    numbers = list(map(functions.__getitem__, map(_function_of, in_order)))
    offsets, lines = list(map(_offset_of, in_order)), map(_line_of, in_order)
    return _ranks(order), _sections(list(functions), numbers, offsets, lines)


def pack_late_names(names: LateNames) -> list[tuple[object, ...]]:
    return sorted(
        (*key, each.name, each.kind, each.binary, each.build_id, each.offset, each.size)
        for key, each in names.items()
    )


def unpack_late_names(rows: Iterable[Sequence[Any]]) -> LateNames:
    """Raises ValueError, TypeError or OverflowError."""
    names = LateNames()
    for tag, early_offset, name, kind, binary, build_id, *numbers in rows:
        offset, size = array("Q", numbers)
        frame = Frame(str(name), FrameKind(kind), str(binary), str(build_id), offset, size=size)
        if tag:  # Or it would be a name for frames that have none.
            names[str(tag), int(early_offset)] = frame
    return names


class FrameNumbers:
    """Numbers the frames of many tables as they are met, in about 130 bytes each."""

    def __init__(self) -> None:
        self.functions = defaultdict[Function, int](count().__next__)
        self.frames = defaultdict[int, int](count().__next__)

    def of(self, table: "FrameTable") -> Sequence[int]:
        functions, frames = (
            list(map(self.functions.__getitem__, table.all_functions())),
            self.frames,
        )
        rows = zip(
            map(functions.__getitem__, table.functions), table.offsets, table.lines, strict=True
        )
        return array("I", [frames[(f << _BITS | at) << _BITS | line] for f, at, line in rows])

    def pack(self) -> tuple[Sequence[int], Sections]:
        """Uses it up. Returns each frame's number in the file, as `pack_frames` would give it."""
        functions = sorted(self.functions)
        moves = [0] * len(functions)
        for rank, old in enumerate(map(self.functions.__getitem__, functions)):
            moves[old] = rank - old << 2 * _BITS
        keys = list(self.frames)
        self.frames.clear()
        for old, key in enumerate(keys):
            keys[old] = key + moves[key >> 2 * _BITS]
        ranks = _ranks(sorted(range(len(keys)), key=keys.__getitem__))
        keys.sort()
        numbers = array("Q", (key >> 2 * _BITS for key in keys))
        offsets = array("Q", (key >> _BITS & _MASK for key in keys))
        return ranks, _sections(functions, numbers, offsets, (key & _MASK for key in keys))


def _ranks(order: list[int]) -> Sequence[int]:
    ranks = array("I", [0]) * len(order)
    for rank, old in enumerate(order, 1):
        ranks[old] = rank
    return ranks


def _sections(
    functions: list[Function], numbers: Sequence[int], offsets: Sequence[int], lines: Iterable[int]
) -> Sections:
    if len(numbers) > sys.maxunicode:
        raise OSError(errno.EOVERFLOW, f"it has over {sys.maxunicode:,} distinct frames")
    places = defaultdict[tuple[str, ...], int](count().__next__)
    where = pack_columns([map(places.__getitem__, map(_place_of, functions))])
    texts = {"names": list(map(_name_of, functions)), "places": list(places)}
    if any(sizes := list(map(_size_of, functions))):
        texts["sizes"] = sizes
    return as_json(texts), where, pack_columns((_changes(numbers), _changes(offsets), lines))


def _changes(column: Sequence[int]) -> Iterator[int]:
    return map(xor, column, chain([0], column))


class FrameTable(dict[str, Frame]):
    """By character. A frame is made when a stack first needs it."""

    def __init__(self, sections: Iterable[bytes], frame_of: FrameOf = Frame._make) -> None:
        texts, where, frames = sections
        document, self._frame_of = json.loads(texts), frame_of
        self._names = list(map(str, document["names"]))
        self._sizes = array("Q", document.get("sizes") or repeat(0, len(self._names)))
        self._places = [
            (FrameKind(kind), str(binary), str(build_id), str(file))
            for kind, binary, build_id, file in document["places"]
        ]
        [self._where] = unpack_columns(where, 1)
        functions, offsets, self.lines = unpack_columns(frames, 3)
        self.functions = array("Q", accumulate(functions, xor))
        self.offsets = array("Q", accumulate(offsets, xor))

    def all_functions(self) -> Iterator[Function]:
        places, columns = self._places, zip(self._names, self._where, self._sizes, strict=True)
        return ((name, *places[at], size) for name, at, size in columns)

    def __missing__(self, character: str) -> Frame:
        function = self.functions[at := ord(character) - 1]
        kind, binary, build_id, file = self._places[self._where[function]]
        name, offset, line = self._names[function], self.offsets[at], self.lines[at]
        fields = name, kind, binary, build_id, offset, file, line, self._sizes[function]
        frame = self[character] = self._frame_of(fields)
        return frame
