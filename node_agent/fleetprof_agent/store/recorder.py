"""Enters in the coverage record what happens to the agent, its policies and their files.

Nobody sees the targets while the agent is stopped, or a policy has yet to reach it. That time is
judged at the next look: a namespace had targets in it if it had any before or after, or has a pod
that ended meanwhile. Where the time is long, or the record of it is gone, pods may have come and
gone without a trace, so it counts for every namespace that the policy can reach.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleetprof.api.protocol import GapReason
from fleetprof.coverage.gaps import LONG_ABSENCE_NS, USUAL_START_NS, Span
from fleetprof.coverage.record import (
    ANYONE,
    NODE,
    PAUSES,
    SAMPLED,
    SLACK_NS,
    SOMETHING,
    Record,
    Topic,
    unseen_since_ns,
)
from fleetprof.coverage.timeline import OPEN, Value
from fleetprof.profiles.kinds import DEFAULT_KIND, ProfileKind

IN_TOUCH: Value = (GapReason.NOT_PROFILING,)
"""Of the agent: it had the operator's word, so a policy that it did not run was not for it."""
_AWAY: Value = (GapReason.OPERATOR_AWAY,)
_STARTING: Value = (GapReason.STARTING,)
_STILL_STARTING: Value = (GapReason.STARTING, "after an absence")
_UNRECORDED: Value = (GapReason.UNRECORDED,)
_OUTLAST_THE_AGENT = (GapReason.NOT_PROFILING, GapReason.SUSPENDED, GapReason.ENDED)
_WITHOUT_TRACE = (GapReason.UNRECORDED, GapReason.READ_ONLY)
_MAX_NAMESPACES = 256
_CREATION_ROUNDING_NS = 10**9


class Assigned(NamedTuple):
    uid: str
    generation: int = 1
    kinds: tuple[ProfileKind, ...] = (DEFAULT_KIND,)
    reach: Value = (SOMETHING, ANYONE)
    """The namespaces that it can have targets in."""
    created_ns: int | None = None
    """The API server rounds it down to a second."""
    deadline_ns: int | None = None


class Seen(NamedTuple):
    """A policy after one of the engine's turns."""

    uid: str
    generation: int = 1
    outcome: Value = SAMPLED
    targets: Value = (SOMETHING,)
    ended: tuple[tuple[str, int], ...] = ()
    """The namespaces of its pods that have run to their end, and when the last did."""
    misses_pods: bool = False
    idle: Value = ()
    """While it targets only cgroups, and none has a process: each with its CPU time so far."""


