"""The spec of a ProfilingPolicy. The CRD, and so `kubectl explain`, is generated from it.

A spec goes to the agents with its defaults filled in, so that a default can change: an agent of
another release then runs what the operator meant.
"""

import json
from typing import Annotated, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from fleetprof.api.cgroup_path import MAX_CGROUP_DEPTH
from fleetprof.api.names import OBJECT_NAME
from fleetprof.api.pod_target import MAX_NAMESPACES, Namespaces, PodTarget
from fleetprof.api.selector import LabelSelector
from fleetprof.api.spec_model import SpecModel, validate
from fleetprof.api.units import parse_duration, parse_percent
from fleetprof.api.values import (
    CgroupPath,
    Duration,
    Entries,
    Flag,
    OneOf,
    Percentage,
    PowerOfTwo,
    WholeNumber,
)
from fleetprof.profiles.kinds import ProfileKind

MAX_LIST_ENTRIES = 1000
MAX_FREQUENCY_HZ = 10_000
MAX_STACK_DEPTH = 512
DEFAULT_STACK_DEPTH = MAX_STACK_DEPTH
"""A walk ends where its stack does, so a shallow stack pays nothing for this."""
MAX_STACKS = 1 << 20
MAX_BUFFER_PAGES = 4096
MAX_PID = 1 << 22
MAX_PRIORITY = 1000
MAX_PROFILES = 8
_UNSTATED_STACK_DEPTH = 64

PROFILE_KINDS = tuple(kind.value for kind in ProfileKind)
Unwind = Literal["Auto", "FramePointer", "Dwarf"]
Mode = Literal["Aggregate", "Stream"]
Action = Literal["Flag", "Throttle", "Suspend"]

TARGET_NEEDED = (
    "needs cgroups or pids, such as {cgroups: [/system.slice]}; "
    "or pods, such as {pods: {namespaces: [shop]}}; or else all: true"
)
EXCLUDE_NEEDED = "needs cgroups or namespaces, such as {namespaces: [vault]}; or leave exclude out"
_PROFILES_NEEDED = "needs a kind of profile, such as [OnCPU]; or leave profiles out"
_NAMES_NEEDED = "needs a node's name, such as [worker-1]; for every node, leave nodeNames out"

ALL_ALONE = "all: true already covers pods, cgroups and pids; remove either it or them"
PIDS_NEED_NODES = (
    "target.pids needs nodeNames in a cluster, such as nodeNames: [worker-1], "
    "because a PID is a different process on each node"
)

_Cgroups = Annotated[
    tuple[Annotated[str, CgroupPath()], ...], Entries(MAX_LIST_ENTRIES, "[/system.slice]")
]


class Exclude(SpecModel):
    namespaces: Namespaces = Field(
        default=(),
        description="Namespaces whose pods are never sampled. With any, a new pod is not sampled "
        f"until the agent knows its namespace. From 1 to {MAX_NAMESPACES} names.",
    )
    cgroups: _Cgroups = Field(
        default=(),
        description="Cgroup v2 paths that are never sampled, descendants included. "
        "Written like target.cgroups.",
    )


class Target(SpecModel):
    pods: PodTarget | None = Field(
        default=None,
        description="Pods to profile, followed as they come, go and are relabelled. Every field "
        "given must match. An empty one is refused; for every pod, say all: true in it.",
    )
    cgroups: _Cgroups = Field(
        default=(),
        description="Cgroup v2 paths as /proc/PID/cgroup shows them, such as "
        "/system.slice/containerd.service, descendants included. One that does not exist is "
        "picked up when it appears. A /sys/fs/cgroup or /sys/fs/cgroup/unified prefix is "
        f"ignored. At most {MAX_LIST_ENTRIES} paths, each at most {MAX_CGROUP_DEPTH} levels deep.",
    )
    pids: Annotated[
        tuple[Annotated[int, WholeNumber(1, MAX_PID, 4242)], ...],
        Entries(MAX_LIST_ENTRIES, "[4242]"),
    ] = Field(
        default=(),
        description="Process IDs as the node sees them; needs nodeNames. Covers all threads and "
        "follows exec, but not forked children or a reused PID. A PID that does not exist when "
        f"the policy first reaches the node is never picked up. At most {MAX_LIST_ENTRIES}.",
    )
    all: Annotated[bool, Flag()] = Field(
        default=False,
        description="Profile everything under the agent's --cgroup-root, which is the whole node "
        "by default. Cannot be combined with pods, cgroups or pids. Default false.",
    )
    exclude: Exclude = Field(
        default=Exclude(), description="What is never sampled. Wins over the rest of target."
    )

    @field_validator("exclude")
    @classmethod
    def _exclude_says_what(cls, exclude: Exclude) -> Exclude:
        if not exclude.model_fields_set:
            raise ValueError(EXCLUDE_NEEDED)
        return exclude

    @model_validator(mode="after")
    def _all_or_some(self) -> Self:
        if self.all == bool(self.pods or self.cgroups or self.pids):
            raise ValueError(ALL_ALONE if self.all else TARGET_NEEDED)
        return self


