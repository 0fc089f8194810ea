"""An overview of the fleet: each policy and node with one verdict, worst first."""

from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from fleetprof.api.protocol import State
from fleetprof.api.status import CpuDrops, Figures, ProfilingNodeStatus, Summary
from fleetprof_client.outcomes import ExitCode
from fleetprof_client.overview.objects import Policy


class Verdict(StrEnum):
    """Worst first. Where several apply, the worst stands for them."""

    OVER_BUDGET = "OverBudget"
    """OverBudget is True, as it is for a policy that its budget has suspended. Exit code 3."""
    DROPPING = "Dropping"
    """SamplesDropped is True. Exit code 3."""
    EXPORT_FAILED = "ExportFailed"
    """ExportFailed is True. Exit code 3."""
    STALLED = "Stalled"
    """Stalled is True, as when a node has no agent. Exit code 1."""
    NO_TARGETS = "NoTargets"
    """The whole policy matches no process or no node. Exit code 1."""
    UNKNOWN = "Unknown"
    """It is not yet Ready, measured or known to export, or its status is old. Exit code 1."""
    THROTTLED = "Throttled"
    """It is within its budgets, at a lower rate than it asks for. Exit code 0."""
    OK = "OK"
    """It samples, within its budgets. Exit code 0."""
    IDLE = "Idle"
    """It is suspended or expired, or this node has none of its targets. Exit code 0 beside a policy
    that samples, and otherwise 1."""

    @property
    def rank(self) -> int:
        return _RANKS[self]

    @property
    def is_trouble(self) -> bool:
        return self not in (Verdict.OK, Verdict.IDLE)


_RANKS = {verdict: rank for rank, verdict in enumerate(Verdict)}
FLAGGED = (Verdict.OVER_BUDGET, Verdict.DROPPING, Verdict.EXPORT_FAILED)
UNJUDGED = (Verdict.STALLED, Verdict.NO_TARGETS, Verdict.UNKNOWN)


class Note(NamedTuple):
    """A condition that is worth reading, or why the conditions can't be believed."""

    type: str
    status: str
    reason: str
    message: str

    @property
    def kind(self) -> tuple[str, str, str]:
        """All but the message, whose figures keep moving."""
        return self.type, self.status, self.reason


class Placement(NamedTuple):
    """One policy on one node. Figures that can't be believed are left out."""

    node: str
    verdict: Verdict
    state: str | None
    figures: Figures
    drops_by_cpu: tuple[CpuDrops, ...]
    notes: tuple[Note, ...]

    @property
    def frequency_hz(self) -> int | None:
        return 0 if self.state == State.BUDGET_SUSPENDED else self.figures.frequency_hz


class PolicyView(NamedTuple):
    policy: Policy
    verdict: Verdict
    summary: Summary | None
    """None where the status can't be believed."""
    worst_slowdown: str | None
    notes: tuple[Note, ...]
    placements: list[Placement]


class NodeView(NamedTuple):
    name: str
    verdict: Verdict
    status: ProfilingNodeStatus
    """Without its figures where they can't be believed."""
    policies: int
    notes: tuple[Note, ...]


class Overview(NamedTuple):
    time: datetime
    only: str | None
    """The one policy that was asked for. `nodes` is then empty."""
    policies: list[PolicyView]
    nodes: list[NodeView]
    unseen: str = ""
    """What the user may not read, and so is no part of the verdict."""

    def named(self, *verdicts: Verdict) -> list[str]:
        return [view.policy.label for view in self.policies if view.verdict in verdicts]

    @property
    def exit_code(self) -> ExitCode:
        """A gate passes only on a measurement."""
        if self.named(*FLAGGED):
            return ExitCode.FLAGGED
        if self.named(*UNJUDGED) or not self.named(Verdict.OK, Verdict.THROTTLED):
            return ExitCode.COULD_NOT_RUN
        return ExitCode.FINE
