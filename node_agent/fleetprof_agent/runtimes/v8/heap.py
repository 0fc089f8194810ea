"""Reads the plain objects of a V8 heap: arrays and strings. Every method raises ReadError."""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory, ReadError
from fleetprof_agent.runtimes.v8.layouts import ARRAY_DATA, Layout

_MAP_TYPE, _INTERPRETER_DATA_BYTECODE = 12, 8
_TAG_MASK, _TAG, _WEAK = 7, 1, 2
_MAX_ARRAY_BYTES = 1 << 20

_FIRST_NON_STRING = 128
_SHAPE_MASK, _ONE_BYTE, _UNCACHED = 7, 8, 16
_SEQUENTIAL, _CONS, _EXTERNAL, _SLICED, _THIN = 0, 1, 2, 3, 5
_STRING = struct.Struct("<12xiQQ")
_STRING_DATA = 16
_MAX_PIECES = 256


class Types(NamedTuple):
    """The numbers by which a build's maps tell its objects apart."""

    bytecode: int
    bytes: int
    code: int
    debug_info: int
    interpreter_data: int
    scope: int
    script: int
    shared: int
    weak_list: int
    trusted_bytes: int = -1


class Piece(NamedTuple):
    """Some of a string's characters."""

    address: int
    length: int
    width: int


def small_integer(word: int) -> int:
    return (word >> 32 ^ 1 << 31) - (1 << 31)


def is_object(word: int) -> bool:
    return word & _TAG_MASK == _TAG


def strong(word: int) -> int:
    return word & ~_WEAK


def weak(pointer: int) -> int:
    return pointer | _WEAK


class Heap:
    """For one job. Objects are known by their tagged pointers."""

    def __init__(self, memory: ProcessMemory, types: Types) -> None:
        self.memory, self.types = memory, types
        self._types_by_map: dict[int, int] = {}

    def word(self, pointer: int, offset: int) -> int:
        return self.memory.number(pointer - _TAG + offset)

    def fields(self, pointer: int, size: int, kind: int) -> "Fields":
        """The start of an object, which must be of that type."""
        fields = Fields(self.memory.read(pointer - _TAG, size) if is_object(pointer) else b"")
        if self._type_by(fields.word(0)) != kind:
            raise ReadError("an object has moved")
        return fields

    def type_of(self, word: int) -> int | None:
        """None for a small integer, and for an object that the collector has just moved."""
        return self._type_by(self.word(word, 0)) if is_object(word) else None

    def is_string(self, word: int) -> bool:
        kind = self.type_of(word)
        return kind is not None and kind < _FIRST_NON_STRING

    def length_of(self, array: int) -> int:
        length = small_integer(self.word(array, shared.V8_ARRAY_LENGTH))
        if not is_object(array) or length < 0:
            raise ReadError("an array has moved")
        return length

    def element(self, array: int, index: int) -> int:
        if not 0 <= index < self.length_of(array):
            raise ReadError("an array is too short")
        return self.word(array, ARRAY_DATA + 8 * index)

    def elements(self, array: int, most: int) -> Sequence[int]:
        size = 8 * min(self.length_of(array), most)
        return memoryview(self.memory.read(array - _TAG + ARRAY_DATA, size)).cast("Q")

    def bytes_of(self, array: int, data: int = ARRAY_DATA) -> bytes:
        if (length := self.length_of(array)) > _MAX_ARRAY_BYTES:
            raise ReadError("an array is too long")
        return self.memory.read(array - _TAG + data, length)

    def bytecode_in(self, data: int, layout: Layout) -> int:
        """Takes a SharedFunctionInfo's data. Zero if its bytecode has been flushed."""
        kind = self.type_of(data)
        if kind == self.types.code:
            kind = self.type_of(data := self.word(data, layout.code_data))
        if kind == self.types.interpreter_data:
            kind = self.type_of(data := self.word(data, _INTERPRETER_DATA_BYTECODE))
        return data if kind == self.types.bytecode else 0

    def text(self, word: int, most: int) -> str:
        """Of a long string this keeps the end. It is empty for what is no string."""
        if not self.is_string(word):
            return ""
        pieces = list(self.pieces(word))
        length = sum(piece.length for piece in pieces)
        return "..." * (length > most) + self.characters(pieces, length - most, length)

    def characters(self, pieces: Iterable[Piece], start: int, end: int) -> str:
        units, first = b"", 0
        for address, length, width in pieces:
            low, high = max(start - first, 0), min(end - first, length)
            if low < high:
                data = self.memory.read(address + low * width, (high - low) * width)
                units += data if width == 2 else data.decode("latin-1").encode("utf-16-le")
            first += length
        return units.decode("utf-16-le", errors="replace")

    def pieces(self, string: int) -> Iterator[Piece]:
        """In order. A string may be two others joined, a part of one, or a stand-in for one."""
        parts: list[tuple[int, int, int | None]] = [(string, 0, None)]
        for _ in range(_MAX_PIECES):
            if not parts:
                return
            string, start, wanted = parts.pop()
            kind = self.type_of(string)
            if kind is None or kind >= _FIRST_NON_STRING:
                raise ReadError("a string has moved")
            head = self.memory.read_up_to(string - _TAG, _STRING.size).ljust(_STRING.size, b"\0")
            length, first, second = _STRING.unpack(head)
            wanted = length if wanted is None else wanted
            if not 0 <= start <= start + wanted <= length:
                raise ReadError("a string is too short")
            shape, width = kind & _SHAPE_MASK, 1 if kind & _ONE_BYTE else 2
            if shape == _SEQUENTIAL:
                yield Piece(string - _TAG + _STRING_DATA + start * width, wanted, width)
            elif shape == _EXTERNAL and not kind & _UNCACHED:
                yield Piece(second + start * width, wanted, width)
            elif shape == _CONS and wanted == length:
                parts += [(second, 0, None), (first, 0, None)]
            elif shape in (_SLICED, _THIN):
                parts.append((first, start + (shape == _SLICED) * small_integer(second), wanted))
            elif shape == _EXTERNAL:  # Only a call would tell where its characters are.
                return
            else:
                break
        raise ReadError("a string can't be read")

    def _type_by(self, map_word: int) -> int | None:
        if not is_object(map_word):
            return None
        if map_word not in self._types_by_map:
            self._types_by_map[map_word] = self.memory.number(map_word - _TAG + _MAP_TYPE, 2)
        return self._types_by_map[map_word]


class Fields(bytes):
    """A copy of an object's start."""

    def word(self, offset: int, size: int = 8) -> int:
        return int.from_bytes(self[offset : offset + size], "little")

    def small_integer(self, offset: int) -> int:
        return small_integer(self.word(offset))
