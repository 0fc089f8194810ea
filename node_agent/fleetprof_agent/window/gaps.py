"""What an answer lacks of the span that was asked for, and why."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.profiles.stored import Loss
from fleetprof_agent.window.jobs import Span

MAX_GAPS = 100
# Intervals meet only as well as two clocks agree, and a span's ends are known less well still.
_LEAST_LOSS_NS, _LEAST_PAUSE_NS, _LEAST_PAUSE_AT_AN_END_NS = 2 * 10**6, 2 * 10**7, 10**9


class Gap(NamedTuple):
    start_ns: int
    end_ns: int
    reason: GapReason

    @property
    def is_loss(self) -> bool:
        return self.reason is not GapReason.NOT_PROFILING


def gaps_in(span: Span, covered: Iterable[Span], losses: Sequence[Loss]) -> list[Gap]:
    """Oldest first. Where losses overlap, the first of them gives the reason."""
    gaps = []
    for start_ns, end_ns in _holes(span, covered):
        near = [each for each in losses if each.start_ns < end_ns and start_ns < each.end_ns]
        edges = {ns for each in near for ns in each[1:3] if start_ns < ns < end_ns}
        for from_ns, to_ns in pairwise(sorted({start_ns, end_ns, *edges})):
            reasons = (each.reason for each in near if each.start_ns <= from_ns < each.end_ns)
            gap = Gap(from_ns, to_ns, next(reasons, GapReason.NOT_PROFILING))
            least_ns = _LEAST_PAUSE_AT_AN_END_NS if {from_ns, to_ns} & {*span} else _LEAST_PAUSE_NS
            if to_ns - from_ns >= (_LEAST_LOSS_NS if gap.is_loss else least_ns):
                gaps.append(gap)
    return _at_most(MAX_GAPS, _joined(gaps))


def _holes(span: Span, covered: Iterable[Span]) -> Iterable[Span]:
    reached_ns, end_ns = span
    for from_ns, to_ns in (*sorted(covered), (end_ns, end_ns)):
        if reached_ns < min(from_ns, end_ns):
            yield reached_ns, min(from_ns, end_ns)
        reached_ns = max(reached_ns, to_ns)


def _joined(gaps: list[Gap]) -> list[Gap]:
    joined: list[Gap] = []
    for gap in gaps:
        last = joined[-1] if joined else None
        if last and last.reason is gap.reason and gap.start_ns - last.end_ns < _LEAST_LOSS_NS:
            joined[-1] = last._replace(end_ns=gap.end_ns)
        else:
            joined.append(gap)
    return joined


def _at_most(most: int, gaps: list[Gap]) -> list[Gap]:
    """Short pauses are left out first. Then the oldest losses are told as one."""
    losses = [each for each in gaps if each.is_loss]
    if (excess := len(losses) - most) > 0:
        return [losses[0]._replace(end_ns=losses[excess].end_ns), *losses[excess + 1 :]]
    pauses = [each for each in gaps if not each.is_loss]
    pauses.sort(key=lambda each: each.start_ns - each.end_ns)
    return sorted([*losses, *pauses[:-excess]])
