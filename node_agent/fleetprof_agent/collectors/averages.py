"""For measured costs, where a stray interrupt makes a few readings far too large."""

import statistics
from collections.abc import Sequence


def middle_mean(values: Sequence[float]) -> float:
    """The mean without the lowest and the highest quarter."""
    cut = len(values) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])
