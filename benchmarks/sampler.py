"""The sampler alone, for figures that change faster than an agent reports."""

import contextlib
import os
from collections.abc import Iterator

from benchmarks.bench import require_cgroup_mount
from benchmarks.solo import Ground
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.collectors.plan import Plan, Settings, Slot
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.targets.resolver import Resolved
from fleetprof_agent.worker.scheduler import JobScheduler

_STACKS = 16384


@contextlib.contextmanager
def bare_sampler(pace: Pace | None = None) -> Iterator[Sampler]:
    with contextlib.closing(JobScheduler(BinaryCache(), pace)) as scheduler:
        meter = Meter(lambda: (0, 0))
        sampler = Sampler(scheduler, Runtimes(scheduler, meter), meter, lambda _fd: None, 64 << 20)
        with contextlib.closing(sampler):
            yield sampler


def plan_for(
    ground: Ground,
    kind: ProfileKind,
    settings: Settings,
    depth: int,
    unwind: str = "FramePointer",
) -> Plan:
    """One policy, `bench`, for the cgroup `target`."""
    folder = f"{require_cgroup_mount()}{ground.root}"
    targets = Resolved(cgroups=frozenset({os.stat(f"{folder}/target").st_ino}))
    slots = {
        "bench": Slot({kind: settings}, depth, True, _STACKS, 0, False, False, targets, unwind)
    }
    return Plan(slots, host.read_limits().cpus, os.stat(folder).st_ino, _STACKS, 2 << 20)
