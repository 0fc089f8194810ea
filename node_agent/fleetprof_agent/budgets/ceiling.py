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
from fleetprof_agent.budgets.ladder import LOWEST_HZ, rung_at_most
from fleetprof_agent.budgets.load import Load
from fleetprof_agent.budgets.raising import HEADROOM_DOWN, HEADROOM_UP, RaiseDelay
from fleetprof_agent.budgets.throttle import Cap


class Demand(NamedTuple):
    frequency_hz: int
    """What it would run at, but for the ceiling."""
    priority: int
    load: Load
    is_tenant: bool = False
    has_timer: bool = True
    """False for a policy's blocks, which are thinned on their own."""


def sampling_tax(demands: Mapping[str, Demand], rates_hz: Mapping[str, int]) -> float:
    """Of the policies in `rates_hz`, with each timer counted once."""
    timers: dict[int, float] = {}
    own = 0.0
    for uid, rate_hz in rates_hz.items():
        load = demands[uid].load
        timers[rate_hz] = max(timers.get(rate_hz, 0), rate_hz * load.timer_per_hz)
        own += rate_hz * load.own_per_hz
    return own + sum(timers.values())


def rates_within(demands: Mapping[str, Demand], room: float) -> dict[str, int]:
    rates_hz = {uid: demand.frequency_hz for uid, demand in demands.items()}
    timers = defaultdict(list)
    for uid, rate_hz in rates_hz.items():
        timers[rate_hz if demands[uid].has_timer else uid, demands[uid].is_tenant].append(uid)

    def claim(uids: list[str]) -> tuple[float, float]:
        cost = sampling_tax(demands, {uid: rates_hz[uid] for uid in uids})
        if demands[uids[0]].is_tenant:
            return -math.inf, -cost
        return max(demands[uid].priority for uid in uids), -cost

    while sampling_tax(demands, rates_hz) > room:
        movable = [uids for uids in timers.values() if rates_hz[uids[0]] > LOWEST_HZ]
        if not movable:
            break
        uids = min(movable, key=claim)
        rates_hz |= dict.fromkeys(uids, rung_at_most(rates_hz[uids[0]] - 1))
    return rates_hz


@dataclass
class Ceiling:
    max_tax: float
    caps: dict[str, Cap] = field(default_factory=dict)
    _patience: RaiseDelay = field(default_factory=RaiseDelay)
    _peaks: dict[str, Load] = field(default_factory=dict)

    def review(self, demands: Mapping[str, Demand], fixed: float, intervals: float) -> None:
        """`fixed` is the node's overhead, and `intervals` the time since the last review."""
        room = self.max_tax - fixed
        self.caps = {uid: cap for uid, cap in self.caps.items() if uid in demands}
        in_force = {uid: self._in_force_hz(uid, demand) for uid, demand in demands.items()}
        if sampling_tax(demands, in_force) > room:
            self._patience.stepped_down()
            self._set(demands, rates_within(demands, HEADROOM_DOWN * room), room)
            self._peaks = {}
            return
        self._peaks = {
            uid: demand.load.peak(self._peaks.get(uid, Load())) for uid, demand in demands.items()
        }
        if self._patience.may_look_up(intervals):
            at_peak = {uid: each._replace(load=self._peaks[uid]) for uid, each in demands.items()}
            self._peaks = {}
            higher = rates_within(at_peak, HEADROOM_UP * room) if self.caps else in_force
            if higher == in_force or any(higher[uid] < in_force[uid] for uid in demands):
                higher = in_force
            else:
                self._patience.climbed()
            self._set(demands, higher, room)

    def _in_force_hz(self, uid: str, demand: Demand) -> int:
        cap = self.caps.get(uid)
        return min(demand.frequency_hz, cap.frequency_hz) if cap else demand.frequency_hz

    def _set(self, demands: Mapping[str, Demand], rates_hz: Mapping[str, int], room: float) -> None:
        nothing_fits = sampling_tax(demands, rates_hz) > room
        self.caps = {
            uid: Cap(rate_hz, Cause.NODE_CEILING, nothing_fits)
            for uid, rate_hz in rates_hz.items()
            if rate_hz < demands[uid].frequency_hz
        }
