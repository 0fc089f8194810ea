"""Capped, and the remedies that a tenant's caps leave open."""

from collections.abc import Sequence

from fleetprof.api.caps import Caps
from fleetprof.api.policy import PolicySpec
from fleetprof.api.reasons import SpecReason
from fleetprof.api.units import parse_percent
from fleetprof.verdict.conditions import Verdict

ASK = "ask the cluster's administrator to"


def capped(changes: Sequence[str], caps: Caps) -> Verdict:
    if not changes:
        return Verdict("False", SpecReason.WITHIN_CAPS, "The spec is within the caps for tenants.")
    words = f"Under the cluster's caps for tenants, {'; '.join(changes)}."
    if any("frequencyHz" in change for change in changes):
        words += f" Tenants share the rates {', '.join(map(str, caps.rates_hz))} Hz."
    return Verdict("True", SpecReason.ABOVE_CAP, words)


def raise_tax_budget(spec: PolicySpec, caps: Caps | None) -> str:
    return _raise("budget.maxCPUTax", spec.budget.max_cpu_tax, caps.max_cpu_tax if caps else None)


def raise_slowdown_budget(spec: PolicySpec, caps: Caps | None) -> str:
    asked = spec.budget.max_target_slowdown
    return _raise("budget.maxTargetSlowdown", asked, caps.max_target_slowdown if caps else None)


def make_room_on_node(caps: Caps | None) -> str:
    if caps is None:
        return "raise the agent's --max-node-tax, or put this priority above another policy's"
    return f"{ASK} raise the node's ceiling"


def raise_cap(field: str, cap: object) -> str:
    return f"{ASK} raise the cap of {cap} on {field}"


def _raise(field: str, granted: str, cap: str | None) -> str:
    if cap is None:
        return f"raise {field}"
    if parse_percent(granted) < parse_percent(cap):
        return f"raise {field}, up to the cap of {cap}"
    return raise_cap(field, cap)