class Sampling(SpecModel):
    frequency_hz: Annotated[int, WholeNumber(1, MAX_FREQUENCY_HZ, 19)] = Field(
        default=19,
        description=f"Samples per second of CPU time, from 1 to {MAX_FREQUENCY_HZ}. The tax grows "
        "with it. A prime such as 19, 97 or 997 keeps out of step with periodic work. Default 19.",
    )
    stack_depth: Annotated[int, WholeNumber(1, MAX_STACK_DEPTH, 64)] = Field(
        default=DEFAULT_STACK_DEPTH,
        description=f"User frames kept, counted from the leaf, from 1 to {MAX_STACK_DEPTH}. A "
        "deeper stack is counted as truncated and gets a [truncated] root frame. A stack costs "
        f"only the frames that it has. Default {DEFAULT_STACK_DEPTH}.",
    )
    unwind: Annotated[Unwind, OneOf(get_args(Unwind))] = Field(
        default="Auto",
        description="How user stacks are read. FramePointer follows frame pointers, and costs "
        "least. Dwarf uses each binary's unwind tables, and so also reads code built without "
        "frame pointers. Auto chooses between them. Default Auto.",
    )
    kernel_stacks: Annotated[bool, Flag()] = Field(
        default=True,
        description="Record the kernel's frames too, when a tick finds the target in the kernel. "
        "Default true.",
    )


class OffCpu(SpecModel):
    min_block: Annotated[str, Duration("1us", "1m", "1ms", units="us, ms, s or m")] = Field(
        default="1ms",
        description="The shortest stay off the CPU that is recorded, from 1us to 1m. Shorter "
        "ones are counted as short, and cost nearly as much. Default 1ms.",
    )

    @property
    def min_block_ns(self) -> int:
        return round(parse_duration(self.min_block) * 1e9)


class Collection(SpecModel):
    mode: Annotated[Mode, OneOf(get_args(Mode))] = Field(
        default="Aggregate",
        description="Aggregate counts equal stacks in the kernel, and costs least. Stream sends "
        "every sample to the agent with its time and thread. Default Aggregate.",
    )
    interval: Annotated[str, Duration("1s", "5m", "10s")] = Field(
        default="10s",
        description="How often the agent reads the counts and writes a profile, from 1s to 5m. "
        "The tax and the drop rate cover the last six intervals. Default 10s.",
    )
    max_stacks: Annotated[int, WholeNumber(1, MAX_STACKS, 16384)] = Field(
        default=16384,
        description=f"Distinct stacks held on a node between two reads, from 1 to {MAX_STACKS}. "
        "Samples of further stacks are counted as dropped. A quota, not an allocation. "
        "Aggregate mode only. Default 16384.",
    )
    buffer_pages: Annotated[int, PowerOfTwo(1, MAX_BUFFER_PAGES, 64)] = Field(
        default=64,
        description="Memory pages in each CPU's buffer of samples: a power of two from 1 to "
        f"{MAX_BUFFER_PAGES}. Samples that find it full are counted as dropped. Stream mode only. "
        "Default 64.",
    )
    auto_grow: Annotated[bool, Flag()] = Field(
        default=True,
        description="When maxStacks or the buffer is filling, read early and grow it, within "
        "the agent's --max-map-memory. Default true.",
    )

    @property
    def interval_s(self) -> float:
        return parse_duration(self.interval)


class Budget(SpecModel):
    max_cpu_tax: Annotated[str, Percentage(zero_allowed=False)] = Field(
        default="1%",
        alias="maxCPUTax",
        description="The share of a node's CPU capacity that this policy may cost, above 0% and "
        "up to 100%. Past it on any node, OverBudget turns True. Default 1%.",
    )
    max_target_slowdown: Annotated[str, Percentage(zero_allowed=False)] = Field(
        default="5%",
        description="The share of the targets' own CPU time that sampling may take from their "
        "threads, above 0% and up to 100%. It guards a small target on a large node. Past it on "
        "any node, OverBudget turns True. Default 5%.",
    )
    max_drop_rate: Annotated[str, Percentage(zero_allowed=True)] = Field(
        default="0%",
        description="The share of the target's samples that may be dropped, from 0% to 100%. "
        "Past it on any node, SamplesDropped turns True. Default 0%.",
    )
    action: Annotated[Action, OneOf(get_args(Action))] = Field(
        default="Flag",
        description="What a node does past maxCPUTax or maxTargetSlowdown. Flag samples on. "
        "Throttle lowers the rate until it fits, and raises it again when there is room; for "
        "OffCPU it records one block in N. Suspend "
        "stops the policy on that node until the spec changes. Drops are only ever flagged. "
        "Default Flag.",
    )

    @property
    def max_cpu_tax_share(self) -> float:
        return parse_percent(self.max_cpu_tax)

    @property
    def max_target_slowdown_share(self) -> float:
        return parse_percent(self.max_target_slowdown)

    @property
    def max_drop_rate_share(self) -> float:
        return parse_percent(self.max_drop_rate)


