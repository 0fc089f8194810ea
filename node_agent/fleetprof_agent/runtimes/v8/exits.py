"""The exits by which optimized code hands its frames to the deoptimizer.

They follow the code, and have no places in the source. A check that fails jumps to one. To
deoptimize a frame that waits for a call, V8 sets its return address to one.
"""

import struct

from fleetprof_agent.runtimes.v8.heap import Heap
from fleetprof_agent.runtimes.v8.layouts import Layout

EXIT_BYTES, MAX_EXITS = 4, 8192
# Each is three small integers.
_COUNTS = struct.Struct("<4xi4xi4xi")
_RETURN = struct.Struct("<20xi")


def read_counts(heap: Heap, layout: Layout, data: int) -> tuple[int, int, int, int]:
    """The first one's offset, how many are of checks, how many of calls after those, and the
    address of their entries in this deoptimization data."""
    at = data - 1 + layout.deopt_exits
    first, checks, calls = heap.memory.unpack(_COUNTS, at)
    return max(first, 0), checks, calls, at + _COUNTS.size


def read_returns(heap: Heap, layout: Layout, data: int) -> dict[int, int]:
    """For TurboFan's code: where each call returns to, by the offset of its exit."""
    first, checks, calls, at = read_counts(heap, layout, data)
    entries = heap.memory.read(at + checks * _RETURN.size, min(calls, MAX_EXITS) * _RETURN.size)
    return {
        first + EXIT_BYTES * index: offset
        for index, (offset,) in enumerate(_RETURN.iter_unpack(entries), checks)
    }
