"""Keeps the cost of a tick up to date, for a small share of what the ticks cost.

On a shared machine that cost drifts by tens of percent within seconds, so no single moment's
reading will do. The agent starts with a burst, and then takes one short reading at a time.

A tick also costs less the more often they come, since the code that handles it stays in the caches.
So readings are taken while the policies' own timers run, and start afresh when those change much.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Collection

from fleetprof.api.reasons import NoticeReason
from fleetprof_agent.collectors.averages import middle_mean
from fleetprof_agent.system.problems import Problem

RATE_HZ = 9973
MAX_ERROR = 0.15

_BURST, _READINGS_FROM_BURST, _MAX_BURSTS = 12, 3, 4
_YOUNG_UNTIL, _KEPT = 9, 24
_SHORTEST_GAP_S, _LONGEST_GAP_S, _SHORTEST_BURST_GAP_S = 0.9, 30.0, 2.0
_ALIKE_WITHIN = 2
_TICKS_PER_READING = 5000
"""A reading takes 2 ms, and so many ticks take twenty times that or more."""
_MAX_FAILURES = 5
_SLOWEST_HZ, _FIRST_HZ, _MAX_LOAD = 997, 4999, 0.25

Read = Callable[[int, int], list[float]]
"""Takes a rate and a number of readings, and gives the clean ones."""


def _standard_error(costs_ns: Collection[float]) -> float:
    """Of their middle mean, which a stray reading does not move."""
    cut = len(costs_ns) // 4
    middle = sorted(costs_ns)[cut : len(costs_ns) - cut]
    clipped = [middle[0]] * cut + middle + [middle[-1]] * cut
    # statistics.stdev works in exact fractions, and this runs for every report.
    deviation = math.dist(clipped, [statistics.fmean(clipped)] * len(clipped))
    return deviation * math.sqrt(len(clipped) / (len(clipped) - 1)) / len(middle)


def _affordable_hz(costs_ns: Collection[float]) -> int:
    """Where interrupts are very dear, as under emulation, the full rate would leave no time.

    No stray reading may set it. A lower rate makes the spins longer, and on a busy node they would
    all be cut short, so that no reading could ever raise it again.
    """
    if not costs_ns:
        return _FIRST_HZ
    return min(RATE_HZ, max(int(_MAX_LOAD * 1e9 / statistics.median_low(costs_ns)), _SLOWEST_HZ))


class Calibration:
    """Its methods spin on the calling thread."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self._costs_ns: deque[float] = deque(maxlen=_KEPT)
        self._under_hz = 0
        self._attempts = self._failures = self._ticks = 0
        self._read_at_s = self._burst_at_s = -math.inf
        self.tick_cost_ns: int | None = None

    @property
    def is_due(self) -> bool:
        waited_s = time.monotonic() - self._read_at_s
        wanted = self._attempts < _YOUNG_UNTIL or self._ticks >= _TICKS_PER_READING
        return waited_s >= (_SHORTEST_GAP_S if wanted or self.problem else _LONGEST_GAP_S)

    @property
    def problem(self) -> Problem | None:
        if self.tick_cost_ns is None:
            effect = "so the tax is unknown"
        elif self._failures >= _MAX_FAILURES:
            effect = "so the tax rests on an old one"
        elif _standard_error(self._costs_ns) > MAX_ERROR * self.tick_cost_ns:
            effect = f"so the tax may be off by more than {MAX_ERROR:.0%}"
        else:
            return None
        return Problem(
            NoticeReason.NOISY_CALIBRATION,
            f"The node is too noisy for a clean reading of what a timer interrupt costs, {effect}. "
            "The agent keeps trying; see whether it is starved of CPU.",
        )

    def count_ticks(self, ticks: int) -> None:
        self._ticks += ticks

    def follow(self, timers_hz: int, max_rate_hz: int) -> None:
        """Call when timers have started, with the sum of their rates."""
        slower_hz, faster_hz = sorted((timers_hz, self._under_hz))
        too_soon = time.monotonic() - self._burst_at_s < _SHORTEST_BURST_GAP_S
        if faster_hz <= _ALIKE_WITHIN * slower_hz or too_soon:
            return
        self._burst_at_s, self._under_hz, self._attempts = time.monotonic(), timers_hz, 0
        readings_ns: list[float] = []
        for _ in range(_MAX_BURSTS):
            readings_ns += self._take(_BURST, max_rate_hz)
            if len(readings_ns) >= _READINGS_FROM_BURST:
                self._costs_ns.clear()
                count = max(len(readings_ns) * _READINGS_FROM_BURST // _BURST, _READINGS_FROM_BURST)
                self._keep([middle_mean(readings_ns[at::count]) for at in range(count)])
                if not self.problem:
                    return
        if len(readings_ns) < _READINGS_FROM_BURST:
            self._keep([])

    def refresh(self, max_rate_hz: int) -> None:
        self._read_at_s, self._ticks = time.monotonic(), 0
        self._attempts += 1
        self._keep(self._take(1 if self.tick_cost_ns else _READINGS_FROM_BURST, max_rate_hz))

    def _take(self, readings: int, max_rate_hz: int) -> list[float]:
        costs_ns: list[float] = []
        for asked in (1, readings - 1):
            if asked:
                rate_hz = _affordable_hz([*self._costs_ns, *costs_ns])
                costs_ns += self._read(min(rate_hz, max_rate_hz), asked)
        return costs_ns

    def _keep(self, costs_ns: list[float]) -> None:
        self._failures = 0 if costs_ns else self._failures + 1
        self._costs_ns += costs_ns
        if len(self._costs_ns) >= _READINGS_FROM_BURST:
            self.tick_cost_ns = round(middle_mean(self._costs_ns))
