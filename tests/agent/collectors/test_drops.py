"""Every loss is counted by its cause, and no stack is credited to another."""

import errno
import threading

import pytest

from fleetprof.verdict.figures import ledger_of
from fleetprof_agent.pipeline import writer
from tests.support import not_emulated
from tests.support.engine import LiveEngine, by_pointers, reader_stopped, spec, tally, user_names

pytestmark = pytest.mark.bpf


@not_emulated.TICK_RATE
def test_a_small_quota_drops_and_a_neighbour_with_room_does_not(engine, workloads):
    engine.apply(
        small=spec(all=True, collection={"maxStacks": 10, "autoGrow": False}),
        roomy=spec(all=True),
    )
    cpu_s = workloads.start("app", "many", 20, 2).finish()
    reports = engine.stop()

    small, roomy = (ledger_of(reports[name].measurement) for name in ("small", "roomy"))
    assert small.map_full == small.dropped > 0.9 * roomy.recorded
    assert small.recorded + small.dropped == roomy.recorded == cpu_s.ticks(997, rel=0.05)
    assert roomy.dropped == 0
    assert all(len(interval.counts) <= 12 for interval in engine.profiles["small"].intervals)


@not_emulated.TICK_RATE
def test_distinct_stacks_stay_distinct(engine, workloads):
    engine.apply(p=spec(hz=4999, kernel=False, all=True))
    workloads.start("app", "many", 40, 2).finish()
    engine.stop()

    # Among 2^40 paths, each run for less than a period, hardly any is sampled twice.
    in_leaf = {s: n for s, n in engine.counts("p").items() if user_names(s)[:1] == ["leaf"]}
    paths = tally(in_leaf, lambda stack: tuple(user_names(stack)))
    assert len(paths) > 0.99 * paths.total() > 7000


@not_emulated.TICK_RATE
def test_a_full_ring_is_counted_as_buffer_full(engine, workloads, monkeypatch):
    """By frame pointer, since a stack that waits for its table has only its leaf in the ring."""
    engine.apply(p=by_pointers(spec(hz=4999, depth=512, all=True)))
    with reader_stopped(monkeypatch):
        cpu_s = workloads.start("app", "many", 300, 1).finish()
    ledger = ledger_of(engine.stop()["p"].measurement)

    assert ledger.buffer_full == ledger.dropped > 0
    assert ledger.recorded + ledger.dropped == cpu_s.ticks(4999, rel=0.05)


@pytest.mark.shares
def test_samples_that_a_stuck_writer_has_no_room_for_are_drops(workloads, monkeypatch):
    """Injected fault: the disk hangs."""
    monkeypatch.setattr(writer, "MAX_WAITING_STACKS", 100)
    resume = threading.Event()
    with LiveEngine(
        workloads.root, sink=lambda *written: (resume.wait(), engine.keep(*written))
    ) as engine:
        try:
            engine.apply(p=spec(all=True))
            workloads.start("app", "many", 20)
            engine.wait(lambda: ledger_of(engine.report("p").measurement).buffer_full)
        finally:
            resume.set()
        assert ledger_of(engine.stop()["p"].measurement) == engine.profiles["p"].ledger


@pytest.mark.shares
def test_a_fault_in_naming_or_writing_costs_its_profile_and_never_stops_sampling(workloads):
    """Injected fault: the first profile with samples raises what no disk would."""
    faults = [KeyError("a bug")]

    def faulty(name, interval):
        if interval.counts and faults:
            raise faults.pop()
        engine.keep(name, interval)

    with LiveEngine(workloads.root, sink=faulty) as engine:
        engine.apply(p=spec(all=True))
        workloads.start("app", "split")
        engine.wait_for_samples("p", 100)
        ledger = ledger_of(engine.stop()["p"].measurement)
    assert engine.snapshot.unwritten_profiles == 1
    assert ledger.unwritten > 0


@pytest.mark.shares
def test_a_profile_that_cannot_be_written_is_reported_and_sampling_goes_on(workloads):
    """Injected fault: the disk is full."""

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with LiveEngine(workloads.root, sink=full_disk) as engine:
        engine.apply(p=spec(all=True))
        workloads.start("app", "split")
        engine.wait(lambda: engine.snapshot.unwritten_profiles >= 2)
        assert engine.report("p").state == "Profiling"
        assert list(engine.notices("p")) == ["ProfileNotWritten"]
        assert "No space left" in engine.notices("p")["ProfileNotWritten"]
