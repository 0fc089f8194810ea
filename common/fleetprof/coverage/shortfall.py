"""What a reply says is missing, in words.

A fetch is partial exactly when `lacks` gives something for one of its events. The command's exit
code, each format's mark and the operator's audit log all rest on that.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.api.protocol import GapReason
from fleetprof.api.reasons import AnswerReason
from fleetprof.api.units import format_percent
from fleetprof.base.escaping import printable
from fleetprof.coverage.gaps import Gap
from fleetprof.coverage.timeline import joined
from fleetprof.profiles.coverage import Missing

UNNAMED_NODE = "[another node]"
_MAX_WORDS = 400
_MAX_CAUSES = 12
_LEAST_PAUSE_S, _ADJOINING_NS = 1.0, 10**8
_LOSSES: dict[str, str] = {
    GapReason.STARTING: "the policy was slow to start there",
    GapReason.FAILED: "the policy had failed there",
    GapReason.NODE_FULL: "the node had no room for the policy (NodeFull)",
    GapReason.BUDGET_SUSPENDED: "the policy was suspended by its budget",
    GapReason.PODS_UNKNOWN: "a pod started while its agent could not reach the API server",
    GapReason.OPERATOR_AWAY: "the policy, or an edit of it, had not reached its agent",
    GapReason.AGENT_STOPPED: "its agent was stopped",
    GapReason.INTERRUPTED: "its agent was killed, or the node went down",
    GapReason.UNRECORDED: "no agent had come yet, or its state folder has been emptied since",
    GapReason.EXPIRED: "that is older than the node keeps profiles for",
    GapReason.EVICTED: "that was evicted when its store was full",
    GapReason.DISK_FULL: "its disk was full",
    GapReason.READ_ONLY: "its disk was read-only",
    GapReason.UNWRITTEN: "that could not be written to its disk",
    GapReason.REMOVED: "something deleted the files from its state folder",
    GapReason.CORRUPT: "that is damaged on its disk",
    GapReason.NEWER_FORMAT: "a later release wrote that, and its agent cannot read it",
    GapReason.PENDING: "that was not written in time for this fetch",
    GapReason.UNIDENTIFIED: "its agent could not learn from the API server whose they are",
    GapReason.UNATTRIBUTED: "they have no namespace UID, and are from when the namespace was "
    "made, so they may be of an earlier one of that name",
    AnswerReason.REFUSED: "the operator refused to run the policy",
}
_IN_PART = (GapReason.PODS_UNKNOWN, GapReason.UNIDENTIFIED, GapReason.UNATTRIBUTED)
_PAUSES: dict[str, str] = {
    AnswerReason.NAMESPACE_NOT_CREATED: "the namespace did not exist yet",
    GapReason.NOT_CREATED: "the policy did not exist yet",
    GapReason.STARTING: "the policy was starting",
    GapReason.SUSPENDED: "the policy was suspended by its owner",
    GapReason.ENDED: "the policy's duration had run out",
}


class Asked(NamedTuple):
    """A fetch's span, and when it was asked for, in seconds since the Unix epoch."""

    start_s: float
    end_s: float
    at_s: float


class _Extent(NamedTuple):
    """Of one or more gaps."""

    start_s: float
    end_s: float
    seconds: float
    gaps: int

    def __str__(self) -> str:
        start, end = _clock(self.start_s), _clock(self.end_s)
        if self.gaps > 1:
            return f"in {self.gaps} gaps between {start} and {end}"
        return f"at {start}" if start == end else f"from {start} to {end}"


def lacks(event: reply.Event, asked: Asked) -> list[Missing]:
    """The samples that may have been due, and that this part of a reply does not bring."""
    match event:
        case reply.Plan():
            gaps = [
                Gap(*_dated(from_s, to_s, asked.at_s), AnswerReason.REFUSED, message=why)
                for from_s, to_s, why in event.refusals
            ]
            return list(_losses("", gaps, asked))
        case reply.Missing(node, reason, message, from_age_s, to_age_s):
            node, reason, message = name_of(node), one_line(reason), one_line(message)
            if from_age_s <= to_age_s:
                return [Missing(node, reason, message)]
            extent = _extent([Gap(*_dated(from_age_s, to_age_s, asked.at_s), reason)])
            return [_missing(node, reason, message, extent, asked.end_s - asked.start_s)]
        case reply.Answer(node, _, end) if end.HasField("failure"):
            words = one_line(f"its agent failed: {end.failure.message}")
            return [Missing(name_of(node), one_line(end.failure.reason), words)]
        case reply.Answer(node, _, end):
            return list(_losses(name_of(node), _gaps_in(end, asked), asked))
    return []


