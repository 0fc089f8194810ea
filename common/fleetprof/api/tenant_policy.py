"""The spec of a PodProfilingPolicy: a ProfilingPolicy's, with a target that has no way out.

Three defaults differ, so that a policy that gives only its target asks for nothing that a tenant
cannot have. The rest of the program sees an ordinary PolicySpec, from `scoped`.
"""

from typing import Annotated, Self, get_args

from pydantic import Field, model_validator

from fleetprof.api.names import NAMESPACE_NAME, POD_POLICY_KIND, POLICY_KIND
from fleetprof.api.pod_target import ALL_PODS_ALONE, MAX_CONTAINERS, Containers
from fleetprof.api.policy import Action, Budget, Collection, PolicySpec, Sampling, parse_spec
from fleetprof.api.selector import StrictSelector
from fleetprof.api.spec_model import SpecModel, validate
from fleetprof.api.values import Flag, OneOf

PODS_NEEDED = (
    "needs selector or containers, such as {selector: {matchLabels: {app: checkout}}}, "
    "or else all: true"
)
_STAYS_HOME = (
    f"a {POD_POLICY_KIND} reaches only the pods of its own namespace, so its target takes only "
    "pods.selector, pods.containers and pods.all; for anything else, ask the cluster's "
    f"administrator for a {POLICY_KIND}"
)


class TenantPods(SpecModel):
    unknown_field_hint = _STAYS_HOME

    selector: StrictSelector | None = Field(
        default=None,
        description="The pods, by their labels, as in a Deployment's spec.selector. "
        "Left out: any pod of the namespace. An empty selector is refused.",
    )
    containers: Containers = Field(
        default=(),
        description="The containers to profile in each pod, by name. Left out: all of them. "
        f"From 1 to {MAX_CONTAINERS} names.",
    )
    all: Annotated[bool, Flag()] = Field(
        default=False,
        description="Profile every pod of the namespace. Cannot be combined with the other "
        "fields. Default false.",
    )

    @model_validator(mode="after")
    def _all_or_some(self) -> Self:
        if self.all == bool(self.selector or self.containers):
            raise ValueError(ALL_PODS_ALONE if self.all else PODS_NEEDED)
        return self


class TenantTarget(SpecModel):
    unknown_field_hint = _STAYS_HOME

    pods: TenantPods = Field(
        description="Pods of this namespace, followed as they come, go and are relabelled. "
        "Every field given must match."
    )


class _Sampling(Sampling):
    kernel_stacks: Annotated[bool, Flag()] = Field(
        default=False,
        description="A tenant's profile never has the kernel's frames, so true runs as false. "
        "Default false.",
    )


class _Collection(Collection):
    auto_grow: Annotated[bool, Flag()] = Field(
        default=False,
        description="A tenant's maxStacks never grows, so true runs as false. Default false.",
    )


class _Budget(Budget):
    action: Annotated[Action, OneOf(get_args(Action))] = Field(
        default="Throttle",
        description="What a node does past maxCPUTax or maxTargetSlowdown. Throttle lowers the "
        "rate until it fits. Suspend stops the policy on that node until the spec changes. "
        "A tenant's budget is always held, so Flag runs as Throttle. Default Throttle.",
    )


class TenantSpec(PolicySpec):
    target: TenantTarget = Field(  # type: ignore[assignment]
        description="What to profile: pods of the policy's own namespace, and nothing else."
    )
    sampling: _Sampling = Field(
        default=_Sampling(),
        description="How often and how deep to sample, within the cluster's caps for tenants.",
    )
    collection: _Collection = Field(
        default=_Collection(),
        description="How samples get from the kernel into profiles, within the cluster's caps.",
    )
    budget: _Budget = Field(
        default=_Budget(),
        description="What the policy may cost and lose on each node, within the cluster's caps.",
    )

    def scoped(self, namespace: str) -> PolicySpec:
        """The ProfilingPolicy that does the same. Its target is built here, not passed on."""
        data = self.model_dump(mode="json", exclude={"target"})
        pods = self.target.pods.model_dump(mode="json")
        data["nodeNames"] = data["nodeNames"] or None
        data["target"] = {
            "pods": {
                "namespaces": [NAMESPACE_NAME.check(namespace)],
                "selector": pods["selector"],
                "containers": pods["containers"] or None,
            }
        }
        return parse_spec(data)


def parse_tenant_spec(data: object) -> TenantSpec:
    """Raises FieldError, a BadInputError, for what is wrong."""
    return validate(TenantSpec, data, at=("spec",))
