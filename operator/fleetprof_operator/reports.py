"""What the operator remembers of each agent's last report."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import State, in_force
from fleetprof.verdict.figures import cpu_tax, ledger_of, target_slowdown
from fleetprof.verdict.idle import Idle, idleness
from fleetprof.verdict.quality import STEADY_SAMPLES, Shares, shares_of
from fleetprof.verdict.restraint import is_budget_suspended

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


class Activity(NamedTuple):
    """When this generation's targets were on a CPU, so that ones that come and go flap nothing."""

    ran_s: float = NEVER
    has_idled: bool = False
    has_woken: bool = False

    def after(self, measurement: agent_pb2.Measurement, now_s: float) -> "Activity":
        if any(c.recorded or c.map_full or c.buffer_full or c.missed for c in measurement.cpus):
            return Activity(now_s, self.has_idled, self.has_idled)
        return self._replace(has_idled=True)


@dataclass(frozen=True)
class Reading:
    """One policy's part of a report."""

    report: agent_pb2.PolicyReport
    received_s: float
    in_force_s: float
    """When a report last had this generation in force."""
    activity: Activity
    breached_s: float
    """When the report's last breach was."""

    @property
    def measured_s(self) -> float:
        if not self.report.HasField("measurement"):
            return NEVER
        return self.received_s - self.report.measurement.age_s

    @cached_property
    def figures(self) -> Figures:
        """Summed on first use, since a large fleet's reports are often replaced before that."""
        measurement = self.report.measurement
        ledger = ledger_of(measurement)
        idle = idleness(ledger)
        resting = self.activity.has_woken and self.received_s < self.activity.ran_s + QUIET_S
        if idle is Idle.OFF_CPU and resting:
            idle = None
        is_steady = measurement.quality.samples >= STEADY_SAMPLES
        return Figures(
            cpu_tax(measurement),
            target_slowdown(measurement),
            ledger.drop_rate,
            idle,
            shares_of(measurement) if is_steady else None,
        )


@dataclass(frozen=True, slots=True)
class Agent:
    version: str
    connected_s: float
    disconnected_s: float | None
    received_s: float
    report: agent_pb2.Report
    readings: Mapping[str, Reading]
    """By the policy's UID."""


def readings_of(
    report: agent_pb2.Report, earlier: Mapping[str, Reading], assigned: Container[str], now_s: float
) -> dict[str, Reading]:
    """Index a report.

    An agent that has just restarted has no measurement, and may not know its policies yet. Its
    last measurement and restraint are carried over and age, so that a rollout flaps no verdict.
    """
    parts = {part.uid: part for part in report.policies}
    for uid, forgotten in earlier.items():
        if uid not in parts and uid in assigned:
            parts[uid] = agent_pb2.PolicyReport(
                uid=uid, generation=forgotten.report.generation, state=State.STARTING
            )

    readings = {}
    for uid, part in parts.items():
        old = earlier.get(uid)
        in_force_s, activity = NEVER, Activity()
        if old is not None and old.report.generation == part.generation:
            in_force_s, activity = old.in_force_s, old.activity
            if _may_carry_over(old.report, part):
                _carry_over(old, part, now_s)
        if in_force(part.state):
            in_force_s = now_s
        if part.state == State.PROFILING and part.HasField("measurement"):
            activity = activity.after(part.measurement, now_s)
        readings[uid] = Reading(part, now_s, in_force_s, activity, _breached_s(old, part, now_s))
    return readings


def _carry_over(old: Reading, part: agent_pb2.PolicyReport, now_s: float) -> None:
    part.measurement.CopyFrom(old.report.measurement)
    part.measurement.age_s = now_s - old.measured_s
    part.frequency_hz = old.report.frequency_hz
    if part.state == State.STARTING:
        if old.report.HasField("restraint"):
            part.restraint.CopyFrom(old.report.restraint)
        if is_budget_suspended(old.report):  # Or its empty measurement would pass for thrift.
            part.restraint.suspended_for.SetInParent()


def _breached_s(old: Reading | None, part: agent_pb2.PolicyReport, now_s: float) -> float:
    """A breach keeps the time that it first got, or a slow report would make it a later one."""
    if not part.HasField("last_breach"):
        return NEVER
    known = old is not None and old.report.HasField("last_breach")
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


def _may_carry_over(old: agent_pb2.PolicyReport, new: agent_pb2.PolicyReport) -> bool:
    if new.HasField("measurement") or not old.HasField("measurement"):
        return False
    same_settings = (new.frequency_hz, new.stack_depth) == (old.frequency_hz, old.stack_depth)
    resumed = old.state == State.STARTING and new.frequency_hz == old.frequency_hz
    return new.state == State.STARTING or (in_force(new.state) and (same_settings or resumed))
