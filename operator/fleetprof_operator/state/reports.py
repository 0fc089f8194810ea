"""What the operator remembers of each agent's last report.

A parsed report takes several times the memory of its bytes, and each field that is read from it
costs a call. So what a sweep needs of every node is copied out once, and the rest is kept as bytes
for the few nodes whose entries are being written.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.pod_digest import is_digest
from fleetprof.api.protocol import State, in_force
from fleetprof.profiles.ledger import Ledger
from fleetprof.verdict.breaches import breach_figure
from fleetprof.verdict.figures import Limits, cpu_tax, ledger_of, target_slowdown
from fleetprof.verdict.idle import Idle, idleness_of
from fleetprof.verdict.quality import STEADY_SAMPLES, Shares, shares_of
from fleetprof.verdict.throttling import is_budget_suspended, throttle_reason
from fleetprof_operator.state.merged_ledger import merged_ledger

NEVER = float("-inf")
QUIET_S = 600.0
"""Targets that have woken before count as idle again only after this long without a sample."""


class Figures(NamedTuple):
    tax: float | None = None
    slowdown: float | None = None
    drop_rate: float | None = None
    idle: Idle | None = None
    quality: Shares | None = None
    """Only where there are samples enough for it to be steady."""


UNMEASURED = Figures()
_PROFILING, _FAILED = State.PROFILING.value, State.FAILED.value
_SOME_RECORDED, _NONE_RECORDED = Ledger(1, recorded=1), Ledger()
_MAX_SHARED = 4096
"""Equal values of different nodes are kept once."""


class Facts(NamedTuple):
    """What seldom changes, and is alike on most nodes."""

    generation: int
    state: str
    is_in_force: bool
    frequency_hz: int
    stack_depth: int
    notices: tuple[str, ...]
    throttle_reason: str
    """The reason of Throttled, or empty."""
    suspension: tuple[str, float | None] | None
    """The reason and the figure that it was suspended for."""
    export: str
    export_failed: bool
    one_in: int = 0


class Activity(NamedTuple):
    """When this generation's targets were on a CPU, so that ones that come and go flap nothing."""

    ran_s: float = NEVER
    has_idled: bool = False
    has_woken: bool = False

    def after(self, has_run: bool, now_s: float) -> "Activity":
        if has_run:
            return Activity(now_s, self.has_idled, self.has_idled)
        return self if self.has_idled else self._replace(has_idled=True)


_NO_ACTIVITY = Activity()


@dataclass(slots=True)
class Reading:
    """One policy's part of a report. It is never changed, but a frozen one is slow to make."""

    data: bytes
    facts: Facts
    targets: int
    figures: Figures
    received_s: float
    measured_s: float
    in_force_s: float
    """When a report last had this generation in force."""
    activity: Activity
    breached_s: float
    """When the report's last breach was."""

    @property
    def report(self) -> agent_pb2.PolicyReport:
        """Parsed anew each time."""
        return agent_pb2.PolicyReport.FromString(self.data)

    def trouble(self, limits: Limits) -> tuple[object, ...] | None:
        """What would turn one of the node's conditions bad, if anything."""
        facts, figures = self.facts, self.figures
        found = (
            limits.cost_breach(figures.tax, figures.slowdown),
            bool(limits.dropping(figures.drop_rate)),
            facts.throttle_reason,
            facts.state == _FAILED,
            facts.export_failed,
        )
        return found if any(found) else None


@dataclass(frozen=True, slots=True)
class Agent:
    version: str
    connected_s: float
    disconnected_s: float | None
    received_s: float
    head: agent_pb2.Report
    """The report without its policies."""
    readings: Mapping[str, Reading]
    """By the policy's UID."""

    @property
    def pods(self) -> bytes | None:
        """Their digest, if the agent could tell."""
        return self.head.pods if self.head.HasField("pods") else None


def head_of(report: agent_pb2.Report) -> agent_pb2.Report:
    """A copy, since a part of a message keeps all of it in memory."""
    total = report.total if report.HasField("total") else None
    pods = report.pods if report.HasField("pods") and is_digest(report.pods) else None
    return agent_pb2.Report(host=report.host, total=total, pods=pods)


def readings_of(
    report: agent_pb2.Report, earlier: Mapping[str, Reading], assigned: Container[str], now_s: float
) -> dict[str, Reading]:
    """Index a report.

    An agent that has just restarted has no measurement, and may not know its policies yet. Its
    last measurement and throttling are carried over and age, so that a rollout flaps no verdict.
    """
    parts = {part.uid: part for part in report.policies}
    for uid, forgotten in earlier.items():
        if uid not in parts and uid in assigned:
            parts[uid] = agent_pb2.PolicyReport(
                uid=uid, generation=forgotten.facts.generation, state=State.STARTING
            )
    return {_shared_uid(uid): _read(part, earlier.get(uid), now_s) for uid, part in parts.items()}