class Recorder:
    """Policies go by their folders' names. For one thread at a time."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self.assigned: Mapping[str, Assigned] = {}

    @property
    def alive_until_ns(self) -> int:
        alive = self.record.timeline(NODE, Topic.ALIVE).entries
        return alive[-1].end_ns if alive else 0

    def is_alive(self, now_ns: int) -> None:
        self.record.set(NODE, Topic.ALIVE, 0, now_ns, ())

    def start(self, now_ns: int, ends_ns: Mapping[tuple[str, str], int], sudden: Value) -> None:
        """`sudden` is the cause if the last agent recorded no stop. `ends_ns` is of its files."""
        was = self.record.timeline(NODE, Topic.AGENT).open_entry
        if was is None:
            self.record.set(NODE, Topic.AGENT, 0, now_ns, _UNRECORDED)
        elif was.value[0] != GapReason.AGENT_STOPPED:
            self._end(min(max(self.alive_until_ns, 0, *ends_ns.values()), now_ns), sudden, ends_ns)
        elif sudden[0] in _WITHOUT_TRACE:  # Others may have run since, and left no word.
            self._end(min(was.start_ns, now_ns), sudden, ends_ns)
        self.record.set(NODE, Topic.AGENT, now_ns, OPEN, _AWAY)
        self.is_alive(now_ns)

    def stop(self, at_ns: int, idle: Mapping[str, Value]) -> None:
        for folder, value in idle.items():
            self.record.set(folder, Topic.IDLE, at_ns, OPEN, value)
        self._end(at_ns, (GapReason.AGENT_STOPPED,), None)

    def assign(
        self,
        policies: Mapping[str, Assigned],
        now_ns: int,
        away_since_ns: int | None = None,
        is_stored: bool = False,
    ) -> None:
        """`away_since_ns`: since when the operator was out of reach, if it was until now."""
        if away_since_ns is not None:
            span = away_since_ns, OPEN
            self.record.change(
                NODE, Topic.AGENT, span, lambda old: _AWAY if old == IN_TOUCH else old
            )
        since_ns = min(unseen_since_ns(self.record.timeline(NODE, Topic.AGENT)), now_ns)
        for folder, policy in policies.items():
            before = self.assigned.get(folder)
            is_new = self._identify(folder, policy, now_ns)
            was_edited = before is not None and before.generation != policy.generation
            if is_new or (was_edited and now_ns - since_ns > USUAL_START_NS):
                self._lead_in(folder, policy, since_ns, now_ns)
        self.assigned = policies
        if not is_stored:
            self.record.set(NODE, Topic.AGENT, now_ns, OPEN, IN_TOUCH)

    def follow(self, policies: Mapping[str, Seen], at_ns: int, previous_ns: int) -> None:
        """Call when anything differs from the turn before, which was at `previous_ns`."""
        for folder, seen in policies.items():
            policy = self.assigned.get(folder)
            if policy and policy[:2] == seen[:2]:  # Or the engine has yet to hear.
                self._see(folder, policy, seen, at_ns, previous_ns)
        for folder in self.record.owners.keys() - {NODE, *policies, *self.assigned}:
            self._remove(folder, at_ns)

    def had_samples(self, folder: str, span: Span, namespaces: Iterable[str]) -> None:
        self._add_targets(folder, span, (SOMETHING, *namespaces))

    def lose(self, folder: str, kind: ProfileKind, span: Span, reason: GapReason) -> None:
        """Of samples that were taken. A pause within a merged file stays what it was."""
        start_ns, end_ns = span
        timeline, lost = self.record.timeline(folder, kind), (reason,)
        for _, until_ns, value in timeline.parts(start_ns - SLACK_NS, start_ns):
            start_ns = until_ns if value == lost else start_ns
        for *part, old in list(timeline.parts(start_ns, end_ns)):
            if old is None or old[0] in (*SAMPLED, GapReason.UNRECORDED):
                self.record.set(folder, kind, part[0], part[1], lost)

    def skipped(self, folder: str, kind: ProfileKind, span: Span) -> None:
        """No interval came for this span."""
        if span[1] - span[0] > SLACK_NS:
            for *part, value in list(self.record.timeline(folder, kind).parts(*span)):
                if value == SAMPLED and part[1] - part[0] > SLACK_NS:
                    self.record.set(folder, kind, part[0], part[1], (GapReason.UNWRITTEN,))

    def _end(self, at_ns: int, cause: Value, ends_ns: Mapping[tuple[str, str], int] | None) -> None:
        """With `ends_ns`, what was sampled after a policy's last file is lost too."""
        self.record.set(NODE, Topic.AGENT, at_ns, OPEN, cause)
        for folder in list(self.record.owners):
            for kind in ProfileKind:
                now = self.record.timeline(folder, kind).open_entry
                if now and now.value[0] not in _OUTLAST_THE_AGENT:
                    is_cut = ends_ns is not None and now.value == SAMPLED
                    from_ns = (
                        ends_ns.get((folder, kind), 0) if ends_ns is not None and is_cut else at_ns
                    )
                    self._go_on(folder, kind, from_ns, cause)

    def _go_on(self, folder: str, topic: str, at_ns: int, value: Value | None) -> None:
        """What is entered for a later time already stands."""
        now = self.record.timeline(folder, topic).open_entry
        self.record.set(folder, topic, max(at_ns, now.start_ns if now else 0), OPEN, value)

    def _identify(self, folder: str, policy: Assigned, now_ns: int) -> bool:
        """Returns whether the node did not have it until now."""
        uids, uid = self.record.timeline(folder, Topic.UID), (policy.uid,)
        last = uids.entries[-1] if uids.entries else None
        is_new = last is None or last[1:] != (OPEN, uid)
        if last and last.value == uid:
            self.record.set(folder, Topic.UID, last.start_ns, OPEN, uid)
        elif policy.created_ns is not None:
            self.record.set(folder, Topic.UID, min(policy.created_ns, now_ns), OPEN, uid)
        else:
            self.record.set(folder, Topic.UID, now_ns if last else 0, OPEN, uid)
        if last and last[::2] == (0, uid) and policy.created_ns:
            self.record.set(folder, Topic.UID, 0, policy.created_ns, None)
        return is_new

    def _lead_in(self, folder: str, policy: Assigned, since_ns: int, now_ns: int) -> None:
        """The time since it was made or edited, as far as the agent could not hear of that."""
        created_ns = policy.created_ns or 0
        is_prompt = now_ns - created_ns <= USUAL_START_NS
        from_ns = created_ns if is_prompt else max(since_ns, created_ns)
        absences = list(self.record.timeline(NODE, Topic.AGENT).parts(from_ns, now_ns))
        for kind in ProfileKind:
            is_late = False
            if kind not in policy.kinds:
                self.record.change(folder, kind, (from_ns, OPEN), lambda old: old or IN_TOUCH)
                continue
            for start_ns, end_ns, cause in absences:
                new = _STILL_STARTING if is_late else _STARTING
                is_usual = cause == IN_TOUCH or (
                    cause == _AWAY and end_ns - start_ns <= USUAL_START_NS
                )
                # What was over before the policy surely existed is a part of its start.
                if not is_usual and end_ns > created_ns + _CREATION_ROUNDING_NS:
                    new, is_late = cause or _UNRECORDED, True
                over_pauses = functools.partial(_unless_sampling, new)
                self.record.change(folder, kind, (start_ns, end_ns), over_pauses)
            if self.record.timeline(folder, kind).at(now_ns) != SAMPLED:
                self._go_on(folder, kind, now_ns, _STILL_STARTING if is_late else _STARTING)

    def _see(self, folder: str, policy: Assigned, seen: Seen, at_ns: int, previous_ns: int) -> None:
        is_starting = seen.outcome == _STARTING
        for kind in ProfileKind:
            timeline = self.record.timeline(folder, kind)
            now, outcome = timeline.open_entry, seen.outcome if kind in policy.kinds else IN_TOUCH
            if unseen_since_ns(timeline) != OPEN and now:
                if outcome == _STARTING:
                    outcome = now.value if now.value == _STARTING else _STILL_STARTING
                else:
                    self._judge_unseen(folder, kind, policy, seen, at_ns)
            self._go_on(folder, kind, at_ns, outcome)
        if is_starting:
            return
        if idle := self.record.timeline(folder, Topic.IDLE).open_entry:
            self.record.set(folder, Topic.IDLE, 0, OPEN, None)
            if idle.value == seen.idle:
                self.record.set(folder, Topic.TARGETS, idle.start_ns, at_ns, ())
        known = self.record.timeline(folder, Topic.TARGETS).open_entry
        if known and known.start_ns < at_ns and known.value != seen.targets:
            self._add_targets(folder, (previous_ns, at_ns), seen.targets)
        self._go_on(folder, Topic.TARGETS, at_ns, _bounded(seen.targets))
        if seen.misses_pods:
            self._go_on(folder, Topic.UNKNOWN_PODS, previous_ns, _bounded(policy.reach))
        else:
            self._go_on(folder, Topic.UNKNOWN_PODS, at_ns, None)

    def _judge_unseen(
        self, folder: str, kind: ProfileKind, policy: Assigned, seen: Seen, at_ns: int
    ) -> None:
        timeline = self.record.timeline(folder, kind)
        since_ns = unseen_since_ns(timeline)
        ended = [namespace for namespace, ended_ns in seen.ended if ended_ns >= since_ns]
        found = (*seen.targets, *ended, *([SOMETHING] if ended else ()))
        for start_ns, end_ns, cause in list(timeline.parts(since_ns, at_ns)):
            is_dark = end_ns - start_ns > LONG_ABSENCE_NS or (cause and cause[0] in _WITHOUT_TRACE)
            self._add_targets(folder, (start_ns, end_ns), policy.reach if is_dark else found)
        if seen.outcome[0] == GapReason.SUSPENDED and policy.generation == 1:
            self.record.set(folder, kind, max(since_ns, policy.created_ns or 0), OPEN, seen.outcome)
        elif seen.outcome[0] == GapReason.ENDED and policy.deadline_ns:
            self.record.set(folder, kind, max(since_ns, policy.deadline_ns), OPEN, seen.outcome)

    def _add_targets(self, folder: str, span: Span, namespaces: Value) -> None:
        self.record.change(
            folder, Topic.TARGETS, span, lambda old: _bounded((*(old or ()), *namespaces))
        )

    def _remove(self, folder: str, at_ns: int) -> None:
        timelines = self.record.owners[folder]
        if not any(each.open_entry for each in timelines.values()):
            return
        since_ns = min(unseen_since_ns(self.record.timeline(folder, kind)) for kind in ProfileKind)
        if at_ns - since_ns > LONG_ABSENCE_NS:
            self._add_targets(folder, (since_ns, at_ns), (SOMETHING, ANYONE))
        for topic in list(timelines):
            self._go_on(folder, topic, at_ns, None)


def _unless_sampling(new: Value, old: Value | None) -> Value:
    return new if old is None or old[0] in PAUSES else old


def _bounded(namespaces: Value) -> Value:
    distinct = set(namespaces)
    if ANYONE in distinct or len(distinct) > _MAX_NAMESPACES:
        return SOMETHING, ANYONE
    return tuple(sorted(distinct))
