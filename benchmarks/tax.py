"""The reported tax and slowdown against the truth, at several rates, depths and loads."""

import contextlib
import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.bench import Row
from benchmarks.solo import Ground, SoloAgent
from benchmarks.truth import CPUS, Comparison, compare, spinners

REPEATS = 5
TOLERANCE = 0.15
_RATES_HZ = (997, 4999)
_DEPTHS = (8, 32, 120, None)
"""None: the spinners are filtered out."""
_FLAG_NOTHING = {"maxCPUTax": "100%", "maxTargetSlowdown": "100%"}


def run() -> Iterator[Row]:
    results: defaultdict[tuple[int, int, int | None], list[Comparison]] = defaultdict(list)
    with Ground() as ground:
        # A new agent each time, so that each repeat has a calibration of its own.
        for _, cpus in itertools.product(range(REPEATS), (CPUS[-1:], CPUS)):
            with contextlib.ExitStack() as stack:
                agent = SoloAgent(ground, stack, max_node_tax="100%")
                _warm_up(ground, agent, cpus)
                for depth, rate_hz in itertools.product(_DEPTHS, _RATES_HZ):
                    with spinners(
                        ground, "target" if depth else "bystander", cpus, 130
                    ) as accounts:
                        sampling = {"frequencyHz": rate_hz, "stackDepth": depth or 64}
                        found = compare(agent, accounts, sampling=sampling, budget=_FLAG_NOTHING)
                        results[len(cpus), rate_hz, depth].append(found)
    for (busy, rate_hz, depth), runs in sorted(results.items(), key=lambda each: each[0][:2]):
        case = f"{busy} busy, {rate_hz} Hz, {f'depth {depth}' if depth else 'filtered out'}"
        yield _row(f"tax: {case}", [(each.reported_tax, each.true_tax) for each in runs])
        if depth:
            pairs = [(each.reported_slowdown or 0, each.true_slowdown) for each in runs]
            yield _row(f"slowdown: {case}", pairs)


def _warm_up(ground: Ground, agent: SoloAgent, cpus: Sequence[int]) -> None:
    """The agent calibrates under this load, and prepares its symbols."""
    with spinners(ground, "target", cpus, 130):
        agent.assign(sampling={"frequencyHz": 4999}, budget=_FLAG_NOTHING)
        agent.wait_until_prepared()


def _row(what: str, pairs: Sequence[tuple[float, float]]) -> Row:
    reported, true = (statistics.median(column) for column in zip(*pairs, strict=True))
    error = reported / true - 1
    figure = f"{reported:.2%} against {true:.2%}: {error:+.0%}"
    return Row(what, figure, f"within {TOLERANCE:.0%}", abs(error) <= TOLERANCE)
