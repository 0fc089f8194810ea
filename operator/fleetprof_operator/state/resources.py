"""Policies and nodes, reduced from the API server's objects to what the operator decides by."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from fleetprof.api.caps import Caps
from fleetprof.api.names import POD_POLICY_KIND, POLICY_KIND
from fleetprof.api.policy import (
    PIDS_NEED_NODES,
    PolicySpec,
    lacks_node_names,
    parse_spec,
    spec_to_json,
)
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import PolicyStatus
from fleetprof.api.tenant_policy import parse_tenant_spec
from fleetprof.errors import BadInputError
from fleetprof.kube.list_watch import Body
from fleetprof.verdict.conditions import STALLED, find
from fleetprof.verdict.figures import Limits
from fleetprof_operator.state.placement import Fit, Placement, Taint

NEVER_RAN = (
    ReadyReason.INVALID_SPEC,
    ReadyReason.TOO_MANY_POLICIES,
    ReadyReason.PROFILE_NOT_ALLOWED,
    ReadyReason.SPEC_TOO_LARGE,
)

MAX_TENANT_SPEC_BYTES = 8192
"""On the wire. All of a node's policies share one message, which must not outgrow its limit."""

_VIRTUAL_LABELS = {"type": "virtual-kubelet", "eks.amazonaws.com/compute-type": "fargate"}
_VIRTUAL_TAINT = "virtual-kubelet.io/provider"


class Moment(NamedTuple):
    """Ages and graces use the monotonic clock; only what is stored uses the wall clock."""

    s: float
    wall: datetime

    @classmethod
    def now(cls) -> "Moment":
        return cls(time.monotonic(), datetime.now(UTC))


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    uid: str
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    is_capable: bool
    """It runs Linux, and is not virtual."""
    fit: Fit
    ready: bool
    since_s: float
    """When it joined, turned Ready or came to need an agent, as far as this operator saw."""
    created: float = 0.0
    """By the API server's clock."""

    @property
    def can_run_agent(self) -> bool:
        return self.fit is not Fit.NEVER

    def placed(self, placement: Placement | None, now_s: float) -> "Node":
        fit = placement.fit(self.name, self.labels, self.taints) if placement else Fit.RUNS
        fit = fit if self.is_capable else Fit.NEVER
        if fit is self.fit:
            return self
        return replace(self, fit=fit, since_s=now_s if fit is Fit.RUNS else self.since_s)


class Refusal(NamedTuple):
    """Why a tenant's policy does not run at all."""

    reason: str
    message: str


