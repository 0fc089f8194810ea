"""What a sample costs that is kept and finished later, beside one whose tables are in the kernel.

Nearly every sample of the workload is a new stack, so that none is spared by being like another.
"""

import math
import time
from collections.abc import Collection, Iterator
from typing import NamedTuple

from benchmarks.bench import Row
from benchmarks.programs import compile_c
from benchmarks.sampler import bare_sampler, plan_for
from benchmarks.solo import Ground
from benchmarks.whole.captures import HZ, new_folder
from fleetprof.api.policy import DEFAULT_STACK_DEPTH
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.collectors.oncpu.settings import OnCpuSettings
from fleetprof_agent.collectors.plan import Plan
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.system.pacing import Pace
from tools.waiting import wait_for

_SECONDS, _DRAIN_EVERY_S = 2.0, 0.05


class _Gate(Pace):
    """No table is built until it opens."""

    is_open = False

    def next_start(self, policies: Collection[str] = (), reserve_s: float = 0.0) -> float:
        return -math.inf if self.is_open else time.monotonic() + _DRAIN_EVERY_S


class _Stretch(NamedTuple):
    samples: int
    bpf_ns: int
    agent_ns: int
    kept_bytes: int


def run(ground: Ground) -> Iterator[Row]:
    program = compile_c("shapes.c", new_folder(ground) / "shapes", "-fno-optimize-sibling-calls")
    plan = plan_for(ground, ProfileKind.ON_CPU, OnCpuSettings(HZ), DEFAULT_STACK_DEPTH, "Auto")
    gate = _Gate()
    with bare_sampler(gate) as sampler, ground.running([program, "many", 24], "target"):
        _sample(sampler, plan, _SECONDS / 10)  # The first kept stack loads a program.
        time.sleep(_SECONDS / 2)
        kept = _sample(sampler, plan, _SECONDS)
        started_ns, gate.is_open = time.process_time_ns(), True
        wait_for(lambda: sampler.finisher.is_idle, 120, "the kept stacks to be finished")
        kept = kept._replace(agent_ns=kept.agent_ns + time.process_time_ns() - started_ns)
        _sample(sampler, plan, _SECONDS)
        warm = _sample(sampler, plan, _SECONDS)
        held_bytes = sampler.finisher.room.bytes
    for what, kept_ns, warm_ns in (
        ("a kept sample's time in BPF", kept.bpf_ns, warm.bpf_ns),
        ("the agent's time to read and finish it", kept.agent_ns, warm.agent_ns),
    ):
        kept_us, warm_us = kept_ns / kept.samples / 1e3, warm_ns / warm.samples / 1e3
        figure = (
            f"{kept_us / warm_us:.1f} times a warm one's: {kept_us:.1f} µs against {warm_us:.1f}"
        )
        yield Row(what, figure)
    yield Row(
        "stack bytes that leave the kernel",
        f"{kept.kept_bytes // kept.samples:,} for a kept sample; in a steady state "
        f"{warm.kept_bytes:,} for {warm.samples:,} samples, and {held_bytes:,} held",
        "none in a steady state",
        kept.kept_bytes > 0 and not warm.kept_bytes and not held_bytes,
    )


def _sample(sampler: Sampler, plan: Plan, seconds: float) -> _Stretch:
    """It ends with the timers off, and the tables still in the kernel."""
    sampler.swap(plan)
    ring = sampler._kept._ring
    started_ns, position = time.process_time_ns(), ring.positions()[1]
    for _ in range(round(seconds / _DRAIN_EVERY_S)):
        time.sleep(_DRAIN_EVERY_S)
        sampler.drain()
    reading = sampler.swap(plan).policies["bench"][ProfileKind.ON_CPU]
    return _Stretch(
        sum(reading.counts.values()),
        reading.sample_ns,
        time.process_time_ns() - started_ns,
        ring.positions()[1] - position,
    )
