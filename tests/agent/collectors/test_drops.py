"""Every loss is counted by its cause, and no stack is credited to another."""

import errno
import threading

import pytest

from fleetprof.verdict.figures import ledger_of
from fleetprof_agent.pipeline import writer
from tests.support import not_emulated
from tests.support.rig import Rig, reader_stopped, spec, tally, user_names

pytestmark = pytest.mark.bpf


@not_emulated.TICK_RATE
def test_a_small_quota_drops_and_a_neighbour_with_room_does_not(rig, yard):
    rig.apply(
        small=spec(all=True, collection={"maxStacks": 10, "autoGrow": False}),
        roomy=spec(all=True),
    )
    cpu_s = yard.start("app", "many", 20, 2).finish()
    reports = rig.stop()

    small, roomy = (ledger_of(reports[name].measurement) for name in ("small", "roomy"))
    assert small.map_full == small.dropped > 0.9 * roomy.recorded
    assert small.recorded + small.dropped == roomy.recorded == cpu_s.ticks(997, rel=0.05)
    assert roomy.dropped == 0
    assert all(len(interval.counts) <= 12 for interval in rig.profiles["small"].intervals)


@not_emulated.TICK_RATE
def test_distinct_stacks_stay_distinct(rig, yard):
    rig.apply(p=spec(hz=4999, kernel=False, all=True))
    yard.start("app", "many", 40, 2).finish()
    rig.stop()

    # Among 2^40 paths, each run for less than a period, hardly any is sampled twice.
    in_leaf = {s: n for s, n in rig.counts("p").items() if user_names(s)[:1] == ["leaf"]}
    paths = tally(in_leaf, lambda stack: tuple(user_names(stack)))
    assert len(paths) > 0.99 * paths.total() > 7000


@not_emulated.TICK_RATE
def test_a_full_ring_is_counted_as_buffer_full(rig, yard, monkeypatch):
    rig.apply(p=spec(hz=4999, depth=512, all=True))
    with reader_stopped(monkeypatch):
        cpu_s = yard.start("app", "many", 300, 1).finish()
    ledger = ledger_of(rig.stop()["p"].measurement)

    assert ledger.buffer_full == ledger.dropped > 0
    assert ledger.recorded + ledger.dropped == cpu_s.ticks(4999, rel=0.05)


def test_samples_that_a_stuck_writer_has_no_room_for_are_drops(yard, monkeypatch):
    """Injected fault: the disk hangs."""
    monkeypatch.setattr(writer, "MAX_WAITING_STACKS", 100)
    resume = threading.Event()
    with Rig(yard.root, sink=lambda *piece: (resume.wait(), rig.keep(*piece))) as rig:
        try:
            rig.apply(p=spec(all=True))
            yard.start("app", "many", 20)
            rig.wait(lambda: ledger_of(rig.report("p").measurement).buffer_full)
        finally:
            resume.set()
        assert ledger_of(rig.stop()["p"].measurement) == rig.profiles["p"].ledger


def test_a_fault_in_naming_or_writing_costs_its_profile_and_never_stops_sampling(yard):
    """Injected fault: the first profile with samples raises what no disk would."""
    faults = [KeyError("a bug")]

    def faulty(name, interval):
        if interval.counts and faults:
            raise faults.pop()
        rig.keep(name, interval)

    with Rig(yard.root, sink=faulty) as rig:
        rig.apply(p=spec(all=True))
        yard.start("app", "split")
        rig.wait_for_samples("p", 100)
        ledger = ledger_of(rig.stop()["p"].measurement)
    assert rig.snapshot.unwritten_profiles == 1
    assert ledger.unwritten > 0


def test_a_profile_that_cannot_be_written_is_reported_and_sampling_goes_on(yard):
    """Injected fault: the disk is full."""

    def full_disk(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Rig(yard.root, sink=full_disk) as rig:
        rig.apply(p=spec(all=True))
        yard.start("app", "split")
        rig.wait(lambda: rig.snapshot.unwritten_profiles >= 2)
        assert rig.report("p").state == "Profiling"
        assert list(rig.notices("p")) == ["ProfileNotWritten"]
        assert "No space left" in rig.notices("p")["ProfileNotWritten"]
