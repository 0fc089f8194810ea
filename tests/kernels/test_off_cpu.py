"""The hook on sched_switch, and the stages that it shares, under a strict verifier.

It drives the sampler alone: naming stacks takes long on an emulated CPU.
"""

import contextlib
import subprocess
import time
from collections import Counter

import pytest

from benchmarks.sampler import bare_sampler
from fleetprof_agent.collectors.plan import Plan
from tests.support.sampling import BLOCKS, OFF_CPU, plan_of, slot_for

pytestmark = pytest.mark.bpf


def span_of(function):
    argv = ["grep", "-m1", "-A1", f" {function}$", "/proc/kallsyms"]
    lines = subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()
    return range(*(int(line.split()[0], 16) for line in lines))


def test_the_off_cpu_programs_load_and_see_a_process_sleep():
    with contextlib.ExitStack() as stack:
        sampler = stack.enter_context(bare_sampler())
        sampler.load(OFF_CPU)
        sleeper = stack.enter_context(
            subprocess.Popen(["sh", "-c", "read go; exec sleep 0.5"], stdin=subprocess.PIPE)
        )
        sampler.swap(plan_of(off=slot_for(sleeper.pid, blocks=BLOCKS)))
        started_ns = time.monotonic_ns()
        sleeper.communicate(b"\n")
        elapsed_ns = time.monotonic_ns() - started_ns
        reading = sampler.swap(Plan()).policies["off"][OFF_CPU]

    assert (
        sampler.runtimes.by_name["cpython"].probe.map_bytes
        and not sampler.runtimes.by_name["cpython"].probe.failure
    )
    asleep = Counter(
        {raw: ns for raw, ns in reading.counts.items() if ("state", "sleeping") in raw.labels}
    )
    ((longest, asleep_ns),) = asleep.most_common(1)
    assert 0.4e9 < asleep_ns < elapsed_ns
    assert any(("state", "runnable") in raw.labels for raw in reading.counts)
    addresses, in_nanosleep = longest.decode(), span_of("do_nanosleep")
    assert addresses.user and any(address in in_nanosleep for address in addresses.kernel)
