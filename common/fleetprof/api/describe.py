"""A spec in words, so that a reader can see whether it says what was meant."""

from collections.abc import Sequence

from fleetprof.api.pod_target import PodTarget
from fleetprof.api.policy import OffCpu, PolicySpec
from fleetprof.api.rates import nearest_safe_prime, worst_beat
from fleetprof.api.selector import LabelSelector, Requirement
from fleetprof.base.listing import some

# These words go into conditions, whose size is bounded.
_MAX_NAMED = 3
_MAX_NAME_LENGTH = 120

_ACTIONS = {
    "Flag": "past the tax or slowdown, flag it and sample on",
    "Throttle": "past the tax or slowdown, lower the node's rate until it fits",
    "Suspend": "past the tax or slowdown, stop on that node until the spec changes",
}


def describe_target(spec: PolicySpec) -> str:
    """Such as "cgroup /a and PIDs 7, 8, except cgroup /a/b"."""
    target = spec.target
    parts = ["every process"] if target.all else []
    if target.pods:
        parts.append(_pods(target.pods))
    if target.cgroups:
        parts.append(_named("cgroup", target.cgroups))
    if target.pids:
        parts.append(_named("PID", target.pids))
    words = " and ".join(parts)
    excluded = {"namespace": target.exclude.namespaces, "cgroup": target.exclude.cgroups}
    if exceptions := [_named(noun, items) for noun, items in excluded.items() if items]:
        words += f", except {' and '.join(exceptions)}"
    return words


def _pods(pods: PodTarget) -> str:
    """Such as "container server of pods labelled app=checkout in namespace shop"."""
    words = f"pods labelled {_labels(pods.selector)}" if pods.selector else "every pod"
    if pods.containers:
        words = f"{_named('container', pods.containers)} of {words}"
    where = _named("namespace", pods.namespaces) if pods.namespaces else "any namespace"
    if pods.namespace_selector:
        where += f"{', if' if pods.namespaces else ''} labelled {_labels(pods.namespace_selector)}"
    return f"{words} in {where}"


def _labels(selector: LabelSelector) -> str:
    return some(_terms(selector), _MAX_NAMED, " and ", show=_shorten)


def _terms(selector: LabelSelector) -> list[str]:
    terms = [f"{key}={value}" for key, value in selector.match_labels.items()]
    return terms + list(map(_requirement, selector.match_expressions))


def describe_nodes(spec: PolicySpec) -> str:
    """Such as "every node with pool=web"."""
    words = _named("node", spec.node_names) if spec.node_names else "every node"
    if selector := spec.node_selector:
        terms = _terms(selector)
        words += f"{', if' if spec.node_names else ''} labelled {' and '.join(terms)}"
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


def _requirement(requirement: Requirement) -> str:
    key, values = requirement.key, _some(requirement.values)
    return {
        "In": f"{key} in ({values})",
        "NotIn": f"{key} notin ({values})",
        "Exists": key,
        "DoesNotExist": f"!{key}",
    }[requirement.operator]


def _named(noun: str, items: Sequence[object]) -> str:
    return f"{noun}{'s' if len(set(items)) > 1 else ''} {_some(items)}"


def _some(items: Sequence[object]) -> str:
    return some(dict.fromkeys(map(str, items)), _MAX_NAMED, show=_shorten)


def _shorten(name: str) -> str:
    half = _MAX_NAME_LENGTH // 2
    name = name if len(name) <= _MAX_NAME_LENGTH else f"{name[:half]}...{name[-half:]}"
    return name if name.isprintable() else ascii(name)