class PolicySpec(SpecModel):
    node_selector: LabelSelector | None = Field(
        default=None,
        description="The nodes to profile, by their labels. Left out: every node. "
        "An empty selector is refused.",
    )
    node_names: Annotated[
        tuple[Annotated[str, OBJECT_NAME], ...],
        Entries(MAX_LIST_ENTRIES, "[worker-1]", if_empty=_NAMES_NEEDED),
    ] = Field(
        default=(),
        description="The nodes to profile, by name. With nodeSelector, a node must match both. "
        f"From 1 to {MAX_LIST_ENTRIES} names.",
    )
    target: Target = Field(
        description="What to profile on each node: the union of pods, cgroups and pids, or "
        "all: true. Nothing outside the agent's --cgroup-root is ever sampled."
    )
    profiles: Annotated[
        tuple[Annotated[str, OneOf(PROFILE_KINDS)], ...],
        Entries(MAX_PROFILES, "[OnCPU]", if_empty=_PROFILES_NEEDED),
    ] = Field(
        default=("OnCPU",),
        description="The kinds of profile to take. OnCPU samples the stacks of running threads. "
        "OffCPU records where threads block or wait for a CPU, and for how long. Default [OnCPU].",
    )
    sampling: Sampling = Field(default=Sampling(), description="How often and how deep to sample.")
    off_cpu: OffCpu = Field(
        default=OffCpu(), alias="offCPU", description="Settings for the OffCPU profile only."
    )
    collection: Collection = Field(
        default=Collection(), description="How samples get from the kernel into profiles."
    )
    budget: Budget = Field(
        default=Budget(),
        description="What the policy may cost and lose on each node, and what a breach leads to.",
    )
    priority: Annotated[int, WholeNumber(-MAX_PRIORITY, MAX_PRIORITY, 100)] = Field(
        default=0,
        description="When a node's policies together cost more than the agent's --max-node-tax, "
        "the lowest priority is throttled first, whatever its budget.action. "
        f"From {-MAX_PRIORITY} to {MAX_PRIORITY}. Default 0.",
    )
    export: Annotated[bool, Flag()] = Field(
        default=True,
        description="Send its profiles to the destinations that the chart sets, if it sets any. "
        "With false they stay on the nodes. Default true.",
    )
    suspend: Annotated[bool, Flag()] = Field(
        default=False, description="Stop sampling, but keep the policy. Default false."
    )
    duration: Annotated[str, Duration("1s", "8760h", "15m")] | None = Field(
        default=None,
        description="Stop sampling after this long, from 1s to 8760h, such as 15m. Counts from "
        "when this generation was first seen, so an edit starts it again. Left out: no end.",
    )

    @property
    def takes_on_cpu(self) -> bool:
        return "OnCPU" in self.profiles

    @property
    def takes_off_cpu(self) -> bool:
        return "OffCPU" in self.profiles

    @property
    def duration_s(self) -> float | None:
        return None if self.duration is None else parse_duration(self.duration)


def parse_spec(data: object) -> PolicySpec:
    """Read a spec from plain data. Raises FieldError, a BadInputError, for what is wrong."""
    return validate(PolicySpec, data, at=("spec",))


def lacks_node_names(spec: PolicySpec) -> bool:
    """Whether it breaks the one rule that holds in a cluster, but not on a single host."""
    return bool(spec.target.pids) and not spec.node_names


def spec_to_json(spec: PolicySpec) -> str:
    """The wire form: compact, and with every field that has a value, its default too."""
    data = _without_empty(spec.model_dump(mode="json"))
    return json.dumps(data, separators=(",", ":"), sort_keys=True)


def spec_from_json(text: str) -> PolicySpec:
    """Read the wire form. Raises BadInputError or ValueError.

    Version 1 of the agent's state, and the operator that goes with it, leave out each field that
    had its default then. Of those defaults, only the depth's is another today.
    """
    spec = parse_spec(json.loads(text))
    if "stack_depth" in spec.sampling.model_fields_set:
        return spec
    sampling = spec.sampling.model_copy(update={"stack_depth": _UNSTATED_STACK_DEPTH})
    return spec.model_copy(update={"sampling": sampling})


def _without_empty(data: object) -> object:
    """An empty list or mapping stands for a field that was left out, and some are refused."""
    if isinstance(data, list):
        return [_without_empty(each) for each in data]
    if isinstance(data, dict):
        pruned = {key: _without_empty(value) for key, value in data.items()}
        return {key: value for key, value in pruned.items() if value not in (None, [], {})}
    return data
