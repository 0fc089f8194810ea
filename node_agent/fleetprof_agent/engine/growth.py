"""How much larger autoGrow makes a policy's quota or buffers. Pure; admission may grant less.

The kernel wakes the agent when half of maxStacks is used, or a quarter of a buffer. Growing takes
tens of milliseconds, so one that fills faster still loses some samples first. Growth lasts until
the next edit or restart, and where the node's memory stops it, the early reads go on.
"""

from collections.abc import Collection
from typing import NamedTuple

from fleetprof.api.policy import MAX_BUFFER_PAGES, MAX_STACKS
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.collectors.plan import FILLING, PolicyReading, Slot

_MAX_LEAP = 64


class Size(NamedTuple):
    max_stacks: int
    buffer_pages: int


def grown(
    size: Size,
    slot: Slot,
    readings: Collection[PolicyReading],
    stream_fullest: float,
    share_of_interval: float,
) -> Size:
    """`size` is what was asked for, and `slot` what was granted for the time of the readings."""
    if not slot.auto_grow:
        return size
    ledger = sum((each.ledger for each in readings), Ledger())
    if slot.buffer_pages:
        if stream_fullest < FILLING:
            return size
        # What was lost shows how much had to wait at once.
        factor = 2 + 2 * ledger.buffer_full / max(ledger.recorded, 1) + 2 * bool(ledger.buffer_full)
        pages = _leap(slot.buffer_pages, factor, MAX_BUFFER_PAGES)
        return size._replace(buffer_pages=max(size.buffer_pages, pages))
    wanted = sum(len(each.counts) for each in readings) + ledger.map_full
    if wanted < FILLING * slot.max_stacks:
        return size
    # Enough for a whole interval at this pace to leave the quota short of filling.
    factor = wanted / max(min(share_of_interval, 1), 1e-6) / FILLING / slot.max_stacks
    return size._replace(
        max_stacks=max(size.max_stacks, _leap(slot.max_stacks, factor, MAX_STACKS))
    )


def _leap(size: int, factor: float, most: int) -> int:
    """A power of two."""
    return min(1 << (round(size * min(max(factor, 2), _MAX_LEAP)) - 1).bit_length(), most)
