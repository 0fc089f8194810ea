"""The most that a tenant's policy may ask for, and what one that asks for more runs with."""

from dataclasses import dataclass
from typing import NamedTuple

from fleetprof.api.policy import (
    DEFAULT_STACK_DEPTH,
    MAX_FREQUENCY_HZ,
    MAX_STACK_DEPTH,
    MAX_STACKS,
    PROFILE_KINDS,
    PolicySpec,
)
from fleetprof.api.units import parse_duration, parse_percent

MAX_TENANT_POLICIES = 200
"""In all namespaces. Each is sent to every node that it selects, and is in every report."""


class Capped(NamedTuple):
    spec: PolicySpec
    changes: tuple[str, ...]
    """One phrase for each field that does not run as it was written."""


@dataclass(frozen=True)
class Caps:
    rates_hz: tuple[int, ...] = (19, 49, 97)
    max_depth: int = DEFAULT_STACK_DEPTH
    max_cpu_tax: str = "1%"
    max_target_slowdown: str = "5%"
    max_policies: int = 5
    """That run, in each namespace."""
    profiles: tuple[str, ...] = ("OnCPU",)
    min_interval: str = "5s"
    max_stacks: int = 16384

    @classmethod
    def widest(cls) -> "Caps":
        rates_hz = tuple(range(1, MAX_FREQUENCY_HZ + 1))
        kinds = PROFILE_KINDS
        return cls(
            rates_hz, MAX_STACK_DEPTH, "100%", "100%", MAX_TENANT_POLICIES, kinds, "1s", MAX_STACKS
        )

    def rate_up_to(self, limit_hz: float) -> int | None:
        return max((rate for rate in self.rates_hz if rate <= limit_hz), default=None)

    def apply(self, spec: PolicySpec) -> Capped:
        sampling, collection, budget = spec.sampling, spec.collection, spec.budget
        changes: list[str] = []

        def cap(field: str, asked: object, granted: object) -> object:
            if granted != asked:
                changes.append(f"{field} is {_written(granted)}, not {_written(asked)}")
            return granted

        # A rate below the list goes up: a timer of its own would cost the neighbours more than
        # sharing the slowest one does, and the policy's budget holds either way.
        rate_hz = self.rate_up_to(sampling.frequency_hz) or min(self.rates_hz)
        depth = min(sampling.stack_depth, self.max_depth)
        interval = max(collection.interval, self.min_interval, key=parse_duration)
        stacks = min(collection.max_stacks, self.max_stacks)
        tax = min(budget.max_cpu_tax, self.max_cpu_tax, key=parse_percent)
        slowdown = min(budget.max_target_slowdown, self.max_target_slowdown, key=parse_percent)
        action = "Throttle" if budget.action == "Flag" else budget.action
        profiles = tuple(kind for kind in spec.profiles if kind in self.profiles)
        granted = {
            "profiles": cap("profiles", spec.profiles, profiles),
            "sampling": sampling.model_copy(
                update={
                    "frequency_hz": cap("sampling.frequencyHz", sampling.frequency_hz, rate_hz),
                    "stack_depth": cap("sampling.stackDepth", sampling.stack_depth, depth),
                    "kernel_stacks": cap("sampling.kernelStacks", sampling.kernel_stacks, False),
                }
            ),
            # Stream's buffers and growth would both come out of the node's shared map memory.
            "collection": collection.model_copy(
                update={
                    "mode": cap("collection.mode", collection.mode, "Aggregate"),
                    "interval": cap("collection.interval", collection.interval, interval),
                    "max_stacks": cap("collection.maxStacks", collection.max_stacks, stacks),
                    "auto_grow": cap("collection.autoGrow", collection.auto_grow, False),
                }
            ),
            "budget": budget.model_copy(
                update={
                    "max_cpu_tax": cap("budget.maxCPUTax", budget.max_cpu_tax, tax),
                    "max_target_slowdown": cap(
                        "budget.maxTargetSlowdown", budget.max_target_slowdown, slowdown
                    ),
                    "action": cap("budget.action", budget.action, action),
                }
            ),
            "priority": cap("priority", spec.priority, min(spec.priority, 0)),
        }
        return Capped(spec.model_copy(update=granted), tuple(changes))


def _written(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(value)}]"
    return str(value).lower() if isinstance(value, bool) else str(value)
