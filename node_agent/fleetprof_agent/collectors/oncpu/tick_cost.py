"""Measures what one timer interrupt takes from the task that it lands on.

No kernel counter shows this cost, and it is most of the tax. So the agent feels it: it spins on the
clock and sums the gaps, with a timer on its own thread first off and then on. Each spin is cut into
slices of one period, so that a slice holds one tick. Other interrupts land in only a few slices,
and comparing the middle halves leaves those out.

A spin lasts under a millisecond, so that it fits between the time slices of busy neighbours. One in
which the thread was switched out is thrown away.
"""

import cmath
import contextlib
import itertools
import math
import os
import random
import resource
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

from fleetprof_agent.bpfload.libbpf import Map
from fleetprof_agent.collectors.averages import middle_mean
from fleetprof_agent.collectors.oncpu.timers import Timer, period_ns

_SLICES = 8
_ATTEMPTS = 4
_WORTH_MOVING_HZ = 400


@contextlib.contextmanager
def where_ticks_land(busy_ns: Mapping[int, int], timers_hz: int) -> Iterator[None]:
    """Moves this thread to a CPU that is drawn by how busy it was, among those it may use.

    A tick is dearer on a CPU that has just left idle, which is where the scheduler would put the
    agent. Slow timers cost too little to be worth taking a workload's CPU for.
    """
    allowed = os.sched_getaffinity(0)
    weights = {cpu: ns for cpu, ns in busy_ns.items() if cpu in allowed and ns > 0}
    if timers_hz < _WORTH_MOVING_HZ or not weights:
        yield
        return
    os.sched_setaffinity(0, random.choices(list(weights), list(weights.values())))
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def read_tick_costs_ns(program_fd: int, ledger: Map, rate_hz: int, readings: int) -> list[float]:
    """The clean ones among so many readings, less what the program timed of itself."""
    step_ns, costs_ns = _step_ns(), []
    timer = Timer(program_fd, rate_hz, cpu=None)
    try:
        for _ in range(readings * _ATTEMPTS):
            off = _spin(period_ns(rate_hz), step_ns, None)
            on = off and _spin(period_ns(rate_hz), step_ns, timer)
            counted = ledger.take(0)
            # Fewer ticks than slices: the kernel withheld some, or the machine was paused.
            if off and on and counted.ticks >= _SLICES:
                cost_ns = middle_mean(on) - middle_mean(off) - counted.self_ns / counted.ticks
                if cost_ns > 0:
                    costs_ns.append(cost_ns)
            if len(costs_ns) == readings:
                break
    finally:
        timer.close()
    return costs_ns


def _step_ns() -> int:
    clock = time.perf_counter_ns
    times = [clock() for _ in range(50)]
    return round(statistics.median(b - a for a, b in itertools.pairwise(times)))


def _switches() -> int:
    usage = resource.getrusage(resource.RUSAGE_THREAD)
    return usage.ru_nvcsw + usage.ru_nivcsw


def _spin(slice_ns: int, step_ns: int, timer: Timer | None) -> list[int] | None:
    """The time lost in each slice. None if the thread was switched out."""
    clock, threshold_ns = time.perf_counter_ns, max(8 * step_ns, 500)
    gaps, switches = [], _switches()
    if timer:
        timer.enable()
    started = now = clock()
    end = started + (_SLICES + 1) * slice_ns
    while now < end:
        last, now = now, clock()
        if now - last > threshold_ns:
            gaps.append((last - started, now - last - step_ns))
    if timer:
        timer.disable()
    if _switches() != switches:
        return None
    # A timer goes on where it was stopped, so its ticks may come anywhere in a period. Slices are
    # centred on where most of the time was lost, lest jitter put two ticks in one.
    phase_ns = _phase_ns(gaps, slice_ns)
    lost_ns = [0] * _SLICES
    first = 1 if phase_ns < slice_ns // 2 else 0
    for at_ns, gap_ns in gaps:
        index = round((at_ns - phase_ns) / slice_ns) - first
        if 0 <= index < _SLICES:
            lost_ns[index] += gap_ns
    return lost_ns


def _phase_ns(gaps: Sequence[tuple[int, int]], slice_ns: int) -> float:
    turns = sum(cmath.rect(gap_ns, math.tau * at_ns / slice_ns) for at_ns, gap_ns in gaps)
    return cmath.phase(turns) / math.tau % 1 * slice_ns
