"""A spec in words, so that a reader can see whether it says what was meant."""

from collections.abc import Sequence

from fleetprof.api.pod_target import PodTarget
from fleetprof.api.policy import PolicySpec
from fleetprof.api.selector import LabelSelector, Requirement
from fleetprof.base.listing import some

# These words go into conditions, whose size is bounded.
_MAX_NAMED = 3
_MAX_NAME_LENGTH = 120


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
