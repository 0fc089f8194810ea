"""Turns the operator's reply into one profile that says what it lacks.

A node runs other people's programs, and its answer is trusted no more than a file is. One that
can't be read or believed makes that node missing, and takes nothing from the others.
"""

import io
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple

from fleetprof.api import reply
from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.api.policy import MAX_FREQUENCY_HZ
from fleetprof.api.reasons import AnswerReason
from fleetprof.coverage.shortfall import (
    UNNAMED_NODE,
    Asked,
    Pauses,
    lacks,
    name_of,
    one_line,
    seconds,
)
from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import Coverage, Missing, by_cause
from fleetprof.profiles.model import Profile
from fleetprof.profiles.pprof import decode
from fleetprof.profiles.renaming import named_once
from fleetprof.verdict.conditions import counted
from fleetprof_client.fetch.merging import Merger, total_ns
from fleetprof_client.fetch.query import Query
from fleetprof_client.fetch.reply_reader import ReplyError
from fleetprof_client.progress import Progress

_MAX_WAITING_BYTES = 64 << 20
_MAX_NOTICES = 4
_MAX_NOTES = 8
_MAX_RATES = 256
_MAX_SKEW_S = 30


def gather(events: Iterable[reply.Event], query: Query, progress: Progress) -> Profile:
    """A reply that breaks off gives a partial profile, if any node has answered by then."""
    gathering = _Gathering(query, progress)
    try:
        for event in events:
            gathering.hear(event)
    except ReplyError as error:
        if not gathering.answered:
            raise
        gathering.break_off(error)
    return gathering.finish()


