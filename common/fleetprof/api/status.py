"""What the operator writes: a policy's status, and each node's ProfilingNode.

The CRDs are generated from these models, so run `python -m tools.generate` after a change.
A figure that was not measured is None, and is left out of the object.
"""

from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, ValidationError
from pydantic.alias_generators import to_camel

MAX_STATUS_NODES = 20


def format_time(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


Time = Annotated[datetime, PlainSerializer(format_time, when_used="json")]


class StatusModel(BaseModel):
    # Unknown fields are ignored: another release may have written them.
    model_config = ConfigDict(
        frozen=True, alias_generator=to_camel, validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def read(cls, data: object) -> Self:
        """Anyone with the permission may have written it. What can't be read counts as empty."""
        try:
            return cls.model_validate(data or {})
        except ValidationError:
            return cls()

    def to_api(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


class Condition(StatusModel):
    type: str = Field(description="What is judged, such as Ready, OverBudget or SamplesDropped.")
    status: Literal["True", "False", "Unknown"] = Field(
        description="The verdict: True, False, or Unknown without a recent measurement."
    )
    reason: str = Field(description="The cause, as one CamelCase word.")
    message: str = Field(description="The figures behind the verdict, and what to do about it.")
    observed_generation: int = Field(description="The generation of the spec that was judged.")
    last_transition_time: Time = Field(description="When the status last changed.")


Conditions = Annotated[
    tuple[Condition, ...],
    Field(
        json_schema_extra={"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]}
    ),
]


class Microcores(StatusModel):
    interrupt: int = Field(description="Timer interrupts: ticks times the calibrated cost of one.")
    bpf: int = Field(description="Time that the BPF programs measured of themselves.")
    agent: int = Field(description="CPU time of the agent and its children.")
    preparation: int = Field(description="The part of agent that is work done once, spread out.")


class Dropped(StatusModel):
    map_full: int = Field(default=0, description="maxStacks was reached, or the map was full.")
    buffer_full: int = Field(default=0, description="A buffer for stacks or samples was full.")
    missed: int = Field(
        default=0, description="The kernel withheld the tick, or left it unfinished."
    )
    unwritten: int = Field(default=0, description="The node's disk refused their profile.")


class Samples(StatusModel):
    ticks: int = Field(description="Timer ticks on busy CPUs: filtered + recorded + dropped.")
    filtered: int = Field(description="Ticks that fell on something other than the target.")
    recorded: int = Field(description="Samples that are in the profile.")
    truncated: int = Field(description="Recorded samples that were cut at stackDepth.")
    incomplete: int = Field(description="Recorded samples whose unwinding stopped early.")
    dropped: Dropped = Field(description="Samples that were lost, by cause.")


class OffCpu(StatusModel):
    one_in: int = Field(description="One block in this many is looked at: 1, unless throttled.")
    blocks: int = Field(
        description="Times a thread left a CPU: filtered + short + thinned + recorded + dropped."
    )
    filtered: int = Field(description="Blocks of something other than the target.")
    short: int = Field(description="Blocks that ended before offCPU.minBlock.")
    thinned: int = Field(
        description="Blocks that throttling passed over. Weights make up for them."
    )
    recorded: int = Field(description="Blocks that are in the profile.")
    dropped: Dropped = Field(description="Blocks that were lost, by cause.")


class Culprit(StatusModel):
    binary: str = Field(description="Its path in the container; for JIT code, the process's name.")
    reason: str = Field(description="What it lacks, as one CamelCase word.")
    share: str = Field(description="The share of samples that it cuts short or leaves unnamed.")
    message: str = Field(description="The cause and its remedy.")


class Quality(StatusModel):
    complete: str = Field(description="The share of stacks that reach their thread's entry point.")
    named: str = Field(description="The share of frames that have a name.")
    stopped: dict[str, int] = Field(
        default={}, description="Incomplete samples, by why their unwinding stopped."
    )
    culprits: tuple[Culprit, ...] = Field(default=(), description="The binaries most to blame.")


class Figures(StatusModel):
    """One policy on one node."""

    frequency_hz: int | None = Field(
        default=None, description="The sampling rate in force, after any throttling."
    )
    stack_depth: int | None = Field(default=None, description="The stack depth in force.")
    targets: int | None = Field(
        default=None, description="The target's pods, cgroups and processes that exist."
    )
    cpu_tax: str | None = Field(
        default=None, description="What the policy costs, as a share of the node's CPU capacity."
    )
    target_slowdown: str | None = Field(
        default=None,
        description="What sampling takes from the targets' threads, as a share of their CPU time.",
    )
    microcores: Microcores | None = Field(
        default=None, description="The parts of the tax, in millionths of a CPU."
    )
    drop_rate: str | None = Field(default=None, description="dropped / (recorded + dropped).")
    samples: Samples | None = Field(
        default=None, description="What became of every tick in the last six intervals."
    )
    off_cpu: OffCpu | None = Field(
        default=None, alias="offCPU", description="Likewise for every block, with OffCPU."
    )
    quality: Quality | None = Field(
        default=None, description="How whole and well named the stacks of those intervals are."
    )
    conditions: Conditions = Field(default=(), description="The verdicts on this node.")


class NodeEntry(Figures):
    name: str = Field(description="The node's name.")


class Summary(StatusModel):
    matched_nodes: int = Field(default=0, description="Selected nodes that should run an agent.")
    profiling_nodes: int = Field(default=0, description="Matched nodes that are sampling.")
    frequency_hz: int | None = Field(
        default=None,
        description="The lowest rate in force on any node, after throttling; 0 where a budget has "
        "suspended it.",
    )
    unmeasured_nodes: int = Field(default=0, description="Nodes without a recent measurement.")
    over_budget_nodes: int = Field(
        default=0, description="Nodes over budget.maxCPUTax or budget.maxTargetSlowdown."
    )
    throttled_nodes: int = Field(
        default=0, description="Nodes that run below the spec, or not at all, to hold a budget."
    )
    dropping_nodes: int = Field(default=0, description="Nodes over budget.maxDropRate.")
    targets: int = Field(default=0, description="Pods, cgroups and processes found, on all nodes.")
    worst_cpu_tax: str | None = Field(
        default=None, alias="worstCPUTax", description="The highest tax on any node."
    )
    worst_drop_rate: str | None = Field(
        default=None, description="The highest drop rate on any node."
    )


class LastBreach(StatusModel):
    time: Time = Field(description="When an interval ended over the budget.")
    node: str = Field(description="The node's name.")
    reason: str = Field(description="The budget: CPUTax, TargetSlowdown or DropRate.")
    message: str = Field(description="The figure, the rate and the budget at the time.")


class Granted(StatusModel):
    frequency_hz: int = Field(description="The sampling rate, before any throttling.")
    stack_depth: int = Field(description="The user frames kept.")
    interval: str = Field(description="How often the agent reads the counts.")
    max_cpu_tax: str = Field(alias="maxCPUTax", description="The budget for the tax.")
    max_target_slowdown: str = Field(description="The budget for the target slowdown.")
    action: str = Field(description="What a node does past either budget.")


class PolicyStatus(StatusModel):
    observed_generation: int = Field(
        default=-1, description="The generation that this status is about; -1 before the first."
    )
    conditions: Conditions = Field(default=(), description="The verdicts across all nodes.")
    measured_at: Time | None = Field(
        default=None,
        description="When the figures were last judged. Older than ten minutes, they are unknown.",
    )
    expires_at: Time | None = Field(default=None, description="When spec.duration runs out.")
    last_breach: LastBreach | None = Field(
        default=None,
        description="The latest breach of a budget on any node. Kept after it is over, "
        "and across edits.",
    )
    granted: Granted | None = Field(
        default=None,
        description="The main settings under the cluster's caps for tenants. Verdicts use these.",
    )
    summary: Summary | None = Field(default=None, description="Counts and worst figures.")
    nodes: tuple[NodeEntry, ...] = Field(
        default=(),
        description=f"The worst {MAX_STATUS_NODES} nodes. Every node is in its ProfilingNode.",
    )


class CpuDrops(Dropped):
    cpu: int = Field(description="The CPU's number.")


class PolicyEntry(Figures):
    name: str = Field(description="The policy's name.")
    namespace: str | None = Field(
        default=None, description="A PodProfilingPolicy's namespace. Absent for a ProfilingPolicy."
    )
    generation: int = Field(description="The generation of the policy that the node is to run.")
    state: str = Field(
        description="Starting, Failed, Profiling, NoTargets, Suspended, BudgetSuspended or "
        "Expired; Unknown without an agent."
    )
    drops_by_cpu: tuple[CpuDrops, ...] = Field(
        default=(), alias="dropsByCPU", description="Drops on each CPU that had any; the worst 64."
    )


class Problem(StatusModel):
    reason: str = Field(description="The cause, as one CamelCase word.")
    message: str = Field(description="The cause and its remedy.")


class ProfilingNodeStatus(StatusModel):
    agent_connected: bool | None = Field(
        default=None, description="Whether the node's agent has a stream open to the operator."
    )
    agent_version: str | None = Field(default=None, description="The agent's release.")
    kernel: str | None = Field(default=None, description="The kernel's release.")
    architecture: str | None = Field(default=None, description="The CPU architecture.")
    online_cpus: int | None = Field(
        default=None, alias="onlineCPUs", description="The CPUs that the tax is a share of."
    )
    features: tuple[str, ...] = Field(default=(), description="What works here, such as BTF.")
    problems: tuple[Problem, ...] = Field(default=(), description="What does not work here.")
    tick_cost_ns: int | None = Field(
        default=None, description="The calibrated cost of one timer interrupt, in nanoseconds."
    )
    timers: int | None = Field(
        default=None, description="Open timers: one for each distinct rate and online CPU."
    )
    map_bytes: int | None = Field(default=None, description="Memory held by BPF maps.")
    measured_at: Time | None = Field(
        default=None,
        description="When the figures were last judged. Older than ten minutes, they are unknown.",
    )
    cpu_tax: str | None = Field(
        default=None,
        description="All that profiling cost the node in the last minute, as a share of its CPU "
        "capacity: every timer once, and all of the agent's CPU time.",
    )
    max_cpu_tax: str | None = Field(
        default=None,
        alias="maxCPUTax",
        description="The ceiling on cpuTax: the agent's --max-node-tax. Past it, policies are "
        "throttled, the lowest priority first.",
    )
    microcores: Microcores | None = Field(
        default=None, description="The parts of the total tax, in millionths of a CPU."
    )
    policies: tuple[PolicyEntry, ...] = Field(default=(), description="Each policy on this node.")
