"""Every program in bpf/, in each form in which an agent loads it, before this kernel's verifier."""

import contextlib
import os
import re
from unittest import mock

import pytest

from fleetprof_agent.bpfload import linker, programs
from fleetprof_agent.bpfload.layout import BPF_FOLDER
from fleetprof_agent.collectors.registry import COLLECTORS
from fleetprof_agent.collectors.sampler import Sampler
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.runtimes.registry import Runtimes
from fleetprof_agent.system import host
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.worker.scheduler import JobScheduler
from tests.support.sampling import OFF_CPU
from tests.support.settings import changed

pytestmark = pytest.mark.bpf
MAP_BYTES = 64 << 20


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
    """The names of the functions that have been loaded, as for that PID namespace."""
    if request.param == "nested":
        monkeypatch.setattr(host, "nested_pid_namespace", lambda: os.stat("/proc/self/ns/pid"))
    names, load = set(), linker.load_program

    def noting(name, code, kind, functions, *log):
        fd = load(name, code, kind, functions, *log)
        names.update(functions)
        return fd

    monkeypatch.setattr(linker, "load_program", noting)
    return names


def new_sampler(meter):
    scheduler = JobScheduler(BinaryCache())
    return contextlib.closing(
        Sampler(scheduler, Runtimes(scheduler, meter), meter, lambda _: None, MAP_BYTES)
    )


def test_all_programs_are_accepted_for_ticks_and_for_blocks(accepted):
    meter = Meter(lambda: (0, 0))
    with new_sampler(meter) as sampler:
        assert sampler.without_btf == ""
        for kind in COLLECTORS:
            sampler.load(kind)
        sampler.collectors[OFF_CPU].hook.attach()
        for source in BPF_FOLDER.glob("runtimes/*.c"):
            probe = sampler.runtimes.by_name[source.stem].probe
            probe.load()
            probe.close()  # It waits for the load.
            assert probe.failure == ""
            # Its entry is linked under its tag.
            accepted.remove(f"runtime_{probe.tag}")
            accepted.add(f"{source.stem}_unwind")
    assert accepted == functions_in("*/*.c")


def test_the_reduced_programs_are_accepted(accepted, monkeypatch):
    """Injected fault: the kernel has no BTF."""
    monkeypatch.setattr(programs, "kernel_offsets", mock.Mock(side_effect=LookupError("no BTF")))
    with new_sampler(Meter(lambda: (0, 0))) as sampler:
        assert sampler.without_btf == "no BTF"
    assert accepted == functions_in("collectors/oncpu.c", "collectors/stack.c", "*/user_stack.c")