class _Gathering:
    def __init__(self, query: Query, progress: Progress) -> None:
        self._query, self._progress = query, progress
        now_s = time.time()
        self._asked = Asked(query.span.start_s, query.span.end_s or now_s, now_s)
        self._plan = reply.Plan(0)
        self._merger = Merger(is_narrowed=bool(query.filters))
        self._waiting: list[tuple[str, bytes]] = []
        self._waiting_bytes = self._bytes = self._heard = self.answered = 0
        self._missing: list[Missing] = []
        self._pauses = Pauses()
        self._notices: list[tuple[str, str]] = []
        self._early_s = self._late_s = 0.0

    def hear(self, event: reply.Event) -> None:
        self._missing += lacks(event, self._asked)
        self._heard += isinstance(event, reply.Answer | reply.Missing)
        if isinstance(event, reply.Plan):
            self._plan = event
        elif isinstance(event, reply.Answer) and not event.end.HasField("failure"):
            self.answered += 1
            self._pauses.hear(event, self._asked)
            self._read_end(name_of(event.node), event.end)
            self._keep(name_of(event.node), event.profile)
        self._progress.update(
            f"Fetching: {self._heard:,} of {counted(self._plan.nodes, 'node')}, "
            f"{self._bytes / 1e6:,.1f} MB"
        )

    def break_off(self, error: ReplyError) -> None:
        unheard = counted(self._plan.nodes - self._heard, "node")
        self._missing.append(
            Missing("", AnswerReason.CUT_OFF, f"{unheard} not heard from, as {error}")
        )

    def finish(self) -> Profile:
        self._merge_waiting()
        query, merger = self._query, self._merger
        coverage = Coverage(query.narrowed, tuple(self._absences()), tuple(self._notes()))
        profile = Profile(query.policy, "", named_once(merger.intervals), merger.exact_offsets)
        profile.kind_if_empty, profile.coverage = query.kind, coverage
        holding = {part.node for interval in profile.intervals for part in interval.parts}
        self._progress.say(
            f"Fetched {query.policy} {query.span}: {self.answered:,} of "
            f"{counted(self._plan.nodes, 'node')} answered, {len(holding):,} with a profile."
        )
        return profile

    def _absences(self) -> Iterable[Missing]:
        """Nodes that a tenant may not name are counted."""
        for each, count in Counter(self._missing).items():
            is_several = each.node == UNNAMED_NODE and count > 1
            yield each._replace(node=f"[{count:,} other nodes]") if is_several else each

    def _keep(self, node: str, content: bytes) -> None:
        """Merging is slower than the network, and nodes time out while the reply is not read."""
        if content:
            self._waiting.append((node, content))
            self._bytes += len(content)
            self._waiting_bytes += len(content)
        while self._waiting_bytes > _MAX_WAITING_BYTES:
            self._merge_one()

    def _merge_waiting(self) -> None:
        while self._waiting:
            self._progress.update(f"Merging: {counted(len(self._waiting), 'node')} to go")
            self._merge_one()

    def _merge_one(self) -> None:
        node, content = self._waiting.pop()
        self._waiting_bytes -= len(content)
        try:
            profile = decode(io.BytesIO(content), "its answer", self._query.timestamps)
            _check_credible(profile, self._query)
        except BadInputError as error:
            # What follows the first sentence is advice about files.
            self._missing.append(
                Missing(node, AnswerReason.BAD_ANSWER, one_line(str(error).partition(". ")[0]))
            )
        else:
            self._merger.add(node, profile)

    def _read_end(self, node: str, end: UploadEnd) -> None:
        said = (one_line(notice.message) for notice in end.notices[:_MAX_NOTICES])
        self._notices += ((node, words) for words in said)
        self._early_s = max(self._early_s, seconds(end.early_s))
        self._late_s = max(self._late_s, seconds(end.late_s))
        earliest_s, latest_s = self._asked.at_s - _MAX_SKEW_S, time.time() + _MAX_SKEW_S
        if end.bytes and end.clock_ns and not earliest_s < end.clock_ns / 1e9 < latest_s:
            skew = (
                f"its clock is more than {_MAX_SKEW_S} s from this machine's, and so are its times"
            )
            self._notices.append((node, skew))

    def _notes(self) -> Iterable[str]:
        yield from filter(None, [self._merger.note])
        if self._query.tells_pauses:
            yield from self._pauses.notes()
        yield from by_cause(self._notices)[:_MAX_NOTES]
        span = self._query.span
        length_s = self._asked.end_s - self._asked.start_s
        if self._early_s + self._late_s > max(length_s / 10, 1):
            ends = (("starts", self._early_s, "earlier"), ("ends", self._late_s, "later"))
            beyond = (f"{verb} up to {s:,.0f} s {when}" for verb, s, when in ends if round(s))
            yield f"nodes keep whole intervals, so the profile {' and '.join(beyond)} than asked"
        if not (self._bytes or self._query.filters or self._missing):
            yield (
                f"no node has an {self._query.kind} profile of {self._query.policy} {span}. "
                "`fleetprof status` says whether it has targets. If it ran earlier, reach "
                "further back with --since"
            )
        if self._plan.departures_unknown:
            yield (
                "the operator's record of nodes starts after the time that was asked for: a node "
                "that left the cluster before then is not named"
            )


def _check_credible(profile: Profile, query: Query) -> None:
    """Past these bounds, sums over a fleet would not fit in a file."""
    intervals = profile.intervals
    if intervals and profile.kind is not query.kind:
        raise BadInputError(f"its answer is an {profile.kind} profile")
    rates = {each.rate for each in intervals}
    if (
        len(rates) > _MAX_RATES
        or any(each.frequency_hz > MAX_FREQUENCY_HZ for each in intervals)
        or max(astuple(profile.ledger)) >= 1 << 46
        or sum(map(total_ns, intervals)) >= 1 << 62
        or sum(each.duration_ns + sum(each.presence_ns().values()) for each in intervals) >= 1 << 62
        or any(each.start_ns >= 1 << 62 or each.duration_ns >= 1 << 52 for each in intervals)
    ):
        raise BadInputError("its answer has figures that no node could have")
