"""Fewer stacks that stand for all, where there are too many to hold.

A stack with a count of `step` or more is kept as it is. The samples of the others are cut into runs
of at most `step`, and one sample, drawn at random, takes the count of its whole run. That is what
sampling at a lower rate would have given, so no function's share is biased. Runs never span two
groups, so each group keeps its exact total.
"""

import functools
import heapq
import random
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

from fleetprof.profiles.labels import PID, Labels
from fleetprof.profiles.model import Interval

STACK_BYTES, FRAME_BYTES = 500, 16
"""Roughly the memory that each takes, while it is held and then encoded."""
NOTE = (
    "There are too many distinct stacks, so the rare ones are a random sample that stands for all. "
    "Each pod's total is exact, and each function's share is an unbiased estimate"
)


def group_of(labels: Labels) -> Labels:
    return labels.without(PID)


class Resampler:
    def __init__(self, seed: int = 0) -> None:
        self.step = 1
        self._chance = random.Random(seed)

    def fit(self, counts: Collection[int], most: int) -> None:
        """Raises the step until about `most` of these would be kept, and one more for a group."""
        most, rest = max(most, 1), sum(counts)
        if len(counts) <= most or rest <= most * self.step:
            return
        for count in heapq.nlargest(most - 1, counts):
            if count * most < rest:
                break
            most, rest = most - 1, rest - count
        self.step = max(self.step, -(-rest // most))

    def pick(self, groups: Sequence[int], counts: Sequence[int]) -> dict[int, int]:
        """The new counts of those that are kept, by position, in order."""
        step, rare = self.step, defaultdict[int, int](int)
        for group, count in zip(groups, counts, strict=True):
            if count < step:
                rare[group] += count
        draws = {group: self._draws(total) for group, total in rare.items()}
        ahead, weights = {}, {}
        for group, own in draws.items():
            ahead[group], weights[group] = next(own)
        kept: dict[int, int] = {}
        for at, (group, count) in enumerate(zip(groups, counts, strict=True)):
            if count >= step:
                kept[at] = count
                continue
            left = ahead[group] - count
            while left < 0:
                kept[at] = kept.get(at, 0) + weights[group]
                gap, weights[group] = next(draws[group])
                left += gap
            ahead[group] = left
        return kept

    def thin(self, interval: Interval, group: Callable[[Labels], Hashable] = group_of) -> None:
        """Resamples its counts in place. It must have no timestamps."""
        stacks, numbers = list(interval.counts), dict[Hashable, int]()
        number_of = functools.cache(lambda labels: numbers.setdefault(group(labels), len(numbers)))
        groups = [number_of(stack.labels) for stack in stacks]
        kept = self.pick(groups, list(interval.counts.values()))
        interval.counts = Counter({stacks[at]: count for at, count in kept.items()})

    def _draws(self, total: int) -> Iterator[tuple[int, int]]:
        """For each run: how far its drawn sample is from the last one drawn, and its length."""
        runs, last = -(-total // self.step), 0
        for run in range(runs):
            start, end = total * run // runs, total * (run + 1) // runs
            drawn = self._chance.randrange(start, end)
            yield drawn - last, end - start
            last = drawn
        yield max(total, sys.maxsize), 0
