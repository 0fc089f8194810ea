"""The kinds of profile that this agent can take."""

from typing import Any

from fleetprof.api.policy import PolicySpec
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.collectors.collector import Collector
from fleetprof_agent.collectors.offcpu.collector import OffCpuCollector
from fleetprof_agent.collectors.oncpu.collector import OnCpuCollector

_ALL: tuple[type[Collector[Any]], ...] = (
    OnCpuCollector,
    OffCpuCollector,
)
COLLECTORS = {each.kind: each for each in _ALL}


def collectors_for(spec: PolicySpec) -> dict[ProfileKind, type[Collector[Any]]]:
    return {kind: each for kind, each in COLLECTORS.items() if kind in spec.profiles}
