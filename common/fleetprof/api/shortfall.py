"""What a reply says is missing, in words.

A fetch is partial exactly when `lacks` gives something for one of its events. The command's exit
code, each format's mark and the operator's audit log all rest on that.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import Gap
from fleetprof.api.protocol import GapReason
from fleetprof.api.units import format_percent
from fleetprof.base.escaping import printable
from fleetprof.profiles.coverage import Missing

UNNAMED_NODE = "[another node]"
_MAX_WORDS = 400
_MAX_CAUSES = 12
_LEAST_PAUSE_S, _ADJOINING_S = 1.0, 0.1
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
    reply.REFUSED: "the operator refused to run the policy",
}
_IN_PART = (GapReason.PODS_UNKNOWN, GapReason.UNIDENTIFIED, GapReason.UNATTRIBUTED)
_PAUSES: dict[str, str] = {
    reply.NO_NAMESPACE: "the namespace did not exist yet",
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
                Gap(from_age_s=from_s, to_age_s=to_s, reason=reply.REFUSED, lost=True, message=why)
                for from_s, to_s, why in event.refusals
            ]
            return list(_losses("", gaps, asked.at_s, asked))
        case reply.Missing(node, reason, message, from_age_s, to_age_s):
            node, reason, message = name_of(node), one_line(reason), one_line(message)
            if from_age_s <= to_age_s:
                return [Missing(node, reason, message)]
            extent = _extent([Gap(from_age_s=from_age_s, to_age_s=to_age_s)], asked.at_s)
            return [_missing(node, reason, message, extent, asked.end_s - asked.start_s)]
        case reply.Answer(node, _, end) if end.HasField("failure"):
            words = one_line(f"its agent failed: {end.failure.message}")
            return [Missing(name_of(node), one_line(end.failure.reason), words)]
        case reply.Answer(node, _, end):
            return list(_losses(name_of(node), end.gaps, end.clock_ns / 1e9 or asked.at_s, asked))
    return []


class Pauses:
    """Time in which nothing was to be sampled. Each cause is said once for all nodes."""

    def __init__(self) -> None:
        self._longest: dict[str, _Extent] = {}

    def hear(self, answer: reply.Answer, asked: Asked) -> None:
        for reason in _PAUSES:
            if gaps := [gap for gap in answer.end.gaps if gap.reason == reason and not gap.lost]:
                extent = _extent(gaps, answer.end.clock_ns / 1e9 or asked.at_s)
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


def _losses(node: str, gaps: Iterable[Gap], now_s: float, asked: Asked) -> Iterator[Missing]:
    """In proportion to the time in which the node was to be sampling."""
    by_cause, due_s = defaultdict[tuple[str, str], list[Gap]](list), asked.end_s - asked.start_s
    for gap in _with_starts_joined(gaps):
        if gap.lost:
            by_cause[one_line(gap.reason)[:64], one_line(gap.message)].append(gap)
        else:
            due_s -= seconds(gap.from_age_s - gap.to_age_s)
    for (reason, detail), own in list(by_cause.items())[:_MAX_CAUSES]:
        cause = _LOSSES.get(reason, f"its agent gives the reason {reason}")
        cause += f" ({detail})" if detail else ""
        yield _missing(node, reason, cause, _extent(own, now_s), due_s)


def _with_starts_joined(gaps: Iterable[Gap]) -> list[Gap]:
    """A loss ends when sampling resumes, so a restart is one gap with one cause."""
    joined: list[Gap] = []
    for gap in gaps:
        last = joined[-1] if joined and joined[-1].lost else None
        is_start = gap.lost and gap.reason == GapReason.STARTING
        if last and is_start and abs(last.to_age_s - gap.from_age_s) < _ADJOINING_S:
            joined[-1] = Gap(to_age_s=gap.to_age_s, from_age_s=last.from_age_s, lost=True)
            joined[-1].reason, joined[-1].message = last.reason, last.message
        else:
            joined.append(gap)
    return joined


def _missing(node: str, reason: str, cause: str, extent: _Extent, due_s: float) -> Missing:
    due_s = max(due_s, extent.seconds)
    share = format_percent(extent.seconds / due_s if due_s else 0)
    verb = "lacks some samples in" if reason in _IN_PART else "lacks"
    amount = f"{_length(extent.seconds)} of {_length(due_s)} ({share})"
    times_ns = (round(each * 1e9) for each in extent[:3])
    return Missing(node, reason, f"{verb} {amount}, {extent}: {cause}", *times_ns)


def _extent(gaps: list[Gap], now_s: float) -> _Extent:
    return _Extent(
        max(now_s - max(seconds(gap.from_age_s) for gap in gaps), 0),
        max(now_s - min(seconds(gap.to_age_s) for gap in gaps), 0),
        min(sum(seconds(gap.from_age_s - gap.to_age_s) for gap in gaps), 1e9),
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
