"""A policy as the agent is told to run it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple

from fleetprof import __version__
from fleetprof.api import agent_pb2
from fleetprof.api.policy import PolicySpec, spec_from_json
from fleetprof.api.reasons import FailureReason
from fleetprof.errors import BadInputError
from fleetprof_agent.budgets.enforcer import Breach
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.targets.pods.selection import CLUSTER, Scope
from fleetprof_agent.targets.resolver import Pins


class PolicyHistory(NamedTuple):
    """What the node knows of a policy beyond its spec. It outlasts edits and restarts."""

    pins: Pins = MappingProxyType({})
    suspension: Breach | None = None
    last_breach: Breach | None = None


_BLANK = PolicyHistory()


@dataclass(frozen=True)
class AssignedPolicy:
    uid: str
    name: str
    generation: int
    spec: PolicySpec | Problem
    """Or why this agent cannot run it."""
    deadline_s: float | None = None
    """On the monotonic clock."""
    history: PolicyHistory = _BLANK
    """From an earlier agent on this node."""
    spec_json: str = ""
    """As it came, to be stored: a later agent may understand what this one does not."""
    scope: Scope = CLUSTER
    created_s: float | None = field(default=None, compare=False)
    """On the monotonic clock."""

    def __post_init__(self) -> None:
        if self.scope.namespace and isinstance(self.spec, PolicySpec):
            object.__setattr__(self, "spec", _confined(self.spec))

    @property
    def is_tenant(self) -> bool:
        return bool(self.scope.namespace)

    @property
    def priority(self) -> int:
        return self.spec.priority if isinstance(self.spec, PolicySpec) else 0

    @property
    def full_name(self) -> str:
        """Distinct among the policies of both kinds."""
        return f"{self.scope.namespace}/{self.name}" if self.is_tenant else self.name


def _confined(spec: PolicySpec) -> PolicySpec | Problem:
    """The operator has done this already; a tenant's bounds must not rest on that alone."""
    if spec.target.pods is None:
        return Problem(
            FailureReason.OUTSIDE_NAMESPACE, "A PodProfilingPolicy can target only pods."
        )
    target = spec.target.model_copy(update={"cgroups": (), "pids": (), "all": False})
    sampling = spec.sampling.model_copy(update={"kernel_stacks": False})
    return spec.model_copy(update={"target": target, "sampling": sampling})


def policy_from(
    policy: agent_pb2.AssignedPolicy,
    history: PolicyHistory = _BLANK,
) -> AssignedPolicy:
    spec: PolicySpec | Problem
    try:
        spec = spec_from_json(policy.spec_json)
    except (BadInputError, ValueError) as error:
        # A field that we don't know may narrow the target. Sampling without it could reach
        # processes that the policy leaves out.
        spec = Problem(
            FailureReason.AGENT_TOO_OLD,
            f"Agent {__version__} cannot run this spec ({error}). Upgrade the agent.",
        )
    deadline_s = time.monotonic() + policy.remaining_s if policy.HasField("remaining_s") else None
    scope = Scope(policy.namespace, frozenset(policy.selected_namespaces))
    identity = (policy.uid, policy.name, policy.generation)
    created_s = time.monotonic() - policy.age_s if policy.HasField("age_s") else None
    return AssignedPolicy(*identity, spec, deadline_s, history, policy.spec_json, scope, created_s)


def policies_from(
    assignment: agent_pb2.Assignment, current: Sequence[AssignedPolicy]
) -> list[AssignedPolicy]:
    """A policy that comes without a spec stays as it is. Each keeps what an earlier agent knew."""
    kept = {each.uid: each for each in current}
    histories = {each.uid: each.history for each in current}
    return [
        policy_from(policy, histories.get(policy.uid, _BLANK))
        if policy.spec_json
        else kept[policy.uid]
        for policy in assignment.policies
        if policy.spec_json or policy.uid in kept
    ]
