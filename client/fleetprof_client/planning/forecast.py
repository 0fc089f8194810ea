"""The whole answer of `fleetprof plan`: each policy beside its budget, and the node's total."""

from collections.abc import Mapping
from dataclasses import dataclass

from fleetprof.api.policy import PolicySpec
from fleetprof.verdict.fitting import MARGIN
from fleetprof_client.planning import memory, model
from fleetprof_client.planning.costs import Costs
from fleetprof_client.planning.model import Fleet, Load, Tax, Traffic


@dataclass(frozen=True)
class PolicyForecast:
    """What it would cost alone, as the agent charges it."""

    name: str
    spec: PolicySpec
    load: Load
    traffic: Traffic
    tax: Tax
    worst_tax: float
    slowdown: float
    highest_hz: int | None
    """The highest prime within both budgets and the node's ceiling."""
    advised_hz: int | None
    """The same, with a margin for the forecast's error."""
    stacks_per_interval: float
    max_stacks: int

    @property
    def over_budget(self) -> bool:
        budget = self.spec.budget
        return (
            self.tax.total > budget.max_cpu_tax_share
            or self.slowdown > budget.max_target_slowdown_share
        )

    @property
    def drops(self) -> bool:
        return not self.load.streams and self.stacks_per_interval > self.max_stacks


@dataclass(frozen=True)
class Forecast:
    fleet: Fleet
    costs: Costs
    policies: tuple[PolicyForecast, ...]
    traffic: Traffic
    tax: Tax
    wanted_map_bytes: int

    @property
    def map_bytes(self) -> int:
        return min(self.wanted_map_bytes, memory.CEILING_BYTES)

    @property
    def unwinder(self) -> model.Unwinder:
        """The dearest that any policy uses."""
        return "Dwarf" if any(each.load.by_table for each in self.policies) else "FramePointer"

    @property
    def timers(self) -> int:
        """On each CPU."""
        return len({policy.load.hz for policy in self.policies})

    @property
    def over_ceiling(self) -> bool:
        return self.tax.total > model.NODE_CEILING


def forecast(specs: Mapping[str, PolicySpec], fleet: Fleet, costs: Costs) -> Forecast:
    """There must be at least one policy. Each is taken to run on every node."""
    policies = tuple(_policy(name, spec, fleet, costs) for name, spec in specs.items())
    loads = [policy.load for policy in policies]
    return Forecast(
        fleet,
        costs,
        policies,
        model.traffic(loads, fleet, costs),
        model.node_tax(loads, fleet, costs),
        memory.wanted_bytes([(each.spec, each.max_stacks) for each in policies], fleet.cores),
    )


def _policy(name: str, spec: PolicySpec, fleet: Fleet, costs: Costs) -> PolicyForecast:
    load = Load.of(spec, fleet)

    def fits(hz: int, margin: float = 1) -> bool:
        at_rate, budget = load._replace(hz=hz), spec.budget
        return (
            margin * model.tax([at_rate], fleet, costs).total <= budget.max_cpu_tax_share
            and margin * model.node_tax([at_rate], fleet, costs).total <= model.NODE_CEILING
            and margin * model.slowdown(at_rate, costs) <= budget.max_target_slowdown_share
        )

    stacks = model.stacks_per_interval(load, fleet)
    return PolicyForecast(
        name,
        spec,
        load,
        model.traffic([load], fleet, costs),
        model.tax([load], fleet, costs),
        model.worst_tax(load, fleet, costs),
        model.slowdown(load, costs),
        model.highest_prime(fits),
        model.highest_prime(lambda hz: fits(hz, MARGIN)),
        stacks,
        memory.held_stacks(spec, stacks),
    )