class Pauses:
    """Time in which nothing was to be sampled. Each cause is said once for all nodes."""

    def __init__(self) -> None:
        self._longest: dict[str, _Extent] = {}

    def hear(self, answer: reply.Answer, asked: Asked) -> None:
        pauses = [gap for gap in _gaps_in(answer.end, asked) if not gap.is_loss]
        for reason in _PAUSES:
            if gaps := [gap for gap in pauses if gap.reason == reason]:
                extent = _extent(gaps)
                longest = self._longest.get(reason)
                if extent.seconds >= (longest.seconds if longest else _LEAST_PAUSE_S):
                    self._longest[reason] = extent

    def notes(self) -> Iterator[str]:
        for reason, extent in self._longest.items():
            yield f"{_PAUSES[reason]} for {_length(extent.seconds)} of the span, {extent}"


def name_of(node: str) -> str:
    return one_line(node) or UNNAMED_NODE


def one_line(text: str) -> str:
    """For words that came from a node."""
    return printable(" ".join(text.split())[:_MAX_WORDS]).rstrip(".")


def seconds(value: float) -> float:
    """For a figure that came from a node."""
    return min(value, 1e9) if value > 0 else 0.0


def _gaps_in(end: UploadEnd, asked: Asked) -> Iterator[Gap]:
    """As the node's record has them. On the wire they are ages."""
    for gap in end.gaps:
        span = _dated(gap.from_age_s, gap.to_age_s, end.clock_ns / 1e9 or asked.at_s)
        yield Gap(*span, gap.reason, gap.lost, gap.message)


def _dated(from_age_s: float, to_age_s: float, now_s: float) -> tuple[int, int]:
    end_ns = round(now_s * 1e9) - round(seconds(to_age_s) * 1e9)
    return end_ns - round(seconds(from_age_s - to_age_s) * 1e9), end_ns


def _losses(node: str, gaps: Iterable[Gap], asked: Asked) -> Iterator[Missing]:
    """In proportion to the time in which the node was to be sampling."""
    by_cause, due_s = defaultdict[tuple[str, str], list[Gap]](list), asked.end_s - asked.start_s
    for gap in joined(gaps, _is_restart):
        if gap.is_loss:
            by_cause[one_line(gap.reason)[:64], one_line(gap.message)].append(gap)
        else:
            due_s -= (gap.end_ns - gap.start_ns) / 1e9
    for (reason, detail), own in list(by_cause.items())[:_MAX_CAUSES]:
        cause = _LOSSES.get(reason, f"its agent gives the reason {reason}")
        cause += f" ({detail})" if detail else ""
        yield _missing(node, reason, cause, _extent(own), due_s)


def _is_restart(last: Gap, gap: Gap) -> bool:
    """A loss ends when sampling resumes, so a restart is one gap with one cause."""
    is_start = gap.is_loss and gap.reason == GapReason.STARTING
    return last.is_loss and is_start and abs(gap.start_ns - last.end_ns) < _ADJOINING_NS


def _missing(node: str, reason: str, cause: str, extent: _Extent, due_s: float) -> Missing:
    due_s = max(due_s, extent.seconds)
    share = format_percent(extent.seconds / due_s if due_s else 0)
    verb = "lacks some samples in" if reason in _IN_PART else "lacks"
    amount = f"{_length(extent.seconds)} of {_length(due_s)} ({share})"
    times_ns = (round(each * 1e9) for each in extent[:3])
    return Missing(node, reason, f"{verb} {amount}, {extent}: {cause}", *times_ns)


def _extent(gaps: list[Gap]) -> _Extent:
    return _Extent(
        max(min(gap.start_ns for gap in gaps), 0) / 1e9,
        max(*(gap.end_ns for gap in gaps), 0) / 1e9,
        seconds(sum(gap.end_ns - gap.start_ns for gap in gaps) / 1e9),
        len(gaps),
    )


def _clock(at_s: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at_s))


def _length(length_s: float) -> str:
    if length_s < 120:
        return f"{length_s:.2g} s" if length_s < 9.95 else f"{length_s:.0f} s"
    minutes, rest_s = divmod(round(length_s), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "min"), (0 if hours else rest_s, "s"))
    return " ".join(f"{amount:,} {unit}" for amount, unit in parts if amount)
