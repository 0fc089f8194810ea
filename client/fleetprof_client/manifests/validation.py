"""Checks policy files together, and says in words what each policy would do."""

from dataclasses import dataclass

from fleetprof.api.caps import Caps
from fleetprof.api.describe import describe_nodes, describe_target
from fleetprof.api.policy import OffCpu, PolicySpec
from fleetprof.api.rates import nearest_safe_prime, worst_beat
from fleetprof.errors import BadInputError
from fleetprof_client.manifests.policy_file import (
    SOME_NAMESPACE,
    Policy,
    check_names_differ,
    read_policy_file,
)
from fleetprof_client.manifests.standalone import check_runs_alone

_ACTIONS = {
    "Flag": "past the tax or slowdown, flag it and sample on",
    "Throttle": "past the tax or slowdown, lower the node's rate until it fits",
    "Suspend": "past the tax or slowdown, stop on that node until the spec changes",
}


@dataclass(frozen=True)
class CheckedFile:
    path: str
    policies: tuple[Policy, ...] = ()
    notices: tuple[str, ...] = ()
    error: str | None = None


def check_files(paths: list[str], for_record: bool) -> list[CheckedFile]:
    results: list[CheckedFile] = []
    accepted: list[Policy] = []
    for path in paths:
        # Some files of a folder of manifests hold no policy, but checking none is no success.
        last_chance = path == paths[-1] and not accepted and not any(r.error for r in results)
        try:
            file = read_policy_file(path, for_cluster=not for_record, may_be_empty=not last_chance)
            if for_record:
                check_runs_alone(file.policies)
            check_names_differ([*accepted, *file.policies])
        except BadInputError as error:
            results.append(CheckedFile(path, error=str(error)))
        else:
            accepted += file.policies
            results.append(CheckedFile(path, file.policies, file.notices))
    return results


def describe_policy(policy: Policy, for_record: bool) -> dict[str, str]:
    words = describe_spec(policy.spec)
    if policy.tenant_spec is not None:
        if not policy.namespace:
            own = words["target"].removesuffix(f"namespace {SOME_NAMESPACE}")
            words["target"] = f"{own}its own namespace"
        words["priority"] = f"{policy.spec.priority}; at a node's ceiling, tenants give way first"
        words["caps"] = "the cluster's caps for tenants apply; its Capped condition will say how"
        # The most generous caps that a cluster can set leave only what none allows.
        if changes := Caps.widest().apply(policy.spec).changes:
            words["caps"] += f". In any cluster, {'; '.join(changes)}"
    if for_record:
        words["nodes"] = "this host; node selection is ignored"
        if not policy.spec.duration and not policy.spec.suspend:
            words["runs"] = "until the recording ends"
    return words


def describe_spec(spec: PolicySpec) -> dict[str, str]:
    """Every setting, defaults included, under a heading each."""
    sampling, collection, budget = spec.sampling, spec.collection, spec.budget
    runs = f"for {spec.duration}" if spec.duration else "until it is deleted"
    how = f"aggregated, every {collection.interval}, up to {collection.max_stacks} distinct stacks"
    if collection.mode == "Stream":
        how = f"streamed, every {collection.interval}, {collection.buffer_pages}-page buffers"
    rate = f"{sampling.frequency_hz} Hz, " if spec.takes_on_cpu else ""
    words = {
        "target": describe_target(spec),
        "nodes": describe_nodes(spec),
        "sampling": f"{rate}up to {sampling.stack_depth} user frames, "
        f"{'with' if sampling.kernel_stacks else 'without'} kernel stacks",
        "collection": f"{how}, {'more if needed' if collection.auto_grow else 'never more'}",
        "budget": f"a tax of {budget.max_cpu_tax}, a slowdown of {budget.max_target_slowdown}, "
        f"a drop rate of {budget.max_drop_rate}",
        "action": _ACTIONS[budget.action],
        "priority": f"{spec.priority}; at a node's ceiling, the lowest is throttled first",
        "runs": f"not while suspend is true; then {runs}" if spec.suspend else runs,
    }
    if not spec.export:
        words["export"] = "never; its profiles stay on the nodes"
    if spec.takes_off_cpu:
        words["off-CPU"] = (
            f"blocks of {spec.off_cpu.min_block} or more"
            f"{'' if spec.takes_on_cpu else ', and no on-CPU samples'}; "
            "every context switch on the node has a cost"
        )
    elif spec.off_cpu != OffCpu():
        words["off-CPU"] = "none: offCPU has no effect until profiles has OffCPU"
    if spec.takes_on_cpu and (beat := worst_beat(sampling.frequency_hz)):
        words["warning"] = (
            f"{sampling.frequency_hz} Hz keeps step with {beat.timer_hz} Hz timers; "
            f"{nearest_safe_prime(sampling.frequency_hz)} Hz does not"
        )
    return words
