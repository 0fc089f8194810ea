"""CPython's line tables. A table is a process's own data, so any bytes must do."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator

NO_LINE = 0
_MAX_LINE = 2**31 - 1
_MAX_VARINT_BITS = 36

_NO_LOCATION, _LONG, _NO_COLUMNS, _ONE_LINE = 15, 14, 13, 10
_NO_LINE_IN_3_10 = -128


class Lines:
    __slots__ = ("_ends", "_first", "_lines")

    def __init__(self, minor: int, first_line: int, table: bytes) -> None:
        self._ends, self._lines = array("I"), array("I")
        self._first = first_line if first_line <= _MAX_LINE else NO_LINE
        end = 0
        for length, line in (_pairs if minor == 10 else _locations)(table, first_line):
            end += length
            known = line if 0 < line <= _MAX_LINE else NO_LINE
            if self._lines and self._lines[-1] == known:
                self._ends[-1] = end
            elif length:
                self._ends.append(end)
                self._lines.append(known)

    def at(self, offset: int) -> int:
        """The line of the instruction at this byte offset, or NO_LINE."""
        index = bisect_right(self._ends, offset)
        return self._lines[index] if index < len(self._lines) else NO_LINE

    def shown_at(self, offset: int) -> int:
        """A frame that is setting up its cells, or is yet to start, is at its first line."""
        is_setting_up = bool(self._lines) and self._lines[0] == NO_LINE and offset < self._ends[0]
        return self._first if offset < 0 or is_setting_up else self.at(offset)


def _pairs(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    """3.10: the bytes of code that a range covers, then a signed change of line."""
    for length, change in zip(table[::2], memoryview(table).cast("b")[1::2], strict=False):
        if change == _NO_LINE_IN_3_10:
            yield length, NO_LINE
        else:
            line += change
            yield length, line


def _locations(table: bytes, line: int) -> Iterator[tuple[int, int]]:
    """From 3.11: an entry's first byte has its top bit set, its form, and its length less one."""
    for at, byte in enumerate(table):
        if byte < 0x80:
            continue
        form, length = byte >> 3 & 15, 2 * (byte & 7) + 2
        if form == _NO_LOCATION:
            yield length, NO_LINE
            continue
        if form in (_LONG, _NO_COLUMNS):
            change = _signed_varint(table, at + 1)
            if change is None:
                return
            line += change
        elif form > _ONE_LINE:
            line += form - _ONE_LINE
        yield length, line


def _signed_varint(table: bytes, at: int) -> int | None:
    """Six bits to a byte, the lowest first, and the sign in the lowest of all."""
    value = 0
    shifts = range(0, _MAX_VARINT_BITS, 6)
    for shift, byte in zip(shifts, table[at : at + len(shifts)], strict=False):
        value |= (byte & 63) << shift
        if not byte & 64:
            return -(value >> 1) if value & 1 else value >> 1
    return None
