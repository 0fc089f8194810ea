"""The pods that a policy profiles."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from fleetprof.api.names import CONTAINER_NAME, NAMESPACE_NAME
from fleetprof.api.selector import StrictSelector
from fleetprof.api.spec_model import SpecModel
from fleetprof.api.values import Entries, Flag

MAX_NAMESPACES = 1000
MAX_CONTAINERS = 64

PODS_NEEDED = (
    "needs namespaces, namespaceSelector, selector or containers, such as "
    "{namespaces: [shop], selector: {matchLabels: {app: checkout}}}, or else all: true"
)
ALL_PODS_ALONE = "all: true already covers every pod; remove either it or the fields beside it"
_NAMESPACES_NEEDED = "needs a namespace's name, such as [shop]; or leave namespaces out"
_CONTAINERS_NEEDED = "needs a container's name, such as [server]; for all, leave containers out"

Namespaces = Annotated[
    tuple[Annotated[str, NAMESPACE_NAME], ...],
    Entries(MAX_NAMESPACES, "[shop]", if_empty=_NAMESPACES_NEEDED),
]
Containers = Annotated[
    tuple[Annotated[str, CONTAINER_NAME], ...],
    Entries(MAX_CONTAINERS, "[server]", if_empty=_CONTAINERS_NEEDED),
]


class PodTarget(SpecModel):
    namespaces: Namespaces = Field(
        default=(),
        description="The pods' namespaces, by name. Left out: any namespace. "
        f"From 1 to {MAX_NAMESPACES} names.",
    )
    namespace_selector: StrictSelector | None = Field(
        default=None,
        description="The pods' namespaces, by their labels. With namespaces, a namespace must "
        "match both. An empty selector is refused.",
    )
    selector: StrictSelector | None = Field(
        default=None,
        description="The pods, by their labels, as in a Deployment's spec.selector. "
        "Left out: any pod. An empty selector is refused.",
    )
    containers: Containers = Field(
        default=(),
        description="The containers to profile in each pod, by name; init and sidecar containers "
        f"too. Left out: all of them. From 1 to {MAX_CONTAINERS} names.",
    )
    all: Annotated[bool, Flag()] = Field(
        default=False,
        description="Profile every pod, but no other process of the node. Cannot be combined "
        "with the other fields. Default false.",
    )

    @model_validator(mode="after")
    def _all_or_some(self) -> Self:
        narrows = self.namespaces or self.namespace_selector or self.selector or self.containers
        if self.all == bool(narrows):
            raise ValueError(ALL_PODS_ALONE if self.all else PODS_NEEDED)
        return self
