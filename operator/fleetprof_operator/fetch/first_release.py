"""Answers a tenant from an agent of the first release, which knows namespaces only by name.

Such an agent never splits a stored interval, so one that spans the namespace's making may bring a
predecessor's stacks. Its answer is held back until its end shows how far back it reaches. If that
is too far, and the interval has anything of that name, the node is asked again from its end.

Such an agent lacks the feature NamespaceUID. This goes when no upgrade starts from that release.
"""

from collections.abc import Awaitable, Callable

from fleetprof.api.agent_pb2 import UploadEnd
from fleetprof.api.protocol import GapReason
from fleetprof.api.reasons import AnswerReason
from fleetprof.api.reply import Absence
from fleetprof_operator.channel.uploads import AbsentError, Answered, Take
from fleetprof_operator.fetch.scope import Scope

MAX_HELD_BYTES = 16 << 20
"""For one fetch."""
_STORED_S = 26 * 3600
"""Such an agent has nothing that is older, even within a merged file."""
_INSTANT_S, _CLEAR_S = 0.001, 0.25
_LAG_S = 5.0
"""A policy starts, and its deletion is noticed, within so long."""

Ask = Callable[[float, float, Take], Awaitable[Answered]]
"""Takes a span on the monotonic clock."""


class FirstReleaseAgents:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._namespace_created_s = scope.tenancy.created_s if scope.tenancy else float("-inf")
        self._held_bytes = 0
        self.may_hold_predecessor = self._namespace_created_s > scope.created_s - _STORED_S

    async def ask(self, ask: Ask, take: Take) -> Answered:
        """Raises AbsentError."""
        chunks: list[bytes] = []

        async def hold(chunk: bytes) -> None:
            chunks.append(chunk)
            self._held_bytes += len(chunk)
            if self._held_bytes > MAX_HELD_BYTES:
                raise _too_old("send so much. Narrow the fetch")

        def let_go() -> None:
            self._held_bytes -= sum(map(len, chunks))
            chunks.clear()

        try:
            answered = await self._safe_answer(ask, hold, let_go)
            for chunk in chunks:
                await take(chunk)
        finally:
            let_go()
        self._forget_predecessors_policies(answered.end)
        return answered

    def note_pauses(self, answered: Answered) -> None:
        """Such an agent does not know whether a pause was for want of targets, or its own stop."""
        end, sent_s = answered
        due_age_s = sent_s - self._scope.due_from_s
        pauses = (gap for gap in end.gaps if gap.reason == GapReason.NOT_PROFILING)
        if end.bytes and any(
            min(gap.from_age_s, due_age_s) - gap.to_age_s > _LAG_S for gap in pauses
        ):
            words = "It paused, and its agent is of a release that does not record why."
            end.notices.add(reason=AnswerReason.PAUSE_UNEXPLAINED, message=words)

    async def _safe_answer(self, ask: Ask, hold: Take, let_go: Callable[[], None]) -> Answered:
        start_s, end_s = self._scope.start_s, self._scope.end_s
        answered = await ask(start_s, end_s, hold)
        if self._is_safe(answered.end, start_s, let_go):
            return answered
        # Intervals only grow, so one that has nothing now had nothing a moment ago.
        probe = await ask(
            self._namespace_created_s, self._namespace_created_s + _INSTANT_S, _discard
        )
        if probe.end.HasField("failure"):
            let_go()
            return probe
        if not (probe.end.bytes or any(gap.lost for gap in probe.end.gaps)):
            return answered
        let_go()
        clear_s = min(self._namespace_created_s + probe.end.late_s + _CLEAR_S, end_s)
        answered = Answered(UploadEnd(clock_ns=probe.end.clock_ns), probe.sent_s)
        if clear_s < end_s:
            answered = await ask(clear_s, end_s, hold)
            if not self._is_safe(answered.end, clear_s, let_go):
                raise _too_old("tell this namespace from an earlier one of its name. Fetch again")
        end, sent_s = answered
        end.early_s = 0
        ages_s = {"from_age_s": sent_s - start_s, "to_age_s": sent_s - clear_s}
        end.gaps.add(reason=GapReason.UNATTRIBUTED, lost=True, **ages_s)
        return answered

    def _is_safe(self, end: UploadEnd, start_s: float, let_go: Callable[[], None]) -> bool:
        if end.HasField("failure"):
            let_go()
        return not end.bytes or start_s - end.early_s >= self._namespace_created_s

    def _forget_predecessors_policies(self, end: UploadEnd) -> None:
        scope, lives = self._scope, self._scope.records.lifetimes.by_label
        end.policies[:] = [
            label
            for label in end.policies
            if (life := lives.get(label))
            and (
                life.deleted is None or scope.at(life.deleted) > self._namespace_created_s + _LAG_S
            )
        ]


async def _discard(_chunk: bytes) -> None:
    pass


def _too_old(cannot: str) -> AbsentError:
    return AbsentError(Absence.AGENT_TOO_OLD, f"until it is upgraded, its agent cannot {cannot}")
