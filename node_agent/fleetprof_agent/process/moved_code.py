"""Tells a copy of a program's code, put in the code's own place, from generated code. Pure.

Databases, PHP and Node do that to have their code in huge pages, with all of it or a part. Nothing
then says which of the file's bytes it holds, so that is worked out from the mappings beside it.

A packer also replaces its code, with something that its file does not describe. But it replaces its
data as well, and what it unpacks is larger than it was.
"""

import mmap
from collections.abc import Sequence
from typing import NamedTuple

_PAGE, _HUGE_PAGE = mmap.PAGESIZE, 2 << 20


class FilePart(NamedTuple):
    """A mapping of the program's file."""

    start: int
    end: int
    offset: int
    is_writable: bool

    @property
    def base(self) -> int:
        return self.start - self.offset


class Program(NamedTuple):
    code: range
    data: range
    """Both are where the kernel loaded them."""
    parts: Sequence[FilePart]
    """In order."""

    def offset_of_copy(self, start: int, end: int, is_on_hugetlbfs: bool) -> int | None:
        """Where in the file this executable memory begins. None if it is no copy of the code."""
        code = self.code
        lowest, highest = code.start - code.start % _HUGE_PAGE, code.stop + -code.stop % _HUGE_PAGE
        if not (overlaps(start, end, code) and lowest <= start and end <= highest):
            return None
        # libhugetlbfs can move the data too.
        if not is_on_hugetlbfs and not any(overlaps(*part[:2], self.data) for part in self.parts):
            return None
        base = self._base_of_code(start)
        return None if base is None or base > start else start - base

    def _base_of_code(self, copy_start: int) -> int | None:
        """Where a mapping of the code would have the start of the file."""
        first, end = self.code.start, self.code.stop
        if left := next((part for part in self.parts if overlaps(*part[:2], self.code)), None):
            return left.base
        below = next((part for part in reversed(self.parts) if part.end <= first), None)
        above = next((part for part in self.parts if part.start >= end), None)
        if below is None:
            if first % _PAGE or above is None:
                return None
            # The code is the first segment, with the file's header, or the copy has that too.
            return first if copy_start >= first else None if above.is_writable else above.base
        if first % _PAGE:
            # As lld and mold lay a file out: the code begins in the page in which the segment
            # before it ends, and that page is mapped twice.
            gap = 0 if below.end == copy_start else first - first % _PAGE - below.end
            return below.base + gap + _PAGE
        if above is None or above.base == below.base:
            return below.base
        # Either the file has the gap that memory has before the code, or it has none.
        without_gap = below.base + first - below.end
        if abs(end - without_gap - above.offset) < _PAGE:
            return without_gap
        return below.base if end - below.base < above.offset + _PAGE else None


def overlaps(start: int, end: int, other: range) -> bool:
    return start < other.stop and other.start < end
