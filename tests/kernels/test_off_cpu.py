"""The hook on sched_switch, and the stages that it shares, under a strict verifier.

It drives the sampler alone: naming stacks takes long on an emulated CPU.
"""

import contextlib
import subprocess
import time
from collections import Counter

import pytest

from fleetprof_agent import host
from fleetprof_agent.accounting.meter import Meter
from fleetprof_agent.preparation.preparer import Preparer
from fleetprof_agent.sampling.plan import BlockSettings, Plan, Slot
from fleetprof_agent.sampling.sampler import Sampler
from fleetprof_agent.symbols.mappings import BinaryCache
from fleetprof_agent.targets.processes import read_stat
from fleetprof_agent.targets.resolver import Resolved

pytestmark = pytest.mark.bpf


def span_of(function):
    argv = ["grep", "-m1", "-A1", f" {function}$", "/proc/kallsyms"]
    lines = subprocess.run(argv, capture_output=True, text=True, check=True).stdout.splitlines()
    return range(*(int(line.split()[0], 16) for line in lines))


def test_the_off_cpu_programs_load_and_see_a_process_sleep():
    with contextlib.ExitStack() as stack:
        preparer = stack.enter_context(contextlib.closing(Preparer(BinaryCache())))
        sampler = Sampler(preparer, Meter(lambda: (0, 0)), lambda _fd: None, 64 << 20)
        stack.callback(sampler.close)
        sampler.load_hook()
        sampler.python_probe.load()
        sleeper = stack.enter_context(
            subprocess.Popen(["sh", "-c", "read go; exec sleep 0.5"], stdin=subprocess.PIPE)
        )
        targets = Resolved(processes=frozenset({(sleeper.pid, read_stat(sleeper.pid).start_ticks)}))
        slot = Slot(0, 64, True, 1024, 0, False, False, targets, blocks=BlockSettings(10**6, 1, ""))
        cpus = host.read_limits().cpus
        sampler.swap(Plan({"off": slot}, cpus, map_entries=1024, ring_bytes=1 << 20))
        started_ns = time.monotonic_ns()
        sleeper.communicate(b"\n")
        elapsed_ns = time.monotonic_ns() - started_ns
        reading = sampler.swap(Plan()).policies["off"].off_cpu
        sampler.python_probe.close()  # It waits for the loading.

    assert sampler.python_probe.map_bytes and not sampler.python_probe.failure
    asleep = Counter({raw: ns for raw, ns in reading.counts.items() if raw.state == "sleeping"})
    ((longest, asleep_ns),) = asleep.most_common(1)
    assert 0.4e9 < asleep_ns < elapsed_ns
    assert any(raw.state == "runnable" for raw in reading.counts)
    addresses, in_nanosleep = longest.decode(), span_of("do_nanosleep")
    assert addresses.user and any(address in in_nanosleep for address in addresses.kernel)
