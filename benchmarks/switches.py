"""What the hook costs a context switch of a process that is no target, and what it is charged."""

import os
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import build_workload
from benchmarks.sampler import bare_sampler, plan_for
from benchmarks.solo import Ground
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.plan import Plan

TOLERANCE = 0.20


class SwitchCost(NamedTuple):
    felt_ns: float
    charged_ns: float


def filtered_switch(turns: int) -> SwitchCost:
    """The hook is on and off in turns of a tenth of a second, since the machine's pace drifts."""
    felt_ns, charged_ns = [], []
    with Ground() as ground, bare_sampler() as sampler:
        sampler.load(ProfileKind.OFF_CPU)
        plan = plan_for(ground, ProfileKind.OFF_CPU, OffCpuSettings(10**6), 64)
        program = build_workload(Path("benchmarks/round_trips.c"), ground.folder)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with ground.running([program], "bystander", max(os.sched_getaffinity(0)), **pipes) as game:
            assert game.stdin and game.stdout
            for _ in range(turns):
                game.stdin.write(b"x")
                off_ns = int(game.stdout.readline())
                sampler.swap(plan)
                game.stdin.write(b"x")
                felt_ns.append((int(game.stdout.readline()) - off_ns) / 2)
                game.stdin.write(b"xxxx")  # It plays on during the read, as a workload does.
                reading = sampler.swap(Plan()).policies["bench"][ProfileKind.OFF_CPU]
                for _ in range(4):
                    game.stdout.readline()
                switches = sum(ledger.ticks for ledger in reading.ledgers.values())
                charged_ns.append(reading.filter_ns / switches)
    return SwitchCost(statistics.median(felt_ns), statistics.median(charged_ns))
