"""What was seen during a run, as plain data. Times are by the test's monotonic clock."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Span(NamedTuple):
    start_s: float
    end_s: float

    def meets(self, other, slack_s=0.0):
        return self.start_s <= other.end_s + slack_s and other.start_s <= self.end_s + slack_s


class Round(NamedTuple):
    """One line of the workload's log."""

    number: int
    start_s: float
    worked_until_s: float
    end_s: float
    ran_s: float
    runs: int
    preemptions: int


class Heard(NamedTuple):
    """A policy's part of a report, as it passed from the agent to the operator."""

    delivered_s: float
    uid: str
    generation: int
    state: str
    measured_s: float | None
    """The latest that its measurement can have been taken."""


class Claim(NamedTuple):
    """What one write of a status says of one policy."""

    where: str
    seen_s: float
    judged_s: float
    """Its measuredAt, which is rounded down to a second."""
    uid: str
    generation: int
    verdicts: dict[str, str]
    """By condition, as "True/Reason"."""


class Gap(NamedTuple):
    span: Span
    reason: str
    lost: bool


class Answer(NamedTuple):
    """The node's answer to a fetch."""

    kind: str
    span: Span
    by_round: dict[int, int]
    """Samples, or nanoseconds asleep."""
    dropped: int
    gaps: list[Gap]
    received_s: float


@dataclass
class History:
    heard: list[Heard] = field(default_factory=list)
    claims: list[Claim] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    rounds: list[Round] = field(default_factory=list)
    sampling: list[Span] = field(default_factory=list)
    """For each agent process: from when it was known to sample until it was killed."""
    disk_full: list[Span] = field(default_factory=list)
