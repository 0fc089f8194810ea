"""Every program in bpf/, in each form in which an agent loads it, before this kernel's verifier."""

import contextlib
import os
import re
from pathlib import Path
from unittest import mock

import pytest

from fleetprof_agent.bpfload import linker, programs
from fleetprof_agent.bpfload.layout import BPF_FOLDER, shared
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.unwind.late.walker import Walker
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.sampling import OFF_CPU
from tests.support.settings import changed

pytestmark = pytest.mark.bpf
MAP_BYTES = 64 << 20
JITTED = Path(__file__).parents[1] / "agent/unwind/jitted_runtime.c"


def functions_in(*patterns):
    source = "".join(path.read_text() for each in patterns for path in BPF_FOLDER.glob(each))
    return set(re.findall(r"^int (\w+)\(", source, re.MULTILINE))


@pytest.fixture(autouse=True)
def hardened():
    """Blinding its constants makes a program longer, and can only add a reason to refuse it."""
    with changed("/proc/sys/net/core/bpf_jit_harden", 2):
        yield


@pytest.fixture(params=["host", "nested"])
def accepted(request, monkeypatch):
    """The functions in each program as it was last loaded, as for that PID namespace."""
    if request.param == "nested":
        monkeypatch.setattr(host, "nested_pid_namespace", lambda: os.stat("/proc/self/ns/pid"))
    names, load = {}, linker.load_program

    def noting(name, code, kind, functions, *log):
        fd = load(name, code, kind, functions, *log)
        names[name] = set(functions)
        return fd

    monkeypatch.setattr(linker, "load_program", noting)
    return names


def new_sampler(meter):
    scheduler = JobScheduler(BinaryCache())
    return contextlib.closing(
        Sampler(scheduler, Runtimes(scheduler, meter), meter, lambda _: None, MAP_BYTES)
    )


def test_all_programs_are_accepted_for_ticks_and_for_blocks(accepted, monkeypatch):
    meter = Meter(lambda: (0, 0))
    with new_sampler(meter) as sampler:
        assert sampler.without_btf == ""
        # Each one's entry is linked under its tag.
        entries = {f"runtime_{shared.MAX_RUNTIMES}": "jitted_unwind"}
        for source in BPF_FOLDER.glob("runtimes/*.c"):
            runtime = sampler.runtimes.by_name[source.stem]
            # Or the ticks' program would be verified once for each. The last, below, has them all.
            with mock.patch.dict(sampler.programs._collectors, clear=True):
                runtime.probe.load().result()
            assert runtime.probe.failure == ""
            linked_as = f"{'heap_' * runtime.IS_IN_HEAP}runtime_{runtime.probe.tag}"
            entries[linked_as] = f"{source.stem}_unwind"
        # For the walker's half of the handover, which only a runtime that owns code brings.
        monkeypatch.setattr(programs, "runtime_sources", lambda *_: ("unwind/handover.c", JITTED))
        sampler._code_ranges.load(shared.MAX_RUNTIMES, "jitted", [])
        for kind in COLLECTORS:
            sampler.load(kind)
        sampler.collectors[OFF_CPU].hook.attach()
        Walker(sampler.programs).close()
    for program in ("oncpu_record", "offcpu_record", "late_walk"):
        assert accepted[program] >= entries.keys(), program
    named = {entries.get(each, each) for each in set().union(*accepted.values())}
    assert named == {*functions_in("*/*.c"), "jitted_unwind"}


def test_the_reduced_programs_are_accepted(accepted, monkeypatch):
    """Injected fault: the kernel has no BTF."""
    monkeypatch.setattr(programs, "kernel_offsets", mock.Mock(side_effect=LookupError("no BTF")))
    with new_sampler(Meter(lambda: (0, 0))) as sampler:
        assert sampler.without_btf == "no BTF"
    reduced = functions_in("collectors/oncpu.c", "collectors/stack.c", "*/user_stack.c")
    assert set().union(*accepted.values()) == reduced
