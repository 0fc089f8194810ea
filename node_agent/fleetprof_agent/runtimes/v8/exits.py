"""Finds where the frames of optimized code were to return to.

To deoptimize a frame that waits for a call, V8 sets its return address to that call's exit. The
exits follow the code, at four bytes each, and have no places in the source.
"""

import struct

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.v8.heap import Fields, Heap
from fleetprof_agent.runtimes.v8.layouts import Layout

_EXIT_BYTES, _MAX_EXITS = 4, 8192
# Three small integers each: where the exits begin, how many follow a check, and how many a call.
_COUNTS = struct.Struct("<4xi4xi4xi")
_EXIT = struct.Struct("<20xi")
_SAFEPOINTS = struct.Struct("<4xiI4x")


def read_returns(heap: Heap, layout: Layout, code: Fields, data: int) -> dict[int, int]:
    """Offsets in the code, by those of their exits. `data` is its deoptimization data."""
    kind = code.word(layout.code_flags, 4) & shared.V8_CODE_KIND_MASK
    counts_at = data - 1 + layout.deopt_exits
    first, checks, calls = heap.memory.unpack(_COUNTS, counts_at)
    if kind == layout.baseline_kind + 1:
        size = code.word(layout.code_size, 4)
        found = _of_maglev(heap, code.word(shared.V8_CODE_START) + size)
        return {at: offset for at, offset in found.items() if offset < first <= at < size}
    exits_at = counts_at + _COUNTS.size + checks * _EXIT.size
    exits = heap.memory.read(exits_at, min(calls, _MAX_EXITS) * _EXIT.size)
    return {
        first + _EXIT_BYTES * index: offset
        for index, (offset,) in enumerate(_EXIT.iter_unpack(exits), checks)
    }


def _of_maglev(heap: Heap, safepoints: int) -> dict[int, int]:
    """Only its table of safepoints has them. An entry has a call's end, its exit's index, and one
    more than its exit's offset, then a byte and some registers. Their widths come first."""
    count, widths = heap.memory.unpack(_SAFEPOINTS, safepoints)
    registers, offset, index = widths >> 1 & 7, widths >> 4 & 7, widths >> 7 & 7
    if not widths & 1:
        return {}
    size = 2 * offset + index + 1 + registers
    table = Fields(heap.memory.read(safepoints + _SAFEPOINTS.size, min(count, _MAX_EXITS) * size))
    return {
        table.word(at + offset + index, offset) - 1: table.word(at, offset)
        for at in range(0, len(table), size)
    }
