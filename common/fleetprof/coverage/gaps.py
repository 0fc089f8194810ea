"""What an answer lacks of the span that was asked for, and why. Pure."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.record import (
    ANYONE,
    NODE,
    PAUSES,
    SAMPLED,
    SLACK_NS,
    SOMETHING,
    Record,
    Topic,
    namespace_of,
    unseen_since_ns,
)
from fleetprof.coverage.timeline import Timeline, Value, joined

MAX_GAPS = 100
USUAL_START_NS = 15 * 10**9
"""A new policy may take this long to reach the kernel, and have lost nothing by it."""
LONG_ABSENCE_NS = 300 * 10**9
"""In more than this, pods and policies may well have come and gone unseen."""
RECORD_FULL: Value = (GapReason.UNRECORDED, "the record of that time gave way to newer ones")
# Intervals meet only as well as two clocks agree, and a span's ends are known less well still.
_LEAST_LOSS_NS, _LEAST_PAUSE_NS, _LEAST_PAUSE_AT_AN_END_NS = 2 * 10**6, 2 * 10**7, 10**9

Span = tuple[int, int]


class Gap(NamedTuple):
    start_ns: int
    end_ns: int
    reason: str
    is_loss: bool = True
    message: str = ""


class Question(NamedTuple):
    folder: str
    kind: str
    span: Span
    namespace: str = ""
    """Only the targets of this namespace matter."""
    is_guest: bool = False
    """And it may learn of no others."""
    horizon_ns: int = 0
    """The store reaches back to this."""
    pending_since_ns: int | None = None
    """What has been sampled since may still be on its way to the store."""
    reach: Value = (ANYONE,)
    """The namespaces that the policy can have targets in, for as long as nobody has looked."""


def gaps_in(
    record: Record, question: Question, stored: Iterable[Span], unreadable: Sequence[Gap] = ()
) -> list[Gap]:
    """Oldest first. `stored` is what the answer's files cover, and `unreadable` what others do."""
    reading, gaps = _Reading(record, question, stored, unreadable), []
    for start_ns, end_ns in pairwise(reading.edges()):
        if gap := reading.gap(start_ns, end_ns):
            gaps.append(gap)
    gaps = [each for each in joined(gaps, _is_same) if _is_worth_telling(each, question.span)]
    return _at_most(MAX_GAPS, joined(gaps, _is_same))


