"""Plans for the sampler alone, with no engine around it to name or write anything."""

from fleetprof_agent.collectors.plan import BlockSettings, Plan, Slot
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.system import host
from fleetprof_agent.targets.resolver import Resolved

BLOCKS = BlockSettings(10**6, 1, "")


def slot_for(pid, hz=0, blocks=None, pages=0):
    targets = Resolved(processes=frozenset({(pid, read_stat(pid).start_ticks)}))
    return Slot(hz, 64, True, 1024, pages, False, False, targets, blocks=blocks)


def plan_of(**slots):
    return Plan(slots, host.read_limits().cpus, map_entries=1024, ring_bytes=1 << 20)
