"""Policies come, change and go while the engine runs."""

import errno
import gc
import os

import pytest

from fleetprof.verdict.figures import cpu_tax
from fleetprof_agent.bpfload import programs
from fleetprof_agent.collectors import stacks
from fleetprof_agent.collectors.oncpu import timers
from fleetprof_agent.collectors.stacks import RawStack
from tests.support import not_emulated
from tests.support.engine import LiveEngine, by_leaf, descriptors, spec

pytestmark = pytest.mark.bpf
CPUS = os.sysconf("SC_NPROCESSORS_ONLN")


def wait_for_one_timer_on_each_cpu(engine):
    """Calibration opens another for a moment."""
    engine.wait(lambda: descriptors(kind="perf_event") == CPUS, "one timer on each CPU")


@not_emulated.TICK_RATE
def test_edits_lose_no_sample_and_compile_nothing(engine, workloads, monkeypatch):
    engine.apply(edited=spec(all=True), unedited=spec(all=True))
    monkeypatch.setattr(programs, "compiled", None)
    target = workloads.start("app", "split")
    for depth in range(2, 42):
        engine.apply(edited=spec(all=True, depth=depth, collection={"maxStacks": 1000 + depth}))
    target.kill()
    engine.stop()

    assert engine.profiles["edited"].ledger == engine.profiles["unedited"].ledger
    assert engine.profiles["edited"].ledger.recorded > 100


@not_emulated.TICK_RATE
def test_changes_of_rate_keep_the_cpu_time_whole(engine, workloads):
    engine.apply(p=spec(all=True))
    target = workloads.start("app", "split", 0, 2)
    for hz in (1999, 499, 2999, 997) * 4:
        engine.apply(p=spec(hz=hz, all=True))
        wait_for_one_timer_on_each_cpu(engine)
    cpu_s = target.finish()
    engine.stop()

    intervals = engine.profiles["p"].intervals
    assert {each.frequency_hz for each in intervals} == {499, 997, 1999, 2999}
    sampled_s = sum(each.ledger.recorded / each.frequency_hz for each in intervals)
    assert sampled_s == cpu_s.seconds(rel=0.05)


def test_an_edit_starts_the_window_afresh(engine, workloads):
    workloads.start("app", "split")
    engine.apply(p=spec(hz=4999, all=True))
    engine.wait(lambda: engine.report("p").HasField("measurement"))
    costly = engine.report("p").measurement
    assert min(costly.cost.interrupt_ns, costly.cost.bpf_ns, costly.cost.agent_work_ns) > 0
    assert costly.cost.agent_fixed_ns > 0

    engine.apply(p=spec(hz=19, all=True, collection={"interval": "2s"}))
    assert not engine.report("p").HasField("measurement")
    engine.wait(lambda: engine.report("p").HasField("measurement"))
    cheap = engine.report("p").measurement
    assert sum(cpu.ticks for cpu in cheap.cpus) <= 20 * cheap.capacity_ns / 1e9
    assert cpu_tax(cheap) < cpu_tax(costly)


@pytest.mark.shares
def test_suspension_expiry_and_removal_each_leave_no_timer(engine, workloads):
    assert descriptors(kind="bpf") == 0
    engine.apply(p=spec(all=True))
    wait_for_one_timer_on_each_cpu(engine)

    engine.apply(p=spec(all=True, more={"suspend": True}))
    assert (engine.report("p").state, descriptors(kind="perf_event")) == ("Suspended", 0)

    engine.apply(lasting_s=1, p=spec(all=True, collection={"interval": "5m"}))
    engine.wait(lambda: engine.report("p").state == "Expired")
    assert descriptors(kind="perf_event") == 0

    engine.apply(p=spec(all=True))
    engine.apply(p=None)
    assert descriptors(kind="perf_event") == engine.snapshot.report.host.timers == 0
    engine.stop()
    assert descriptors(kind="bpf") == 0