class _Reading:
    def __init__(
        self, record: Record, question: Question, stored: Iterable[Span], unreadable: Sequence[Gap]
    ) -> None:
        self._question, folder = question, question.folder
        self._stored, self._unreadable = Timeline(), Timeline()
        for span in stored:
            self._stored.set(*span, SAMPLED)
        for gap in unreadable:
            self._unreadable.set(gap.start_ns, gap.end_ns, (gap.reason,))
        self._own = record.timeline(folder, question.kind)
        self._targets = record.timeline(folder, Topic.TARGETS)
        self._unknown_pods = record.timeline(folder, Topic.UNKNOWN_PODS)
        self._agent = record.timeline(NODE, Topic.AGENT)
        self._uids = record.timeline(folder, Topic.UID)
        holders = (f"{namespace_of(folder)}_", NODE)
        forgotten = [record.timeline(each, Topic.FORGOTTEN).entries for each in holders]
        self._forgotten_ns = max((each[-1].end_ns for each in forgotten if each), default=0)
        self._created_ns = self._uids.entries[-1].start_ns if self._uids.entries else 0
        self._unseen_since_ns = unseen_since_ns(self._own)
        self._is_stranger = question.is_guest and not any(
            self._concerns(each.value) for each in self._targets.entries
        )

    def edges(self) -> list[int]:
        question, span = self._question, self._question.span
        timelines = (self._stored, self._unreadable, self._own, self._targets, self._unknown_pods)
        edges = {
            ns for each in (*timelines, self._agent, self._uids) for ns, _, _ in each.parts(*span)
        }
        edges |= {question.horizon_ns, question.pending_since_ns or 0, self._forgotten_ns, span[1]}
        return sorted(ns for ns in edges if span[0] <= ns <= span[1])

    def gap(self, start_ns: int, end_ns: int) -> Gap | None:
        """For a span in which nothing changes."""
        is_guest, cause = self._question.is_guest, self._cause_at(start_ns)
        reason, message = (*cause, "", "")[:2]
        had_targets = self._had_targets_at(start_ns, reason)
        if cause and reason not in PAUSES and had_targets:
            is_loss = reason != GapReason.STARTING or self._is_slow_start(start_ns)
            return Gap(start_ns, end_ns, reason, is_loss, "" if is_guest else message)
        if self._concerns(self._unknown_pods.at(start_ns) or ()):
            return Gap(start_ns, end_ns, GapReason.PODS_UNKNOWN)
        if not cause and (had_targets or not is_guest):
            return None
        # To a guest, time in which only others had targets is like time in which nobody had.
        if reason not in PAUSES or self._is_stranger:
            is_known = is_guest or self._own.at(start_ns) or self._targets.at(start_ns) is not None
            reason = GapReason.NO_TARGETS if is_known else GapReason.NOT_PROFILING
        return Gap(start_ns, end_ns, reason, is_loss=False)

    def _cause_at(self, ns: int) -> Value:
        """Empty where the samples are there."""
        if self._stored.at(ns):
            return ()
        if unreadable := self._unreadable.at(ns):
            return unreadable
        own, pending_since_ns = self._own.at(ns), self._question.pending_since_ns
        cause = own or self._agent.at(ns) or (GapReason.UNRECORDED,)
        if own is None and ns < self._forgotten_ns:
            cause = RECORD_FULL
        if own is None and ns < self._created_ns and not self._uids.at(ns):
            return (GapReason.NOT_CREATED,)
        if ns < self._question.horizon_ns and not (own and own[0] in PAUSES):
            return (GapReason.EXPIRED,)
        if cause != SAMPLED:
            return cause
        is_pending = pending_since_ns is not None and ns >= pending_since_ns
        return (GapReason.PENDING,) if is_pending else (GapReason.REMOVED,)

    def _had_targets_at(self, ns: int, reason: str) -> bool:
        if ns >= self._unseen_since_ns:
            return self._concerns(self._question.reach)
        if (targets := self._targets.at(ns)) is not None:
            return self._concerns(targets)
        # The node had the policy neither before nor after.
        if reason in (GapReason.AGENT_STOPPED, GapReason.INTERRUPTED):
            absence = self._agent.entry_at(ns)
            return absence is not None and absence.end_ns - absence.start_ns > LONG_ABSENCE_NS
        return reason not in ("", GapReason.OPERATOR_AWAY)

    def _concerns(self, namespaces: Value) -> bool:
        return ANYONE in namespaces or (self._question.namespace or SOMETHING) in namespaces

    def _is_slow_start(self, ns: int) -> bool:
        """Or one that only prolongs a loss, as the record then says in its message."""
        start = self._own.entry_at(ns)
        assert start
        lasted_ns = min(start.end_ns, self._question.span[1]) - start.start_ns
        return len(start.value) > 1 or lasted_ns > USUAL_START_NS


def _is_worth_telling(gap: Gap, span: Span) -> bool:
    least_ns = _LEAST_PAUSE_AT_AN_END_NS if {*gap[:2]} & {*span} else _LEAST_PAUSE_NS
    if gap.is_loss:
        is_by_absence = gap.reason in (GapReason.REMOVED, GapReason.UNRECORDED)
        least_ns = SLACK_NS if is_by_absence else _LEAST_LOSS_NS
    return gap.end_ns - gap.start_ns >= least_ns


def _is_same(last: Gap, gap: Gap) -> bool:
    return last[2:] == gap[2:] and gap.start_ns - last.end_ns < _LEAST_LOSS_NS


def _at_most(most: int, gaps: list[Gap]) -> list[Gap]:
    """Short pauses are left out first. Then the nearest losses of one cause are told as one."""
    losses = [each for each in gaps if each.is_loss]
    if (excess := len(losses) - most) > 0:
        return sorted(_fewer(losses, excess))
    pauses = [each for each in gaps if not each.is_loss]
    pauses.sort(key=lambda each: each.start_ns - each.end_ns)
    return sorted([*losses, *pauses[:-excess]])


def _fewer(losses: list[Gap], by: int) -> list[Gap]:
    losses = sorted(losses, key=lambda each: (each.reason, each.start_ns))
    pairs = [(b.start_ns - a.end_ns, b) for a, b in pairwise(losses) if a.reason == b.reason]
    follows = {gap for _, gap in sorted(pairs)[:by]}
    return joined(losses, lambda _, gap: gap in follows)
