"""The one function from the cluster's objects to an overview.

A policy's verdict comes from its own status, as `kubectl wait` would see it. Its nodes come from
the ProfilingNodes, since the policy lists only the worst few.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from fleetprof.api.protocol import State
from fleetprof.api.reasons import ExportReason, ReadyReason, SpecReason
from fleetprof.api.status import Condition, Figures, PolicyEntry, format_time
from fleetprof.api.units import share_in
from fleetprof.verdict.conditions import (
    ALIASING_RISK,
    BUDGET_CONDITIONS,
    CAPPED,
    EXPORT_FAILED,
    OVER_BUDGET,
    READY,
    SAMPLES_DROPPED,
    STALLED,
    THROTTLED,
    find,
    is_true,
)
from fleetprof_client.overview.model import NodeView, Note, Overview, Placement, PolicyView, Verdict
from fleetprof_client.overview.objects import Node, Policy
from fleetprof_client.policy_names import label_of

MAX_STATUS_AGE = timedelta(minutes=10)
"""Two of the operator's longest heartbeats."""

_CLOCK_SKEW = timedelta(minutes=1)
_NOT_MEANT_TO_RUN = (State.SUSPENDED, State.EXPIRED)
_MATCHING_NOTHING = (ReadyReason.NO_NODES, State.NO_TARGETS)
_NOT_SAMPLING = (*_NOT_MEANT_TO_RUN, *_MATCHING_NOTHING)
_EXPORT_SETTLED = (
    ExportReason.EXPORTING,
    ExportReason.OPTED_OUT,
    ExportReason.TENANTS_NOT_EXPORTED,
)
"""Under any other reason, it is not known yet that the destinations get the profiles."""
_AGENT_MISSING: tuple[str, str] = (ReadyReason.AGENT_MISSING, "No agent is connected.")
_NO_FIGURES = Figures()


def overview_of(
    policies: Iterable[Policy], nodes: Iterable[Node], only: str | None, now: datetime
) -> Overview:
    chosen = {policy.label: policy for policy in policies if only in (None, policy.label)}
    placements: dict[str, list[Placement]] = defaultdict(list)
    node_views = []
    for node in nodes:
        doubt = _too_old(node.status.measured_at, now)
        here = []
        for entry in node.status.policies:
            if policy := chosen.get(label_of(entry.namespace, entry.name)):
                here.append(_placement(node.name, entry, doubt or _superseded(node, entry, policy)))
                placements[policy.label].append(here[-1])
        if only is None:
            node_views.append(_node_view(node, here, doubt))
    views = [_policy_view(policy, placements[name], now) for name, policy in chosen.items()]
    return Overview(
        now, only, sorted(views, key=_policy_order), sorted(node_views, key=_node_order)
    )


def _too_old(measured_at: datetime | None, now: datetime) -> Note | None:
    if measured_at is None:
        return _doubt("NotObserved", "The operator has written no status yet. Is it running?")
    # A time far ahead would otherwise stay fresh for as long.
    if abs(now.timestamp() - measured_at.timestamp()) > MAX_STATUS_AGE.total_seconds():
        return _doubt(
            "StatusStale",
            f"The status is from {format_time(measured_at)}, more than ten minutes from now. "
            "Check that the operator is running, and that its clock agrees with this machine's.",
        )
    return None


def _behind(observed: int, policy: Policy) -> Note | None:
    if observed == policy.generation:
        return None
    return _doubt(
        "NotObserved",
        f"The operator has not written status for generation {policy.generation} yet. "
        "If that lasts, check that it is running.",
    )


def _superseded(node: Node, entry: PolicyEntry, policy: Policy) -> Note | None:
    written = node.status.measured_at
    # An entry holds no UID, so one about a deleted policy of this name is known by its time.
    earlier = written is not None and written < policy.created - _CLOCK_SKEW
    return _behind(-1 if earlier else entry.generation, policy)


def _doubt(reason: str, message: str) -> Note:
    return Note("Status", "Unknown", reason, message)


def _verdict(conditions: Sequence[Condition], stalled: bool) -> Verdict:
    if is_true(conditions, OVER_BUDGET):
        return Verdict.OVER_BUDGET
    if is_true(conditions, SAMPLES_DROPPED):
        return Verdict.DROPPING
    if is_true(conditions, EXPORT_FAILED):
        return Verdict.EXPORT_FAILED
    if stalled:
        return Verdict.STALLED
    ready = find(conditions, READY)
    if ready is None or ready.status != "True":
        return Verdict.UNKNOWN
    if ready.reason in _NOT_MEANT_TO_RUN:
        return Verdict.IDLE
    if ready.reason in _MATCHING_NOTHING:
        return Verdict.NO_TARGETS
    if not all((c := find(conditions, type)) and c.status == "False" for type in BUDGET_CONDITIONS):
        return Verdict.UNKNOWN
    if (export := find(conditions, EXPORT_FAILED)) and export.reason not in _EXPORT_SETTLED:
        return Verdict.UNKNOWN
    return Verdict.THROTTLED if is_true(conditions, THROTTLED) else Verdict.OK