@dataclass(frozen=True, slots=True)
class Revision:
    """One generation of a policy, with a spec that could be read."""

    generation: int
    spec: PolicySpec
    """For a tenant: confined to its namespace, and under the caps."""
    spec_json: str
    limits: Limits
    interval_s: float
    node_names: frozenset[str]
    seen_s: float
    expires_at: datetime | None
    inherited: bool
    """An earlier operator had already written status for it."""
    caps: Caps | None = None
    """Only for a tenant."""
    capped: tuple[str, ...] = ()
    """What the caps changed."""

    def selects(self, node: Node) -> bool:
        selector = self.spec.node_selector
        return (
            node.can_run_agent
            and (not self.node_names or node.name in self.node_names)
            and (selector is None or selector.matches(node.labels))
        )


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    uid: str
    created: str
    generation: int
    revision: Revision | None
    """The newest generation that this operator could read. It stays in force past a bad one."""
    error: str | None
    """Why the stored generation can't be read."""
    status: PolicyStatus
    """As stored."""
    namespace: str = ""
    """Empty for a ProfilingPolicy."""
    refusal: Refusal | None = None
    is_suspended: bool = False
    """As the stored spec says, whether or not it can be read."""

    @property
    def label(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name

    @property
    def created_at(self) -> float:
        """By the API server's clock."""
        return datetime.fromisoformat(self.created).timestamp() if self.created else 0.0

    @property
    def kind(self) -> str:
        return POD_POLICY_KIND if self.namespace else POLICY_KIND

    @property
    def rank(self) -> tuple[bool, str, str, str]:
        """Wherever not all fit: the cluster's before the tenants', and then the oldest."""
        return bool(self.namespace), self.created, self.namespace, self.name

    def is_current(self, generation: int, over_quota: Refusal | None) -> bool:
        """Whether reading it again with these would change nothing but its status."""
        is_over = self.refusal and self.refusal.reason == ReadyReason.TOO_MANY_POLICIES
        return (self.generation, self.refusal if is_over else None) == (generation, over_quota)


def read_node(
    body: Body, previous: Node | None, now_s: float, placement: Placement | None = None
) -> Node:
    metadata, status = body["metadata"], body.get("status") or {}
    labels = dict(metadata.get("labels") or {})
    system = labels.get("kubernetes.io/os") or (status.get("nodeInfo") or {}).get("operatingSystem")
    taints = tuple(
        Taint(taint.get("key", ""), taint.get("value") or "", taint.get("effect", ""))
        for taint in (body.get("spec") or {}).get("taints") or ()
    )
    virtual = any(labels.get(key) == value for key, value in _VIRTUAL_LABELS.items()) or any(
        taint.key == _VIRTUAL_TAINT for taint in taints
    )
    ready = all(
        condition.get("status") == "True"
        for condition in status.get("conditions") or ()
        if condition.get("type") == "Ready"
    )
    since_s, created = now_s, metadata.get("creationTimestamp")
    if previous is not None and previous.uid == metadata["uid"] and (previous.ready or not ready):
        since_s = previous.since_s
    return Node(
        name=metadata["name"],
        uid=metadata["uid"],
        labels=labels,
        taints=taints,
        is_capable=(system or "linux") == "linux" and not virtual,
        fit=previous.fit if previous else Fit.RUNS,
        ready=ready,
        since_s=since_s,
        created=datetime.fromisoformat(created).timestamp() if created else 0.0,
    ).placed(placement, now_s)


def read_policy(
    body: Body, previous: Policy | None, now: Moment, caps: Caps, over_quota: Refusal | None = None
) -> Policy:
    """Whatever has a namespace is a tenant's, and is confined to it here."""
    metadata, status = body["metadata"], PolicyStatus.read(body.get("status"))
    generation, namespace = metadata["generation"], metadata.get("namespace") or ""
    if previous is not None and previous.is_current(generation, over_quota):
        return replace(previous, status=status)

    revision, error, refusal = previous.revision if previous else None, None, over_quota
    try:
        if not namespace:
            revision = _read_revision(parse_spec(body.get("spec")), generation, status, now)
        elif refusal is None:
            spec, changes = caps.apply(parse_tenant_spec(body.get("spec")).scoped(namespace))
            revision = _for_tenant(_read_revision(spec, generation, status, now), caps, changes)
            refusal = _refusal(revision, caps)
    except BadInputError as bad:
        error = str(bad)
    return Policy(
        name=metadata["name"],
        uid=metadata["uid"],
        created=metadata.get("creationTimestamp", ""),
        generation=generation,
        revision=None if refusal else revision,
        error=error,
        status=status,
        namespace=namespace,
        refusal=refusal,
        is_suspended=isinstance(stored := body.get("spec"), Mapping)
        and bool(stored.get("suspend")),
    )


def _for_tenant(revision: Revision, caps: Caps, changes: tuple[str, ...]) -> Revision:
    # Agents have no use for the choice of nodes, which can be the bulk of a spec.
    wire = revision.spec.model_copy(update={"node_selector": None, "node_names": ()})
    return replace(revision, spec_json=spec_to_json(wire), caps=caps, capped=changes)


def _refusal(revision: Revision, caps: Caps) -> Refusal | None:
    if not revision.spec.profiles:
        allowed = ", ".join(caps.profiles) or "none"
        return Refusal(
            ReadyReason.PROFILE_NOT_ALLOWED,
            f"The kinds of profile that tenants may take are: {allowed}. Choose one in "
            "spec.profiles, or ask the cluster's administrator for more in tenants.profiles.",
        )
    if (size := len(revision.spec_json)) > MAX_TENANT_SPEC_BYTES:
        return Refusal(
            ReadyReason.SPEC_TOO_LARGE,
            f"The spec takes {size} bytes, and a tenant's may take {MAX_TENANT_SPEC_BYTES}. "
            "Shorten spec.target.pods.selector.",
        )
    return None


def _read_revision(
    spec: PolicySpec, generation: int, status: PolicyStatus, now: Moment
) -> Revision:
    if lacks_node_names(spec):
        raise BadInputError(PIDS_NEED_NODES)
    stalled = find(status.conditions, STALLED)
    never_ran = stalled is not None and stalled.reason in NEVER_RAN
    inherited = status.observed_generation == generation and not never_ran

    expires_at = None
    if spec.duration_s is not None:
        # Status keeps whole seconds. Rounding now gives a later operator the very same deadline.
        exact = now.wall + timedelta(seconds=spec.duration_s)
        expires_at = (exact + timedelta(seconds=0.5)).replace(microsecond=0)
        # Whoever can write status must not be able to lengthen a run, or break the arithmetic.
        if inherited and status.expires_at is not None and status.expires_at.tzinfo:
            expires_at = min(status.expires_at, expires_at)
    return Revision(
        generation=generation,
        spec=spec,
        spec_json=spec_to_json(spec),
        limits=Limits.of(spec),
        interval_s=spec.collection.interval_s,
        node_names=frozenset(spec.node_names),
        seen_s=now.s,
        expires_at=expires_at,
        inherited=inherited,
    )
