"""A kind of profile that the kernel cannot have fails the policies that take it, and no other."""

import errno
from unittest import mock

import pytest

from fleetprof_agent.bpfload import programs
from tests.support.engine import descriptors, spec
from tests.support.sleepers import off_cpu_spec

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def test_off_cpu_needs_btf_and_sampling_does_not(engine, workloads, monkeypatch):
    """Injected fault: the kernel has no BTF."""
    monkeypatch.setattr(programs, "kernel_offsets", mock.Mock(side_effect=LookupError("no BTF")))
    workloads.start("app", "split")
    engine.apply(off=off_cpu_spec(all=True), on=spec(all=True))
    assert engine.report("off").state == "Failed"
    assert "(no BTF)" in engine.notices("off")["OffCPUNeedsBTF"]
    engine.wait_for_samples("on", 5)


def test_a_failed_load_leaves_no_map_and_is_not_tried_at_every_turn(engine, monkeypatch):
    """Injected fault: the descriptors run out."""
    engine.apply(on=spec(all=True))
    engine.apply(on=spec(all=True))  # Both map sets have their counts by now.
    maps = descriptors(kind="bpf-map")
    load = mock.Mock(side_effect=OSError(errno.EMFILE, "Too many open files"))
    monkeypatch.setattr(programs.Programs, "load_collector", load)
    for _ in range(3):
        engine.apply(off=off_cpu_spec(all=True))
    assert [engine.report(name).state for name in ("on", "off")] == ["Profiling", "Failed"]
    assert (load.call_count, descriptors(kind="bpf-map")) == (1, maps)
