"""What a sample costs with fleetprof, with perf, with BCC's profile, and with a bare timer.

The cost is what the workload feels, plus the profiler's own CPU time up to named stacks. For the
first, all profilers run at once and take turns in short windows, since a tick's cost drifts within
seconds. For the second, each runs alone.
"""

import contextlib
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.bench import Row, build_workload
from benchmarks.profilers import HZ, BareTimer, BccProfile, Fleetprof, Perf, Profiler, Work
from benchmarks.solo import Ground
from benchmarks.truth import CPUS, SPINNER, felt_in_turns, spinners

_RUNS, _REPEATS = 3, 4
_LEVELS = 24
"""With the program's entry and its reading of the clock, 32 frames."""
_FLOOR, _OURS, _FILTERED = "a bare timer", "fleetprof", "fleetprof, filtered out"
_PERF, _PERF_DWARF, _BCC = "`perf record -g`", "`perf record --call-graph dwarf`", "BCC's `profile`"


@dataclass
class _Runs:
    felt_us: list[float] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)

    @property
    def own_us(self) -> list[float]:
        """Where it is next to nothing, the noise in a tool's start-up can exceed it."""
        return [max(each.cpu_ns, 0) / max(each.samples + each.lost, 1) / 1e3 for each in self.work]

    @property
    def whole_us(self) -> list[float]:
        return [felt + own for felt, own in zip(self.felt_us, self.own_us, strict=True)]


def run() -> Iterator[Row]:
    with Ground() as ground:
        peers: dict[str, Profiler] = {_BCC: BccProfile(ground), _PERF: Perf(ground, "fp")}
        program = build_workload(SPINNER, ground.folder)
        ours = {
            _OURS: Fleetprof(ground, "FramePointer"),
            _FILTERED: Fleetprof(ground, "FramePointer", "bystander"),
        }
        runs = _measure(ground, program, {**peers, **ours})
        yield from _costs("frame pointers", runs)
        yield _ratio(f"whole cost against {_PERF}", runs, _OURS, _PERF, 0.8)
        yield _ratio("the part above the floor", runs, _OURS, _PERF, 0.3, above_floor=True)
        yield _ratio("a task that is filtered out, against the floor", runs, _FILTERED, _FLOOR, 1.1)

        peers[_PERF_DWARF] = Perf(ground, "dwarf")
        program = build_workload(SPINNER, ground.folder, "-fomit-frame-pointer")
        runs = _measure(ground, program, {**peers, _OURS: Fleetprof(ground, "Auto")})
        yield from _costs("no frame pointers", runs)
        yield _ratio(f"whole cost against {_PERF_DWARF}", runs, _OURS, _PERF_DWARF, 0.5)
        yield _ratio("the part above the floor", runs, _OURS, _PERF_DWARF, 0.2, above_floor=True)


def _measure(ground: Ground, program: Path, others: Mapping[str, Profiler]) -> dict[str, _Runs]:
    profilers = {_FLOOR: BareTimer(), **others}
    runs = {name: _Runs() for name in profilers}
    with spinners(ground, "target", CPUS[-1:], _LEVELS, program) as accounts:
        for _ in range(_RUNS):
            with contextlib.ExitStack() as stack:
                timers = [stack.enter_context(each.timers()) for each in profilers.values()]
                repeats = [felt_in_turns(timers, accounts) for _ in range(_REPEATS)]
            for at, (name, profiler) in enumerate(profilers.items()):
                shares = [share for repeat in repeats for share in repeat[at][0]]
                runs[name].felt_us.append(statistics.median(shares) / HZ * 1e6)
                runs[name].work.append(profiler.steady_work())
    return runs


def _costs(workload: str, runs: Mapping[str, _Runs]) -> Iterator[Row]:
    for name, each in runs.items():
        felt_us, own_us = map(statistics.median, (each.felt_us, each.own_us))
        figure = f"{_spread(each.whole_us, '.1f')} µs: felt {felt_us:.1f}, own {own_us:.2f}"
        total = Work(*map(sum, zip(*each.work, strict=True)))
        if name not in (_FLOOR, _FILTERED):
            lost = total.lost / (total.samples + total.lost)
            figure += f"; {total.complete / total.samples:.1%} complete, {lost:.2%} lost"
        yield Row(f"{workload}: {name}", figure)


def _ratio(
    what: str,
    runs: Mapping[str, _Runs],
    ours: str,
    theirs: str,
    most: float,
    above_floor: bool = False,
) -> Row:
    costs = zip(*(runs[name].whole_us for name in (ours, theirs, _FLOOR)), strict=True)
    ratios = [(a - floor * above_floor) / (b - floor * above_floor) for a, b, floor in costs]
    figure = f"{_spread(ratios, '.2f')} times"
    return Row(what, figure, f"at most {most}", statistics.median(ratios) <= most)


def _spread(values: list[float], style: str) -> str:
    return f"{statistics.median(values):{style}} ({min(values):{style}} to {max(values):{style}})"
