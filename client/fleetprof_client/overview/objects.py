"""Policies and ProfilingNodes, reduced to what an overview needs.

They are read leniently: the cluster may run another release, and its status may have been
written by anyone with the permission. What can't be read counts as not measured.
"""

from datetime import datetime
from typing import Any, NamedTuple

from pydantic import Field

from fleetprof.api.policy import Budget, Sampling
from fleetprof.api.status import PolicyStatus, ProfilingNodeStatus, StatusModel
from fleetprof_client.policy_names import label_of

_DEFAULTS = Budget()


class Budgets(StatusModel):
    max_cpu_tax: str = Field(default=_DEFAULTS.max_cpu_tax, alias="maxCPUTax")
    max_target_slowdown: str = _DEFAULTS.max_target_slowdown
    max_drop_rate: str = _DEFAULTS.max_drop_rate
    action: str = _DEFAULTS.action


class _Sampling(StatusModel):
    frequency_hz: int = Sampling().frequency_hz


class Policy(NamedTuple):
    name: str
    generation: int
    created: datetime
    frequency_hz: int
    """Zero for one that takes only OffCPU."""
    budget: Budgets
    status: PolicyStatus
    namespace: str = ""
    """Empty for a ProfilingPolicy."""

    @property
    def label(self) -> str:
        return label_of(self.namespace, self.name)


class Node(NamedTuple):
    name: str
    status: ProfilingNodeStatus


def read_policy(body: dict[str, Any]) -> Policy:
    metadata, spec = body["metadata"], body.get("spec") or {}
    status = PolicyStatus.read(body.get("status"))
    sampling, budget = spec.get("sampling"), spec.get("budget")
    # A tenant's figures are judged by the budget that it was granted, not the one it asked for.
    if status.granted and status.observed_generation == metadata["generation"]:
        budget = (budget or {}) | status.granted.to_api()
    return Policy(
        metadata["name"],
        metadata["generation"],
        datetime.fromisoformat(metadata["creationTimestamp"]),
        _Sampling.read(sampling).frequency_hz if spec.get("profiles") != ["OffCPU"] else 0,
        Budgets.read(budget),
        status,
        metadata.get("namespace") or "",
    )


def read_node(body: dict[str, Any], only: str | None) -> Node:
    """With `only`, a policy's label, the entries of other policies are not kept."""
    status = body.get("status") or {}
    if only is not None:
        entries = status.get("policies") or ()
        kept = [e for e in entries if label_of(e.get("namespace"), e.get("name")) == only]
        status = status | {"policies": kept}
    return Node(body["metadata"]["name"], ProfilingNodeStatus.read(status))
