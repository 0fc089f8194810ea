"""The memory in one host's BPF maps and buffers. Pure.

This repeats the agent's sizes, since the agent's code needs Linux. A test holds the two together.
"""

import math

from fleetprof.api.policy import MAX_STACKS, PolicySpec

CEILING_BYTES = 64 << 20
"""The default of the agent's --max-map-memory."""
PAGE_BYTES = 4096

_FIXED_BYTES = 7_582_000
"""Filters, stacks that were sent, processes, settings, and what finds a row of an unwind table."""
_BYTES_PER_CPU = 47_128
"""Ledgers, and the sample in progress."""
_READER_BYTES, _READER_BYTES_PER_CPU = 107_200, 19_832
"""Of the reader of Python's frames, which is always loaded."""
_MIN_ENTRIES, _INTERVALS_OF_ROOM = 4096, 6
_GROWS_AT = 0.5


def held_stacks(spec: PolicySpec, stacks_per_interval: float) -> int:
    """maxStacks, as autoGrow would leave it."""
    quota = spec.collection.max_stacks
    if not spec.collection.auto_grow or stacks_per_interval < _GROWS_AT * quota:
        return quota
    return min(_power_of_two(math.ceil(stacks_per_interval / _GROWS_AT)), MAX_STACKS)


def wanted_bytes(policies: list[tuple[PolicySpec, int]], cores: int) -> int:
    """Each policy comes with its maxStacks in force. The agent grants CEILING_BYTES at most.

    Unwind tables come on top, and follow from the binaries that run.
    """
    entries = buffer_bytes = 0
    for spec, max_stacks in policies:
        if spec.collection.mode == "Stream":
            buffer_bytes += (spec.collection.buffer_pages + 1) * PAGE_BYTES * cores
        else:
            ticks = spec.sampling.frequency_hz * cores * spec.collection.interval_s
            useful = max(math.ceil(ticks * _INTERVALS_OF_ROOM), _MIN_ENTRIES)
            entries += min(max_stacks, useful) + cores
    counts_bytes = 2 * (72 * entries + 16 * _power_of_two(entries))
    # One is for new stacks, and one for those that are kept to be unwound late.
    ring_bytes = min(max(_power_of_two(cores) << 18, 2 << 20), 4 << 20)
    fixed_bytes = _FIXED_BYTES + _READER_BYTES + (_BYTES_PER_CPU + _READER_BYTES_PER_CPU) * cores
    return fixed_bytes + 2 * ring_bytes + counts_bytes + buffer_bytes


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
