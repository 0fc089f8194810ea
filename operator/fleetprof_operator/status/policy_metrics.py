"""Metrics for each policy: a fixed number of series, however many nodes and CPUs there are.

They come from the status as last worked out, written or not, so they don't lag as the stored one
may. A scrape runs on another thread, and reads only the immutable records left for it here.
"""

import heapq
from collections.abc import Callable, Iterator
from typing import NamedTuple

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector, CollectorRegistry

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import Cause
from fleetprof.api.status import PolicyStatus, Summary
from fleetprof.api.units import share_in
from fleetprof.base.short_names import short_name
from fleetprof.verdict.conditions import CAPPED, EXPORT_FAILED, POLICY_CONDITIONS, find
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Policy

MAX_POLICIES = 200
"""The cluster's, then the tenants', oldest first, so that no tenant displaces another's series."""
MAX_LABEL_LENGTH = 63

_PREFIX = "fleetprof_operator_"


class _Record(NamedTuple):
    labels: dict[str, str]
    spec: PolicySpec | None
    status: PolicyStatus
    worst_slowdown: float | None


class PolicyMetrics(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self._records: dict[str, _Record] = {}
        self._left_out = 0
        self._chosen: set[str] = set()
        registry.register(self)

    def choose(self, fleet: Fleet) -> None:
        """Settle which policies have series, and forget those that are gone."""
        oldest = heapq.nsmallest(
            MAX_POLICIES, fleet.policies.values(), key=lambda policy: policy.rank
        )
        self._chosen = {policy.uid for policy in oldest}
        self._left_out = len(fleet.policies) - len(oldest)
        self._records = {uid: kept for uid, kept in self._records.items() if uid in self._chosen}

    def observe(self, fleet: Fleet, policy: Policy, status: PolicyStatus, now_s: float) -> None:
        if policy.uid in self._chosen:
            self._records[policy.uid] = _Record(
                _labels(policy),
                policy.revision.spec if policy.revision else None,
                status,
                _worst_slowdown(fleet, policy, now_s),
            )

    def collect(self) -> Iterator[Metric]:
        records = self._records.copy().values()
        yield GaugeMetricFamily(
            f"{_PREFIX}policies_without_metrics",
            f"Policies past the oldest {MAX_POLICIES}, which have no series of their own.",
            self._left_out,
        )
        for name, (meaning, labels, series_of) in _FAMILIES.items():
            family = GaugeMetricFamily(
                f"{_PREFIX}policy_{name}", meaning, labels=["policy", "policy_namespace", *labels]
            )
            for record in records:
                for values, value in series_of(record):
                    own = dict(zip(labels, values, strict=True))
                    family.add_sample(family.name, record.labels | own, value)
            yield family


def _labels(policy: Policy) -> dict[str, str]:
    """Not `namespace`: Prometheus gives that name to the namespace of the pod that it scrapes."""
    labels = {"policy": short_name(policy.name, MAX_LABEL_LENGTH)}
    return labels | {"policy_namespace": policy.namespace} if policy.namespace else labels


def _worst_slowdown(fleet: Fleet, policy: Policy, now_s: float) -> float | None:
    """Of every matched node. The status lists only the worst few, and those by other figures."""
    if (revision := policy.revision) is None:
        return None
    agents = (fleet.agents.get(node) for node in fleet.matched[policy.uid])
    readings = (agent.readings.get(policy.uid) for agent in agents if agent)
    slowdowns = (
        reading.figures.slowdown
        for reading in readings
        if reading
        and reading.facts.generation == revision.generation
        and revision.limits.is_fresh(now_s - reading.measured_s)
    )
    return max((slowdown for slowdown in slowdowns if slowdown is not None), default=None)


_Series = Iterator[tuple[tuple[str, ...], float]]
_Family = tuple[str, tuple[str, ...], Callable[[_Record], _Series]]


def _conditions(record: _Record) -> _Series:
    is_tenants = "policy_namespace" in record.labels
    types = [*POLICY_CONDITIONS, CAPPED] if is_tenants else [*POLICY_CONDITIONS]
    if find(record.status.conditions, EXPORT_FAILED):
        types.append(EXPORT_FAILED)
    for type in types:
        found = find(record.status.conditions, type)
        for status in ("True", "False", "Unknown"):
            yield (type, status), status == (found.status if found else "Unknown")


def _budgets(record: _Record) -> _Series:
    if record.spec is not None:
        budget = record.spec.budget
        yield ("cpu_tax",), budget.max_cpu_tax_share
        yield ("target_slowdown",), budget.max_target_slowdown_share
        yield ("drop_rate",), budget.max_drop_rate_share


def _last_breach(record: _Record) -> _Series:
    if breach := record.status.last_breach:
        # An agent chose the word, so it is not one of a fixed number until this is checked.
        reason = breach.reason if breach.reason in tuple(Cause) else "Other"
        yield (reason,), breach.time.timestamp()


def _single(meaning: str, read: Callable[[_Record], float | None]) -> _Family:
    """A figure that is unknown has no series: a zero would pass for a measurement."""

    def series_of(record: _Record) -> _Series:
        if (value := read(record)) is not None:
            yield (), value

    return meaning, (), series_of


def _summarised(meaning: str, read: Callable[[Summary], float | None]) -> _Family:
    return _single(meaning, lambda r: read(r.status.summary) if r.status.summary else None)


_FAMILIES: dict[str, _Family] = {
    "status_condition": (
        "1 for each condition's status, and 0 for the other two.",
        ("type", "status"),
        _conditions,
    ),
    "budget_ratio": (
        "The budgets in force: cpu_tax, target_slowdown and drop_rate.",
        ("budget",),
        _budgets,
    ),
    "worst_cpu_tax_ratio": _summarised(
        "The highest tax on any node.", lambda summary: share_in(summary.worst_cpu_tax)
    ),
    "worst_target_slowdown_ratio": _single(
        "The highest target slowdown on any node.", lambda record: record.worst_slowdown
    ),
    "worst_drop_ratio": _summarised(
        "The highest drop rate on any node.", lambda summary: share_in(summary.worst_drop_rate)
    ),
    "requested_frequency_hertz": _single(
        "The sampling rate that the spec asks for, after a tenant's caps.",
        lambda record: record.spec.sampling.frequency_hz if record.spec else None,
    ),
    "targets": _summarised("Cgroups and processes found.", lambda summary: summary.targets),
    "matched_nodes": _summarised("Nodes that should run it.", lambda s: s.matched_nodes),
    "profiling_nodes": _summarised("Nodes that are sampling.", lambda s: s.profiling_nodes),
    "unmeasured_nodes": _summarised("Nodes without a recent tax.", lambda s: s.unmeasured_nodes),
    "over_budget_nodes": _summarised("Nodes over a cost budget.", lambda s: s.over_budget_nodes),
    "dropping_nodes": _summarised("Nodes over the drop budget.", lambda s: s.dropping_nodes),
    "throttled_nodes": _summarised("Nodes held below the spec.", lambda s: s.throttled_nodes),
    "last_breach_timestamp_seconds": (
        "When a budget was last breached on any node.",
        ("reason",),
        _last_breach,
    ),
}
