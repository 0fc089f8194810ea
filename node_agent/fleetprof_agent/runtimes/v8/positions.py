"""Decodes V8's tables from places in bytecode and machine code to places in the source."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

_OFFSET_BITS, _INLINING_BITS = 30, 16
_MAX_NUMBER_BITS, _WORD_MASK = 70, (1 << 64) - 1
_FUNCTION_ENTRY = -1
# The first two bytecodes widen the operands of the next.
_PREFIXES = 2


class Position(NamedTuple):
    """Either is -1 if there is none."""

    offset: int
    """In its script, in characters."""
    inlining: int
    """Which of the calls that were inlined it lies in."""

    @classmethod
    def unpack(cls, word: int) -> "Position":
        """The lowest bit marks a place in V8's own source."""
        offset = 0 if word & 1 else word >> 1 & (1 << _OFFSET_BITS) - 1
        return cls(offset - 1, (word >> 1 + _OFFSET_BITS & (1 << _INLINING_BITS) - 1) - 1)


NOWHERE = Position(-1, -1)


class Positions:
    """A SourcePositionTable: pairs of differences from the entry before. Decoded at first use."""

    __slots__ = ("_has_flags", "_offsets", "_table", "_words")

    def __init__(self, table: bytes, has_flags: bool) -> None:
        self._table, self._has_flags = table, has_flags
        self._offsets: Sequence[int] = ()
        self._words: Sequence[int] = ()

    def at(self, offset: int) -> Position:
        self._decode()
        index = bisect_right(self._offsets, offset) - 1
        return Position.unpack(self._words[index]) if index >= 0 else NOWHERE

    def may_call_at(self, offset: int) -> bool:
        """A bytecode that calls anything has an entry of its own, if any has."""
        self._decode()
        index = bisect_left(self._offsets, offset)
        return not self._offsets or offset in self._offsets[index : index + 1]

    @property
    def last_offset(self) -> int:
        self._decode()
        return self._offsets[-1] if self._offsets else 0

    def _decode(self) -> None:
        if not self._table:
            return
        offsets, words = array("i"), array("Q")
        offset, word, numbers = _FUNCTION_ENTRY, 0, _numbers(self._table)
        for step, move in zip(numbers, numbers, strict=False):
            # Otherwise it has a sign, which tells a statement from an expression.
            offset += step >> 2 if self._has_flags else step >> 1
            word = word + (move >> 1 ^ -(move & 1)) & _WORD_MASK
            if offset >> 31 > 0:
                break
            offsets.append(offset)
            words.append(word)
        self._offsets, self._words, self._table = offsets, words, b""


class BaselineOffsets:
    """Baseline code's table has the length of its prologue, and then of each bytecode's code."""

    __slots__ = ("_ends", "_starts")

    def __init__(self, table: bytes, bytecode: bytes, sizes: Sequence[bytes]) -> None:
        ends = accumulate(_numbers(table))
        self._ends = array("I", (min(end, 0xFFFFFFFF) for end in ends))
        self._starts = array("i", (_FUNCTION_ENTRY, *_bytecode_starts(bytecode, sizes)))

    def bytecode_at(self, offset: int) -> int:
        """For the offset of an instruction. -1 in the prologue, and where the table has none."""
        index = bisect_left(self._ends, offset + 1)
        return self._starts[index] if index < min(len(self._starts), len(self._ends)) else -1


def _bytecode_starts(bytecode: bytes, sizes: Sequence[bytes]) -> Iterator[int]:
    at = 0
    while at < len(bytecode):
        yield at
        row = sizes[0]
        if bytecode[at] < _PREFIXES:
            row, at = sizes[1 + bytecode[at]], at + 1
        if at >= len(bytecode) or bytecode[at] >= len(row):
            return
        at += max(row[bytecode[at]], 1)


def _numbers(data: bytes) -> Iterator[int]:
    """Seven bits a byte, the lowest first."""
    number = shift = 0
    for byte in data:
        number |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            yield number
            number = shift = 0
        elif shift >= _MAX_NUMBER_BITS:
            return
