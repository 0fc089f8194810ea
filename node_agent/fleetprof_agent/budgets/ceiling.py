"""The node's ceiling on the tax of all policies together.

Timers give way one rung at a time: the one of lowest priority first, and among equals the
costliest. A timer's priority is the highest of its policies', and they all move together, since
moving one alone would open another timer and cost more.

Tenants give way before any cluster policy, the costliest first: they set their own priority, so it
counts for nothing. They leave a timer that they share with cluster policies, rather than ride it.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetprof.api.protocol import Cause
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.budgets.ladder import LOWEST_HZ, rung_at_most
from fleetprof_agent.budgets.raising import HEADROOM_DOWN, HEADROOM_UP, RaiseDelay
from fleetprof_agent.budgets.throttle import Cap
from fleetprof_agent.collectors.usage import Load

Key = tuple[str, ProfileKind]
"""A policy's UID, and one of its kinds."""


class Demand(NamedTuple):
    frequency_hz: int
    """What it would run at, but for the ceiling."""
    priority: int
    load: Load
    is_tenant: bool = False
    has_timer: bool = True
    """A kind that has none is thinned for each policy on its own."""


def sampling_tax(demands: Mapping[Key, Demand], rates_hz: Mapping[Key, int]) -> float:
    """Of the policies in `rates_hz`, with each timer counted once."""
    timers: dict[int, float] = {}
    own = 0.0
    for key, rate_hz in rates_hz.items():
        load = demands[key].load
        timers[rate_hz] = max(timers.get(rate_hz, 0), rate_hz * load.timer_per_hz)
        own += rate_hz * load.own_per_hz
    return own + sum(timers.values())


def rates_within(demands: Mapping[Key, Demand], available: float) -> dict[Key, int]:
    rates_hz = {key: demand.frequency_hz for key, demand in demands.items()}
    timers = defaultdict(list)
    for key, rate_hz in rates_hz.items():
        timers[rate_hz if demands[key].has_timer else key, demands[key].is_tenant].append(key)

    def claim(keys: list[Key]) -> tuple[float, float]:
        cost = sampling_tax(demands, {key: rates_hz[key] for key in keys})
        if demands[keys[0]].is_tenant:
            return -math.inf, -cost
        return max(demands[key].priority for key in keys), -cost

    while sampling_tax(demands, rates_hz) > available:
        movable = [keys for keys in timers.values() if rates_hz[keys[0]] > LOWEST_HZ]
        if not movable:
            break
        keys = min(movable, key=claim)
        rates_hz |= dict.fromkeys(keys, rung_at_most(rates_hz[keys[0]] - 1))
    return rates_hz


@dataclass
class Ceiling:
    max_tax: float
    caps: dict[Key, Cap] = field(default_factory=dict)
    _raise_delay: RaiseDelay = field(default_factory=RaiseDelay)
    _peaks: dict[Key, Load] = field(default_factory=dict)

    def review(self, demands: Mapping[Key, Demand], fixed: float, intervals: float) -> None:
        """`fixed` is the node's overhead, and `intervals` the time since the last review."""
        available = self.max_tax - fixed
        self.caps = {key: cap for key, cap in self.caps.items() if key in demands}
        in_force = {key: self._in_force_hz(key, demand) for key, demand in demands.items()}
        if sampling_tax(demands, in_force) > available:
            self._raise_delay.stepped_down()
            self._set(demands, rates_within(demands, HEADROOM_DOWN * available), available)
            self._peaks = {}
            return
        self._peaks = {
            key: demand.load.peak(self._peaks.get(key, Load())) for key, demand in demands.items()
        }
        if self._raise_delay.may_look_up(intervals):
            at_peak = {key: each._replace(load=self._peaks[key]) for key, each in demands.items()}
            self._peaks = {}
            higher = rates_within(at_peak, HEADROOM_UP * available) if self.caps else in_force
            if higher == in_force or any(higher[key] < in_force[key] for key in demands):
                higher = in_force
            else:
                self._raise_delay.climbed()
            self._set(demands, higher, available)

    def _in_force_hz(self, key: Key, demand: Demand) -> int:
        cap = self.caps.get(key)
        return min(demand.frequency_hz, cap.frequency_hz) if cap else demand.frequency_hz

    def _set(
        self, demands: Mapping[Key, Demand], rates_hz: Mapping[Key, int], available: float
    ) -> None:
        nothing_fits = sampling_tax(demands, rates_hz) > available
        self.caps = {
            key: Cap(rate_hz, Cause.NODE_CEILING, nothing_fits)
            for key, rate_hz in rates_hz.items()
            if rate_hz < demands[key].frequency_hz
        }
