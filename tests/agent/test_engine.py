"""Policies come, change and go while the engine runs."""

import errno
import gc
import os

import pytest

from fleetprof.verdict.figures import cpu_tax
from fleetprof_agent.collectors import sampler, stacks
from fleetprof_agent.collectors.oncpu import timers
from fleetprof_agent.collectors.stacks import RawStack
from tests.support import not_emulated
from tests.support.rig import Rig, by_leaf, descriptors, spec

pytestmark = pytest.mark.bpf
CPUS = os.sysconf("SC_NPROCESSORS_ONLN")


def wait_for_one_timer_on_each_cpu(rig):
    """Calibration opens another for a moment."""
    rig.wait(lambda: descriptors(kind="perf_event") == CPUS, "one timer on each CPU")


@not_emulated.TICK_RATE
def test_edits_lose_no_sample_and_compile_nothing(rig, yard, monkeypatch):
    rig.apply(edited=spec(all=True), witness=spec(all=True))
    monkeypatch.setattr(sampler, "load_programs", None)
    target = yard.start("app", "split")
    for depth in range(2, 42):
        rig.apply(edited=spec(all=True, depth=depth, collection={"maxStacks": 1000 + depth}))
    target.kill()
    rig.stop()

    assert rig.profiles["edited"].ledger == rig.profiles["witness"].ledger
    assert rig.profiles["edited"].ledger.recorded > 100


@not_emulated.TICK_RATE
def test_changes_of_rate_keep_the_cpu_time_whole(rig, yard):
    rig.apply(p=spec(all=True))
    target = yard.start("app", "split", 0, 2)
    for hz in (1999, 499, 2999, 997) * 4:
        rig.apply(p=spec(hz=hz, all=True))
        wait_for_one_timer_on_each_cpu(rig)
    cpu_s = target.finish()
    rig.stop()

    intervals = rig.profiles["p"].intervals
    assert {each.frequency_hz for each in intervals} == {499, 997, 1999, 2999}
    sampled_s = sum(each.ledger.recorded / each.frequency_hz for each in intervals)
    assert sampled_s == cpu_s.seconds(rel=0.05)


def test_an_edit_starts_the_window_afresh(rig, yard):
    yard.start("app", "split")
    rig.apply(p=spec(hz=4999, all=True))
    rig.wait(lambda: rig.report("p").HasField("measurement"))
    costly = rig.report("p").measurement
    assert min(costly.cost.interrupt_ns, costly.cost.bpf_ns, costly.cost.agent_work_ns) > 0
    assert costly.cost.agent_fixed_ns > 0

    rig.apply(p=spec(hz=19, all=True, collection={"interval": "2s"}))
    assert not rig.report("p").HasField("measurement")
    rig.wait(lambda: rig.report("p").HasField("measurement"))
    cheap = rig.report("p").measurement
    assert sum(cpu.ticks for cpu in cheap.cpus) <= 20 * cheap.capacity_ns / 1e9
    assert cpu_tax(cheap) < cpu_tax(costly)


def test_suspension_expiry_and_removal_each_leave_no_timer(rig, yard):
    assert descriptors(kind="bpf") == 0
    rig.apply(p=spec(all=True))
    wait_for_one_timer_on_each_cpu(rig)

    rig.apply(p=spec(all=True, more={"suspend": True}))
    assert (rig.report("p").state, descriptors(kind="perf_event")) == ("Suspended", 0)

    rig.apply(lasting_s=1, p=spec(all=True, collection={"interval": "5m"}))
    rig.wait(lambda: rig.report("p").state == "Expired")
    assert descriptors(kind="perf_event") == 0

    rig.apply(p=spec(all=True))
    rig.apply(p=None)
    assert descriptors(kind="perf_event") == rig.snapshot.report.host.timers == 0
    rig.stop()
    assert descriptors(kind="bpf") == 0


def test_the_thirty_third_policy_is_refused_and_gets_the_first_free_place(rig, yard):
    yard.start("app", "split")
    rig.apply(**{f"p{n}": spec(hz=97 + n % 2, depth=1 + n, all=True) for n in range(33)})
    assert rig.report("p32").notices[0].reason == "NodeFull"
    rig.wait_for_samples("p31", 10)

    rig.apply(p0=None)
    rig.wait_for_samples("p32", 10)


def test_maps_stay_under_the_ceiling(yard):
    with Rig(yard.root, max_map_bytes=16 << 20) as rig:
        huge = {"maxStacks": 1 << 20, "interval": "5m"}
        for _ in range(2):  # Once for each side.
            rig.apply(big=spec(all=True, collection=huge), small=spec(hz=19, all=True))
        assert 12 << 20 < rig.snapshot.report.host.map_bytes <= 16 << 20
        assert rig.report("big").notices[0].reason == "MapMemoryLimited"
        assert rig.report("big").max_stacks < 1 << 20
        assert (rig.report("small").max_stacks, rig.notices("small")) == (16384, {})


def test_a_timer_that_cannot_be_opened_fails_only_its_policy(rig, yard, monkeypatch):
    """Injected fault: the descriptors run out."""

    def refuse(*_):
        raise OSError(errno.EMFILE, "opening a timer: Too many open files")

    yard.start("app", "split")
    rig.apply(running=spec(all=True))
    with monkeypatch.context() as patch:
        patch.setattr(timers, "Timer", refuse)
        rig.apply(new=spec(hz=499, all=True))
        assert rig.report("new").state == "Failed"
        assert "Too many open files" in rig.report("new").notices[0].message
        rig.wait_for_samples("running", 100)
    rig.wait_for_samples("new", 100)


@not_emulated.TOO_BRIEF
def test_a_thousand_edits_and_passing_processes_leave_nothing_behind(rig, yard, monkeypatch):
    """Stack tables are made to age fast, so that seconds stand for hours."""
    monkeypatch.setattr(stacks, "MAX_AGE_S", 0.3)

    def raw_stacks():
        gc.collect()
        return sum(isinstance(each, RawStack) for each in gc.get_objects())

    of_other_tests = raw_stacks()

    def churn(edits):
        for edit in range(edits):
            if edit % 20 == 0:
                yard.start(f"app/{edit}", "many", 12, 0.03).finish()
            rig.apply(p=spec(hz=990 + edit % 7, depth=20 + edit % 9, cgroups=[yard.path("app")]))
        rig.apply(p=None)
        rig.wait(lambda: raw_stacks() <= of_other_tests)
        # The symbol worker comes and goes, and its socket with it.
        rig.wait(lambda: descriptors(kind="/shapes") == 0)
        # Unwind tables are let go by another thread, which may be after the last report.
        sampler = rig._engine._profiler.kernel.sampler
        rig.wait(lambda: not sampler.unwinder.bytes, "the tables to go")
        return descriptors(kind="anon_inode"), sampler.map_bytes

    assert churn(20) == churn(1000)
    assert by_leaf(rig.counts("p"))["leaf"] > 500


@not_emulated.TICK_COST
def test_a_tick_has_a_cost_though_busy_neighbours_compete_for_every_cpu(rig, yard):
    for cpu in sorted(os.sched_getaffinity(0)) * 2:
        yard.start("neighbours", "kernel", cpu=cpu)
    rig.apply(p=spec(cgroups=[yard.cgroup("app")]))
    rig.wait(lambda: rig.report("p").measurement.cost.interrupt_ns)

    measurement = rig.report("p").measurement
    ticks = sum(cpu.ticks for cpu in measurement.cpus)
    # Neighbours' time slices last milliseconds; one of them in a reading would show at once.
    assert 100 < measurement.cost.interrupt_ns / ticks < 100_000
