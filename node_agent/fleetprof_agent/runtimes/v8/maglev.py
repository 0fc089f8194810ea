"""Where Maglev's code stands, by what the deoptimizer would make of its frames.

Maglev's own table of positions sticks at one line in code that was compiled for a running loop. But
each call and each check has an exit, whose translation lists the frames that it stands for, with
their bytecode offsets. V8's own stack traces go by those.
"""

import re
import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import islice

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.v8.exits import EXIT_BYTES, MAX_EXITS, read_counts
from fleetprof_agent.runtimes.v8.heap import Fields, Heap
from fleetprof_agent.runtimes.v8.layouts import ARRAY_DATA, Layout

_MAX_CODE_BYTES, _MAX_OPERATIONS = 1 << 20, 1 << 14
_SAFEPOINTS = struct.Struct("<4xiI4x")
_EXIT = struct.Struct("<12xi8x")
_BRANCH = re.compile(rb"(?s)\x0f[\x80-\x8f](?=(..\0\0))")
_NEAREST = 8

# How many operands each operation of a translation has. Bytes past these repeat so many operations
# of an earlier translation, as the last of them does by its operand.
_OPERANDS = bytes(map(int, "643321343331003311101111111111111111101111121"))
_REPEAT, _BEGINS, _BYTECODE_FRAMES = len(_OPERANDS) - 1, (14, 15), (0, 1)

Operation = tuple[int, list[int]]
Place = tuple[int, int]
"""The index of a function among the code's literals, and an offset in its bytecode."""


class Points:
    """The calls and checks of one piece of code."""

    def __init__(self, translations: bytes, starts: dict[int, int]) -> None:
        """`starts` has each one's translation, by the offset at which its instruction ends."""
        self._translations = translations
        self._offsets = array("I", sorted(starts))
        self._starts = array("i", map(starts.__getitem__, self._offsets))

    @property
    def size_bytes(self) -> int:
        return len(self._translations) + 8 * len(self._offsets)

    def at(self, offset: int) -> list[Place]:
        """The outermost first. Empty if none ends there."""
        index = bisect_left(self._offsets, offset)
        return self._places(index) if offset in self._offsets[index : index + 1] else []

    def near(self, offset: int) -> Iterator[list[Place]]:
        """The nearest first."""
        index = bisect_left(self._offsets, offset)
        around = range(max(index - _NEAREST, 0), min(index + _NEAREST, len(self._offsets)))
        return map(self._places, sorted(around, key=lambda at: abs(self._offsets[at] - offset)))

    def _places(self, index: int) -> list[Place]:
        operations = islice(
            translation_at(self._translations, self._starts[index]), _MAX_OPERATIONS
        )
        return [
            (_signed(operands[1]), _signed(operands[0]))
            for operation, operands in operations
            if operation in _BYTECODE_FRAMES
        ]


def read_points(heap: Heap, layout: Layout, code: Fields, data: int) -> Points:
    """`data` is the code's deoptimization data. Raises ReadError."""
    first, checks, calls, exits_at = read_counts(heap, layout, data)
    exits = heap.memory.read(exits_at, min(checks + calls, MAX_EXITS) * _EXIT.size)
    starts = {first + EXIT_BYTES * at: it for at, (it,) in enumerate(_EXIT.iter_unpack(exits))}
    start, size = code.word(shared.V8_CODE_START), code.word(layout.code_size, 4)
    ends = {exit_: exit_ for exit_ in starts}
    for branch in _BRANCH.finditer(heap.memory.read(start, min(size, _MAX_CODE_BYTES))):
        ends[branch.end() + 4] = branch.end() + 4 + int.from_bytes(branch[1], "little")
    ends.update(_calls(heap, start + size))
    translations = heap.bytes_of(heap.word(data, ARRAY_DATA))
    return Points(translations, {end: starts[to] for end, to in ends.items() if to in starts})


def _calls(heap: Heap, safepoints: int) -> Iterator[tuple[int, int]]:
    """Each one's end and exit. An entry has that end, the exit's index, one more than its offset,
    then a byte and some registers. Their widths come first."""
    count, widths = heap.memory.unpack(_SAFEPOINTS, safepoints)
    registers, offset, index = widths >> 1 & 7, widths >> 4 & 7, widths >> 7 & 7
    if not widths & 1:
        return
    size = 2 * offset + index + 1 + registers
    table = Fields(heap.memory.read(safepoints + _SAFEPOINTS.size, min(count, MAX_EXITS) * size))
    for at in range(0, len(table), size):
        yield table.word(at, offset), table.word(at + offset + index, offset) - 1


def translation_at(data: bytes, start: int) -> Iterator[Operation]:
    """What follows its first operation, which says how far back its model begins."""
    own = islice(_operations(data, start), _MAX_OPERATIONS)
    operation, operands = next(own, (_REPEAT, [0]))
    if operation not in _BEGINS:
        return
    model = islice(_operations(data, start - operands[0]), 1, None) if operands[0] else iter(())
    for operation, operands in own:
        if operation in _BEGINS:
            return
        if operation == _REPEAT:
            yield from islice(model, min(operands[0], _MAX_OPERATIONS))
        else:
            next(model, None)
            yield operation, operands


def _operations(data: bytes, at: int) -> Iterator[Operation]:
    while 0 <= at < len(data):
        operation, at = data[at], at + 1
        if operation > _REPEAT:
            yield _REPEAT, [operation - _REPEAT - 1]
            continue
        operands = []
        for _ in range(_OPERANDS[operation]):
            number = 0
            for shift in range(0, 35, 7):
                if at >= len(data):
                    return
                number, at = number | (data[at] & 0x7F) << shift, at + 1
                if data[at - 1] < 0x80:
                    break
            operands.append(number)
        yield operation, operands


def _signed(number: int) -> int:
    return -(number >> 1) if number & 1 else number >> 1