def _notes(conditions: Sequence[Condition], verdict: Verdict, empty: bool) -> tuple[Note, ...]:
    """`empty`: it was measured and has no samples, for a cause that Ready's message gives."""
    is_sampling = verdict not in (Verdict.IDLE, Verdict.NO_TARGETS)

    def is_notable(condition: Condition) -> bool:
        if condition.type == READY:
            return condition.status != "True" or condition.reason in _NOT_SAMPLING or empty
        if condition.type in BUDGET_CONDITIONS:
            return condition.status != "False" and is_sampling
        if condition.type == EXPORT_FAILED:
            return condition.reason not in _EXPORT_SETTLED and is_sampling
        warnings = (THROTTLED, ALIASING_RISK, CAPPED)
        return condition.type in warnings and condition.status == "True"

    notable = sorted(filter(is_notable, conditions), key=lambda c: c.type not in BUDGET_CONDITIONS)
    # A refused policy has one cause for all its conditions, and Ready gives it.
    cap = find(conditions, CAPPED)
    if cap and cap.status == "True" and cap.reason != SpecReason.ABOVE_CAP:
        notable = [condition for condition in notable if condition.type == READY]
    return tuple(Note(c.type, c.status, c.reason, c.message) for c in notable)


def _placement(node: str, entry: Figures, doubt: Note | None) -> Placement:
    if doubt:
        return Placement(node, Verdict.UNKNOWN, None, _NO_FIGURES, (), (doubt,))
    ready = find(entry.conditions, READY)
    stalled = (
        ready is not None and ready.status == "False" and ready.reason != ReadyReason.PROGRESSING
    )
    verdict = _verdict(entry.conditions, stalled)
    if verdict is Verdict.NO_TARGETS:  # As on most nodes, for most policies.
        verdict = Verdict.IDLE
    notes = _notes(entry.conditions, verdict, empty=False)
    if isinstance(entry, PolicyEntry):
        return Placement(node, verdict, entry.state, entry, entry.drops_by_cpu, notes)
    state = ready.reason if ready and ready.status == "True" else None
    return Placement(node, verdict, state, entry, (), notes)


def _policy_view(policy: Policy, placements: list[Placement], now: datetime) -> PolicyView:
    status = policy.status
    doubt = _behind(status.observed_generation, policy) or _too_old(status.measured_at, now)
    # A ProfilingNode lists only so many policies, and may not have been written yet.
    listed = {placement.node for placement in placements}
    placements += [_placement(e.name, e, doubt) for e in status.nodes if e.name not in listed]
    placements.sort(key=lambda placement: _placement_order(placement, policy))
    if doubt:
        return PolicyView(policy, Verdict.UNKNOWN, None, None, (doubt,), placements)
    verdict = _verdict(status.conditions, is_true(status.conditions, STALLED))
    slowdowns = (placement.figures.target_slowdown for placement in placements)
    slowdown = max(filter(None, slowdowns), key=lambda text: share_in(text) or 0, default=None)
    sampling = (each.figures.samples for each in placements if each.state == State.PROFILING)
    recorded = [samples.recorded for samples in sampling if samples]
    notes = _notes(status.conditions, verdict, empty=bool(recorded) and not any(recorded))
    return PolicyView(policy, verdict, status.summary, slowdown, notes, placements)


def _node_view(node: Node, placements: Sequence[Placement], doubt: Note | None) -> NodeView:
    status = node.status
    if doubt:
        unknown = dict.fromkeys(("cpu_tax", "microcores", "agent_connected"))
        status = status.model_copy(update=unknown)
        return NodeView(node.name, Verdict.UNKNOWN, status, len(placements), (doubt,))
    problems = [] if status.agent_connected else [_AGENT_MISSING]
    problems += [(problem.reason, problem.message) for problem in status.problems]
    if (share_in(status.cpu_tax) or 0) > (share_in(status.max_cpu_tax) or 1):
        words = (
            f"Profiling took {status.cpu_tax} of the node in the last minute, over its ceiling of "
            f"{status.max_cpu_tax}. An agent's start or many fetches can do that briefly."
        )
        problems.append(("OverCeiling", words))
    notes = tuple(Note("Problem", "True", *problem) for problem in problems)
    verdicts = (placement.verdict for placement in placements)
    verdict = min(verdicts, key=lambda each: each.rank, default=Verdict.IDLE)
    return NodeView(node.name, verdict, status, len(placements), notes)


def _severity(
    verdict: Verdict, policy: Policy, tax: str | None, slowdown: str | None, drop_rate: str | None
) -> float:
    """Among equal verdicts: the drop rate, or else how much of a cost budget is used."""
    if verdict is Verdict.DROPPING:
        return share_in(drop_rate) or 0
    costs = (tax, policy.budget.max_cpu_tax), (slowdown, policy.budget.max_target_slowdown)
    return max((share_in(cost) or 0) / (share_in(budget) or 1) for cost, budget in costs)


def _placement_order(placement: Placement, policy: Policy) -> tuple[int, float, str]:
    verdict, of = placement.verdict, placement.figures
    severity = _severity(verdict, policy, of.cpu_tax, of.target_slowdown, of.drop_rate)
    return verdict.rank, -severity, placement.node


def _policy_order(view: PolicyView) -> tuple[int, float, str]:
    severity = 0.0
    if summary := view.summary:
        figures = summary.worst_cpu_tax, view.worst_slowdown, summary.worst_drop_rate
        severity = _severity(view.verdict, view.policy, *figures)
    return view.verdict.rank, -severity, view.policy.label


def _node_order(view: NodeView) -> tuple[int, bool, float, str]:
    return view.verdict.rank, not view.notes, -(share_in(view.status.cpu_tax) or 0), view.name
