"""Plans for the sampler alone, with no engine around it to name or write anything."""

from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.oncpu.settings import OnCpuSettings
from fleetprof_agent.collectors.plan import Plan, Slot
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.system import host
from fleetprof_agent.targets.resolver import Resolved

ON_CPU, OFF_CPU = ProfileKind.ON_CPU, ProfileKind.OFF_CPU
BLOCKS = OffCpuSettings(10**6)


def slot_for(pid, hz=0, blocks=None, pages=0):
    targets = Resolved(processes=frozenset({(pid, read_stat(pid).start_ticks)}))
    kinds = {OFF_CPU: blocks} if blocks else {ON_CPU: OnCpuSettings(hz)}
    return Slot(kinds, 64, True, 1024, pages, False, False, targets)


def plan_of(**slots):
    return Plan(slots, host.read_limits().cpus, map_entries=1024, ring_bytes=1 << 20)
