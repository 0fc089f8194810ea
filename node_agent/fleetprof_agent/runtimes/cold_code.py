"""Finds the parts of a function that a compiler has moved out of line, without their symbols.

GCC moves the rare paths of an interpreter's loop far from the rest, and a workload may spend its
time in them. Each part has an unwind entry of its own. What tells it from a function that is merely
jumped to is that it jumps back into the middle. Runs only in the worker.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_functions import function_starts
from fleetprof_agent.worker.elf_symbols import Symbols
from fleetprof_agent.worker.jobs import UnusableError

MAX_PART_BYTES = 1 << 20
_SUFFIXES = (b"", b".cold", b".cold.0", b".warm")
_MIN_JUMPS = 3
_MAX_CANDIDATES = 32
# x86-64's jmp and jcc with 32-bit distances. Bytes that only look like one seldom point to code.
_JUMP = re.compile(rb"(?=(?:\xe9|\x0f[\x80-\x8f])(....))", re.DOTALL)

Range = tuple[int, int]


def parts_of(elf: ElfFile, symbols: Symbols, function: bytes) -> list[Range]:
    """The addresses of its code, with the main part first. Empty if it has no symbol."""
    named = [symbols.find(function + suffix) for suffix in _SUFFIXES]
    parts = [(each.address, each.address + each.size) for each in named if each]
    if len(parts) != 1 or elf.header.e_machine != "EM_X86_64":
        return parts

    def read(part: Range) -> bytes:
        return elf.read_at(part[0], min(part[1] - part[0], MAX_PART_BYTES))

    try:
        return parts + _cold_parts(parts[0], function_starts(elf), read)
    except UnusableError:
        return parts


def as_offsets(elf: ElfFile, parts: Iterable[Range]) -> tuple[Range, ...]:
    """In the file, as a native frame has its own."""
    return tuple(
        (start - first + offset, end - first + offset)
        for start, end in parts
        for first, past, offset in elf.code
        if first <= start < past
    )


def _cold_parts(hot: Range, starts: Sequence[int], read: Callable[[Range], bytes]) -> list[Range]:
    """A part runs up to the next of `starts`."""
    jumped_into = Counter(
        bisect_right(starts, target)
        for target in _targets(hot, read)
        if not hot[0] <= target < hot[1]
    )
    parts = []
    # Given a number, most_common imports heapq, and the worker may import nothing.
    for index, _ in jumped_into.most_common()[:_MAX_CANDIDATES]:
        if 0 < index < len(starts) and 0 < starts[index] - starts[index - 1] <= MAX_PART_BYTES:
            part = (starts[index - 1], starts[index])
            if sum(hot[0] < target < hot[1] for target in _targets(part, read)) >= _MIN_JUMPS:
                parts.append(part)
    return sorted(parts)


def _targets(code: Range, read: Callable[[Range], bytes]) -> Iterator[int]:
    for jump in _JUMP.finditer(read(code)):
        yield code[0] + jump.end(1) + int.from_bytes(jump[1], "little", signed=True)
