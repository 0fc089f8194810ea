"""Finds the parts of a function that a compiler has moved out of line, without their symbols.

With profile-guided optimisation, GCC moves the evaluation loop's rare paths far from the rest, and
a workload may spend its time in them. Each part has an unwind entry of its own. What tells it from
a function that is merely jumped to is that it jumps back into the middle.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

MAX_PART_BYTES = 1 << 20
_MIN_JUMPS = 3
_MAX_CANDIDATES = 32
# x86-64's jmp and jcc with 32-bit distances. Bytes that only look like one seldom point to code.
_JUMP = re.compile(rb"(?=(?:\xe9|\x0f[\x80-\x8f])(....))", re.DOTALL)

Range = tuple[int, int]


def cold_parts(hot: Range, starts: Sequence[int], read: Callable[[Range], bytes]) -> list[Range]:
    """`starts` has the address of each unwind entry, in order. A part runs up to the next."""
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
