"""Which nodes the agent's DaemonSet runs on, judged as the DaemonSet controller judges it."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

_Term = Mapping[str, Any]


class Fit(Enum):
    RUNS = auto()
    STAYS = auto()
    """A NoSchedule taint keeps a new agent off the node, but one that is there stays."""
    NEVER = auto()


class Taint(NamedTuple):
    key: str
    value: str
    effect: str


def _exists(name: str, effect: str) -> _Term:
    return {"key": f"node.kubernetes.io/{name}", "operator": "Exists", "effect": effect}


# The controller gives these to every pod of a DaemonSet.
_ALWAYS_TOLERATED = (
    *(_exists(name, "NoExecute") for name in ("not-ready", "unreachable")),
    *(_exists(f"{name}-pressure", "NoSchedule") for name in ("disk", "memory", "pid")),
    _exists("unschedulable", "NoSchedule"),
)


@dataclass(frozen=True)
class Placement:
    node_name: str
    node_selector: Mapping[str, str]
    terms: Sequence[_Term] | None
    """Of the required node affinity, of which one must hold. None without one."""
    tolerations: Sequence[_Term]

    @classmethod
    def of(cls, daemon_set: Mapping[str, Any]) -> "Placement":
        pod = daemon_set["spec"]["template"]["spec"]
        affinity = (pod.get("affinity") or {}).get("nodeAffinity") or {}
        required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution")
        tolerations = [*(pod.get("tolerations") or ()), *_ALWAYS_TOLERATED]
        if pod.get("hostNetwork"):
            tolerations.append(_exists("network-unavailable", "NoSchedule"))
        return cls(
            pod.get("nodeName") or "",
            pod.get("nodeSelector") or {},
            None if required is None else required.get("nodeSelectorTerms") or (),
            tolerations,
        )

    def fit(self, name: str, labels: Mapping[str, str], taints: Sequence[Taint]) -> Fit:
        selected = (
            self.node_name in ("", name)
            and all(labels.get(key) == value for key, value in self.node_selector.items())
            and (self.terms is None or any(_holds(term, name, labels) for term in self.terms))
        )
        effects = {
            taint.effect
            for taint in taints
            if not any(_tolerates(toleration, taint) for toleration in self.tolerations)
        }
        if not selected or "NoExecute" in effects:
            return Fit.NEVER
        return Fit.STAYS if "NoSchedule" in effects else Fit.RUNS


def _holds(term: _Term, name: str, labels: Mapping[str, str]) -> bool:
    """An empty term selects no node."""
    verdicts = [_meets(each, labels) for each in term.get("matchExpressions") or ()]
    verdicts += [_meets(each, {"metadata.name": name}) for each in term.get("matchFields") or ()]
    return bool(verdicts) and all(verdicts)


def _meets(requirement: _Term, labels: Mapping[str, str]) -> bool:
    found = labels.get(requirement["key"])
    values: Sequence[str] = requirement.get("values") or []
    operator: str = requirement["operator"]
    match operator:
        case "In" | "NotIn":
            return (found in values) == (operator == "In")
        case "Exists" | "DoesNotExist":
            return (found is not None) == (operator == "Exists")
    return len(values) == 1 and _compares(found or "", operator, values[0])


def _tolerates(toleration: _Term, taint: Taint) -> bool:
    for field, wanted in (("key", taint.key), ("effect", taint.effect)):
        if toleration.get(field) and toleration[field] != wanted:
            return False
    value: str = toleration.get("value") or ""
    match operator := toleration.get("operator") or "Equal":
        case "Equal":
            return value == taint.value
        case "Exists":
            return True
    return _compares(taint.value, operator, value)


def _compares(found: str, operator: str, bound: str) -> bool:
    with contextlib.suppress(ValueError):
        return {"Gt": int(found) > int(bound), "Lt": int(found) < int(bound)}.get(operator, False)
    return False
