"""Stream mode, growth, and the ledger under forced overload."""

import os
import time

import pytest

from fleetprof.verdict.figures import ledger_of
from tests.support import not_emulated
from tests.support.cpu_time import CpuTime
from tests.support.engine import LiveEngine, by_pointers, reader_stopped, spec
from tests.support.workloads import built

pytestmark = pytest.mark.bpf
CPUS = sorted(os.sched_getaffinity(0))[:4]
A_MILLION_STACKS = ("many", 20)
TINY = {
    "Aggregate": {"maxStacks": 64},
    "Stream": {"mode": "Stream", "bufferPages": 1},
}


def on_every_cpu(workloads, cpu_seconds, shape=A_MILLION_STACKS):
    started = [workloads.start("app", *shape, cpu_seconds, cpu=cpu) for cpu in CPUS]
    spent = [workload.finish() for workload in started]
    return CpuTime(sum(spent), spent[-1].stolen_s)


def test_a_stream_has_each_samples_time_and_thread(engine, workloads):
    engine.apply(stream=spec(all=True, collection={"mode": "Stream"}), counted=spec(all=True))
    started_ns = time.time_ns()
    target = workloads.hold(
        "app", built("shapes"), "change", built("library", "-shared"), "/bin/true"
    )
    target.go().finish()
    ended_ns = time.time_ns()
    engine.stop()

    assert engine.counts("stream") == engine.counts("counted")
    by_function = {}
    for interval in engine.profiles["stream"].intervals:
        assert {s: len(times) for s, times in interval.timeline.items()} == interval.counts
        for stack, samples in interval.timeline.items():
            by_function.setdefault(stack.frames[0].name, []).extend(samples)
    phases = [sorted(by_function[name]) for name in ("leaf", "in_thread", "in_child", "in_library")]
    times_ns = [started_ns, *(time_ns for phase in phases for time_ns, _ in phase), ended_ns]
    assert times_ns == sorted(times_ns)
    threads = [{thread for _, thread in phase} for phase in phases]
    assert threads[0] == threads[3] == {target.pid}
    assert len(set.union(*threads)) == 3


@pytest.mark.parametrize("mode", TINY)
@not_emulated.TICK_RATE
def test_under_overload_every_sample_is_recorded_or_counted_as_lost(
    engine, workloads, monkeypatch, mode
):
    engine.apply(p=spec(hz=1999, all=True, collection={**TINY[mode], "autoGrow": False}))
    cpu_s = on_every_cpu(workloads, 1)
    with reader_stopped(monkeypatch):
        cpu_s += on_every_cpu(workloads, 1)
    cpu_s += on_every_cpu(workloads, 1)
    measurement = engine.stop()["p"].measurement

    ledger = ledger_of(measurement)
    assert ledger.recorded + ledger.dropped == cpu_s.ticks(1999, rel=0.02)
    lost = {row.cpu: (row.map_full, row.buffer_full) for row in measurement.cpus}
    assert all(lost[cpu][mode == "Stream"] > 1000 for cpu in CPUS)
    assert ledger == engine.profiles["p"].ledger


@pytest.mark.parametrize("mode", ["Aggregate", "Stream"])
@not_emulated.TICK_RATE
def test_with_default_settings_a_million_stacks_on_every_cpu_lose_nothing(workloads, mode):
    """At the full rate throughout: the default ceiling would ease the load within a second."""
    with LiveEngine(workloads.root) as engine:
        engine.apply(p=spec(all=True, collection={"mode": mode, "interval": "10s"}))
        cpu_s = on_every_cpu(workloads, 9.5)
        engine.stop()

    intervals = engine.profiles["p"].intervals
    assert engine.profiles["p"].ledger.dropped == 0
    sampled_s = sum(each.ledger.recorded / each.frequency_hz for each in intervals)
    assert sampled_s == cpu_s.seconds(rel=0.02)
    assert len(engine.counts("p")) > 16384


@not_emulated.TICK_RATE
def test_a_filling_map_is_read_early_and_grown_before_anything_is_lost(engine, workloads):
    engine.apply(p=spec(all=True, collection={"maxStacks": 2048, "interval": "5m"}))
    on_every_cpu(workloads, 3)
    report = engine.stop()["p"]

    assert report.max_stacks > 2048
    assert ledger_of(report.measurement).dropped == 0
    assert len(engine.counts("p")) > 2 * 2048


@pytest.mark.parametrize("mode", TINY)
def test_a_loss_is_shown_then_mended_and_cleared_by_a_whole_clean_interval(
    engine, workloads, monkeypatch, mode
):
    generous = {"budget": {"maxCPUTax": "100%", "maxTargetSlowdown": "100%"}}
    engine.apply(p=spec(all=True, collection=TINY[mode], more=generous))
    with reader_stopped(monkeypatch):
        on_every_cpu(workloads, 0.5)
    workloads.start("app", *A_MILLION_STACKS)

    engine.wait(lambda: ledger_of(engine.report("p").measurement).dropped, "the loss to show")
    engine.wait(lambda: not ledger_of(engine.report("p").measurement).dropped, "the loss to clear")
    report = engine.report("p")
    assert report.measurement.window_ns >= 0.999e9
    assert report.buffer_pages > 1 if mode == "Stream" else report.max_stacks > 64
    assert report.last_breach.reason == "DropRate"
    engine.stop()
    assert engine.profiles["p"].intervals[0].ledger.dropped


@not_emulated.TICK_RATE
def test_a_ring_that_overflowed_is_grown(engine, workloads, monkeypatch):
    """By frame pointer, since a stack that waits for its table has only its leaf in the ring."""
    engine.apply(p=by_pointers(spec(hz=4999, depth=512, all=True)))
    engine.wait(lambda: engine.report("p").HasField("measurement"))
    before = engine.snapshot.report.host.map_bytes
    with reader_stopped(monkeypatch):
        workloads.start("app", "many", 300, 0.4).finish()
    engine.wait(lambda: engine.snapshot.report.host.map_bytes >= before + (6 << 20))

    workloads.start("app", "deep", 3)
    engine.wait_for_samples("p", 4999)
    engine.stop()
    assert engine.profiles["p"].ledger.buffer_full > 0


@pytest.mark.shares
def test_buffers_stop_at_the_nodes_ceiling(workloads):
    with LiveEngine(workloads.root, max_map_bytes=16 << 20) as engine:
        large = {"mode": "Stream", "bufferPages": 4096}
        engine.apply(p=spec(all=True, collection=large))
        report = engine.report("p")
        assert (report.cannot_grow, report.notices[0].reason) == (True, "MapMemoryLimited")
        assert report.buffer_pages < 4096
        assert engine.snapshot.report.host.map_bytes <= 16 << 20
