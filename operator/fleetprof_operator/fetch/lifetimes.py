"""When each policy existed, and when this operator refused to run it. No agent knows either."""

from dataclasses import dataclass, field

from fleetprof.api.reasons import ReadyReason
from fleetprof.verdict.conditions import STALLED, find
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import NEVER_RAN, Policy

_KEPT_S = 25 * 3600
_MAX_DELETED = 4096
_MAX_REFUSALS = 8


@dataclass(slots=True)
class Refused:
    start: float
    end: float
    reason: str


@dataclass(slots=True)
class Lifetime:
    """Of all the policies that have had one name. Times are by the wall clock."""

    created: float
    deleted: float | None = None
    refusals: list[Refused] = field(default_factory=list)


class Lifetimes:
    def __init__(self, now: float) -> None:
        self.since = now
        """A policy that is not here has not existed from this time on."""
        self.by_label: dict[str, Lifetime] = {}
        self._uids: set[str] = set()
        self._looked = now

    def look(self, fleet: Fleet, now: float) -> None:
        for policy in fleet.policies.values():
            if (life := self.by_label.get(policy.label)) is None:
                life = self.by_label[policy.label] = Lifetime(policy.created_at)
            life.deleted = None
            if reason := _refusal_of(policy):
                self._note_refusal(life, policy, reason, now)
        labels = {policy.label for policy in fleet.policies.values()}
        for label in self.by_label.keys() - labels:
            self.by_label[label].deleted = self.by_label[label].deleted or now
        deleted = sorted((each.deleted, key) for key, each in self.by_label.items() if each.deleted)
        for rank, (at, label) in enumerate(deleted):
            if rank >= len(deleted) - _MAX_DELETED and at > now - _KEPT_S:
                break
            self.since = max(self.since, at)
            del self.by_label[label]
        self._uids, self._looked = set(fleet.policies), now

    def _note_refusal(self, life: Lifetime, policy: Policy, reason: str, now: float) -> None:
        last = life.refusals[-1] if life.refusals else None
        if last and last.end == self._looked:
            last.end, last.reason = now, reason
            return
        start = self._looked
        if policy.uid not in self._uids:  # An earlier leader may have refused it too.
            stalled = find(policy.status.conditions, STALLED)
            if stalled is None:
                start = policy.created_at
            elif stalled.reason in NEVER_RAN:
                start = min(start, stalled.last_transition_time.timestamp())
        life.refusals.append(Refused(max(start, policy.created_at), now, reason))
        if len(life.refusals) > _MAX_REFUSALS:
            oldest = life.refusals.pop(0)
            life.refusals[0].start = oldest.start


def _refusal_of(policy: Policy) -> str | None:
    """One that its owner has suspended was not going to run anyway."""
    if policy.is_suspended:
        return None
    if policy.refusal:
        return policy.refusal.reason
    # A ProfilingPolicy that can't be read runs on as the agents have it, if it ever ran.
    never_ran = policy.namespace or policy.generation == 1
    return ReadyReason.INVALID_SPEC if policy.revision is None and never_ran else None