@pytest.mark.shares
def test_the_thirty_third_policy_is_refused_and_gets_the_first_free_place(engine, workloads):
    workloads.start("app", "split")
    engine.apply(**{f"p{n}": spec(hz=97 + n % 2, depth=1 + n, all=True) for n in range(33)})
    assert engine.report("p32").notices[0].reason == "NodeFull"
    engine.wait_for_samples("p31", 10)

    engine.apply(p0=None)
    engine.wait_for_samples("p32", 10)


@pytest.mark.shares
def test_maps_stay_under_the_ceiling(workloads):
    with LiveEngine(workloads.root, max_map_bytes=16 << 20) as engine:
        huge = {"maxStacks": 1 << 20, "interval": "5m"}
        for _ in range(2):  # Once for each map set.
            engine.apply(big=spec(all=True, collection=huge), small=spec(hz=19, all=True))
        assert 12 << 20 < engine.snapshot.report.host.map_bytes <= 16 << 20
        assert engine.report("big").notices[0].reason == "MapMemoryLimited"
        assert engine.report("big").max_stacks < 1 << 20
        assert (engine.report("small").max_stacks, engine.notices("small")) == (16384, {})


@pytest.mark.shares
def test_a_timer_that_cannot_be_opened_fails_only_its_policy(engine, workloads, monkeypatch):
    """Injected fault: the descriptors run out."""

    def refuse(*_):
        raise OSError(errno.EMFILE, "opening a timer: Too many open files")

    workloads.start("app", "split")
    engine.apply(running=spec(all=True))
    with monkeypatch.context() as patch:
        patch.setattr(timers, "Timer", refuse)
        engine.apply(new=spec(hz=499, all=True))
        assert engine.report("new").state == "Failed"
        assert "Too many open files" in engine.report("new").notices[0].message
        engine.wait_for_samples("running", 100)
    engine.wait_for_samples("new", 100)


@not_emulated.TOO_BRIEF
@pytest.mark.shares
def test_a_thousand_edits_and_passing_processes_leave_nothing_behind(
    engine, workloads, monkeypatch
):
    """Stack tables are made to age fast, so that seconds stand for hours."""
    monkeypatch.setattr(stacks, "MAX_AGE_S", 0.3)

    def raw_stacks():
        gc.collect()
        return sum(isinstance(each, RawStack) for each in gc.get_objects())

    of_other_tests, children = raw_stacks(), descriptors(kind="pidfd")

    def churn(edits):
        for edit in range(edits):
            if edit % 20 == 0:
                workloads.start(f"app/{edit}", "many", 12, 0.03).finish()
            engine.apply(
                p=spec(hz=990 + edit % 7, depth=20 + edit % 9, cgroups=[workloads.path("app")])
            )
        engine.apply(p=None)
        engine.wait(lambda: raw_stacks() <= of_other_tests)
        # The symbol worker comes and goes, and its socket and pidfd with it.
        engine.wait(lambda: descriptors(kind="pidfd") <= children + 1)
        engine.wait(lambda: descriptors(kind="/shapes") == 0)
        # Unwind tables are let go by another thread, which may be after the last report.
        sampler = engine.sampler
        engine.wait(lambda: not sampler.unwinder.map_bytes, "the tables to go")
        return descriptors(kind="anon_inode") - descriptors(kind="pidfd"), sampler.map_bytes

    assert churn(20) == churn(1000)
    assert by_leaf(engine.counts("p"))["leaf"] > 500


@not_emulated.TICK_COST
def test_a_tick_has_a_cost_though_busy_neighbours_compete_for_every_cpu(engine, workloads):
    for cpu in sorted(os.sched_getaffinity(0)) * 2:
        workloads.start("neighbours", "kernel", cpu=cpu)
    engine.apply(p=spec(cgroups=[workloads.cgroup("app")]))
    engine.wait(lambda: engine.report("p").measurement.cost.interrupt_ns)

    measurement = engine.report("p").measurement
    ticks = sum(cpu.ticks for cpu in measurement.cpus)
    # Neighbours' time slices last milliseconds; one of them in a reading would show at once.
    assert 100 < measurement.cost.interrupt_ns / ticks < 100_000
