"""The requests that wait in memory for one destination, within a bound in bytes."""

import itertools
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from fleetprof_agent.export.cursor import Claim
from fleetprof_agent.export.encoding import Request


class Provenance(IntEnum):
    """In the order in which they give way."""

    READ_BACK = 0
    STORED = 1
    UNSTORED = 2


@dataclass(eq=False)
class Queued:
    policy: str
    uid: str
    """Empty if it was read back from the store."""
    request: Request
    claim: Claim | None
    """None if the store refused its interval."""
    made_s: float
    refusals: int = 0

    @property
    def provenance(self) -> Provenance:
        if self.claim is None:
            return Provenance.UNSTORED
        return Provenance.STORED if self.uid else Provenance.READ_BACK


class Backlog:
    """The caller locks. Requests that are being sent count, but are never evicted."""

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes, self.bytes = max_bytes, 0
        self.policies: Counter[str] = Counter()
        self.provenances: Counter[Provenance] = Counter()
        self.sending: set[Queued] = set()
        self._lines = {key: deque[Queued]() for key in itertools.product(Provenance, (False, True))}
        """By provenance, and by whether they are a cluster policy's."""

    @property
    def next(self) -> Queued | None:
        """What is new goes before what was read back, and otherwise the oldest first."""
        firsts = (line[0] for line in self._lines.values() if line)
        return min(firsts, key=lambda each: (not each.uid, each.made_s), default=None)

    @property
    def oldest_s(self) -> float:
        return min((line[0].made_s for line in self._lines.values() if line), default=float("inf"))

    def put(self, queued: Queued) -> Iterator[Queued]:
        """Yields what has to go for it: by provenance, then tenants' first, then by age."""
        self._line_of(queued).append(queued)
        self._count(queued, 1)
        while self.bytes > self.max_bytes:
            yield self._count(next(filter(None, self._lines.values())).popleft(), -1)

    def take_older_than(
        self, made_s: float, provenance: Provenance | None = None
    ) -> Iterator[Queued]:
        for (own, _), line in self._lines.items():
            while provenance in (None, own) and line and line[0].made_s < made_s:
                yield self._count(line.popleft(), -1)

    def begin(self, queued: Queued) -> None:
        """For the one that is next."""
        self.sending.add(self._line_of(queued).popleft())

    def end(self, queued: Queued) -> None:
        self.sending.remove(queued)
        self._count(queued, -1)

    def keep(self, queued: Queued, behind_others: bool) -> None:
        self.sending.remove(queued)
        line = self._line_of(queued)
        line.insert(len(line) if behind_others else 0, queued)

    def _line_of(self, queued: Queued) -> deque[Queued]:
        return self._lines[queued.provenance, "/" not in queued.policy]

    def _count(self, queued: Queued, sign: int) -> Queued:
        self.bytes += sign * queued.request.size
        self.provenances[queued.provenance] += sign
        self.policies[queued.policy] += sign
        if not self.policies[queued.policy]:
            del self.policies[queued.policy]
        return queued