@lru_cache(maxsize=_MAX_SHARED)
def _shared_uid(uid: str) -> str:
    return uid


def _read(part: agent_pb2.PolicyReport, old: Reading | None, now_s: float) -> Reading:
    in_force_s, activity = NEVER, _NO_ACTIVITY
    if old is not None and old.facts.generation == part.generation:
        in_force_s, activity = old.in_force_s, old.activity
        if _may_carry_over(old, part):
            _carry_over(old, part, now_s)
    data, facts = part.SerializeToString(), _facts_of(part)
    if facts.is_in_force:
        in_force_s = now_s
    figures, measured_s = UNMEASURED, NEVER
    if part.HasField("measurement"):
        measurement, seen = part.measurement, merged_ledger(data)
        if has_dropped := bool(seen.map_full or seen.buffer_full or seen.missed or seen.unwritten):
            ledger = ledger_of(measurement)
        else:  # Without a drop, no figure depends on how many samples there are.
            ledger = _SOME_RECORDED if seen.recorded else _NONE_RECORDED
        if facts.state == _PROFILING:
            has_blocked = facts.one_in and measurement.off_cpu.blocked_ns
            activity = activity.after(has_dropped or bool(ledger.recorded or has_blocked), now_s)
        figures = _figures_of(measurement, ledger, activity, now_s)
        measured_s = now_s - measurement.age_s
    breached_s = _breached_s(old, part, now_s)
    return Reading(
        data, facts, part.targets, figures, now_s, measured_s, in_force_s, activity, breached_s
    )


def _facts_of(part: agent_pb2.PolicyReport) -> Facts:
    notices, export = part.notices, part.export
    throttled_by, suspension = throttle_reason(part), None
    if throttled_by and throttled_by == State.BUDGET_SUSPENDED:
        breach = part.restraint.suspended_for
        suspension = breach.reason or throttled_by, breach_figure(breach)
    return _shared_facts(
        part.generation,
        part.state,
        part.frequency_hz,
        part.stack_depth,
        tuple([notice.message for notice in notices]) if notices else (),
        throttled_by,
        suspension,
        export.reason,
        export.failed,
        part.one_in,
    )


@lru_cache(maxsize=_MAX_SHARED)
def _shared_facts(generation: int, state: str, *rest: Any) -> Facts:
    return Facts(generation, state, in_force(state), *rest)


def _figures_of(
    measurement: agent_pb2.Measurement, ledger: Ledger, activity: Activity, now_s: float
) -> Figures:
    idle = idleness_of(measurement, ledger)
    if activity.has_woken and idle is not Idle.ALL_LOST and now_s < activity.ran_s + QUIET_S:
        idle = None
    is_steady = measurement.quality.samples >= STEADY_SAMPLES
    return Figures(
        cpu_tax(measurement),
        target_slowdown(measurement),
        ledger.drop_rate,
        idle,
        shares_of(measurement) if is_steady else None,
    )


def _carry_over(old: Reading, part: agent_pb2.PolicyReport, now_s: float) -> None:
    earlier = old.report
    part.measurement.CopyFrom(earlier.measurement)
    part.measurement.age_s = now_s - old.measured_s
    part.frequency_hz, part.one_in = earlier.frequency_hz, earlier.one_in
    if part.state == State.STARTING:
        if earlier.HasField("restraint"):
            part.restraint.CopyFrom(earlier.restraint)
        if is_budget_suspended(earlier):  # Or its empty measurement would pass for thrift.
            part.restraint.suspended_for.SetInParent()


def _breached_s(old: Reading | None, part: agent_pb2.PolicyReport, now_s: float) -> float:
    """A breach keeps the time that it first got, or a slow report would make it a later one."""
    if not part.HasField("last_breach"):
        return NEVER
    known = old is not None and old.breached_s != NEVER
    if old and known and _identity(old.report.last_breach) == _identity(part.last_breach):
        return old.breached_s
    return now_s - max(0.0, part.last_breach.measurement.age_s)


def _identity(breach: agent_pb2.Breach) -> tuple[object, ...]:
    measurement = breach.measurement
    return (
        breach.reason,
        breach.generation,
        measurement.window_ns,
        measurement.cost,
        *measurement.cpus,
    )


def _may_carry_over(reading: Reading, new: agent_pb2.PolicyReport) -> bool:
    if new.HasField("measurement") or reading.measured_s == NEVER:
        return False
    old = reading.facts
    same_rates = (new.frequency_hz, new.one_in) == (old.frequency_hz, old.one_in)
    same_settings = same_rates and new.stack_depth == old.stack_depth
    resumed = same_rates and old.state == State.STARTING
    return new.state == State.STARTING or (in_force(new.state) and (same_settings or resumed))
