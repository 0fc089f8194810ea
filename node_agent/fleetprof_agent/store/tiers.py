"""Which files to merge: those that start in one block of time, once the block is old enough."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from fleetprof.profiles.stored import Stored

_MINUTE_NS = 60 * 10**9


class _Tier(NamedTuple):
    level: int
    block_ns: int
    after_ns: int
    hurried_after_ns: int
    """For a large holder in a window that is nearly full."""


_TIERS = (
    _Tier(2, 60 * _MINUTE_NS, 180 * _MINUTE_NS, 60 * _MINUTE_NS),
    _Tier(1, 5 * _MINUTE_NS, 30 * _MINUTE_NS, 5 * _MINUTE_NS),
)


def groups(
    files: Iterable[Stored], now_ns: int, hurried: bool
) -> Iterator[tuple[int, list[Stored]]]:
    """Each with the level that it reaches. No other file of its kind has a number in between."""

    def place(stored: Stored) -> tuple[str, int, int]:
        for level, block_ns, after_ns, hurried_after_ns in _TIERS:
            block = stored.start_ns // block_ns
            if now_ns - (block + 1) * block_ns >= (hurried_after_ns if hurried else after_ns):
                return stored.kind, level, block
        return stored.kind, 0, 0

    in_order = sorted(files, key=lambda each: (each.kind, each.first))
    for (_, level, _), run in groupby(in_order, place):
        group = list(run)
        levels = [each.level for each in group]
        if len(group) > 1 and min(levels) < level and max(levels) <= level:
            yield level, group
