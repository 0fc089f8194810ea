"""Off-CPU profiles of workloads that time themselves. One engine serves them all."""

import os
import sys
import tempfile
from pathlib import Path

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof.verdict.figures import block_ledger_of
from fleetprof_agent.control.metrics import AgentMetrics
from tests.support.engine import LiveEngine, by_pid, counts_of, descriptors, names, spec
from tests.support.sampling import OFF_CPU
from tests.support.sleepers import Sleeper, blocked_ns, kernel_names, off_cpu_spec, read_out
from tests.support.workloads import Workloads
from tools import host

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
STREAM = {"mode": "Stream"}


@pytest.fixture(scope="module")
def running():
    with Workloads() as workloads, LiveEngine(workloads.root) as engine:
        yield workloads, engine


@pytest.fixture
def workloads(running):
    return running[0]


@pytest.fixture
def engine(running):
    engine = running[1]
    yield engine
    engine.apply(**dict.fromkeys(report.uid for report in engine.snapshot.report.policies))
    for name, profile in engine.blocks.items():
        assert all(interval.ledger.balanced for interval in profile.intervals)
        assert name == "cramped" or not profile.ledger.dropped


def switches_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if "ctxt_switches" in line)


def test_naps_of_three_to_one_get_that_ratio_and_their_whole_time(workloads, engine):
    app, left_out = workloads.cgroup("naps"), workloads.cgroup("naps/secret")
    target = {"cgroups": [app], "exclude": {"cgroups": [left_out]}}
    napper = Sleeper(workloads, "naps", "naps", 50, 10_000)
    pointers = off_cpu_spec(kernel=False, **target)
    pointers["sampling"]["unwind"] = "FramePointer"
    engine.apply(
        counted=off_cpu_spec(both=True, hz=97, **target),
        streamed=off_cpu_spec(collection=STREAM, pids=[napper.pid]),
        pointers=pointers,
        strict=off_cpu_spec("1m", **target),
        cramped=off_cpu_spec(collection={"maxStacks": 2, "autoGrow": False}, **target),
    )
    earlier_switches = switches_of(napper.pid)
    others = [Sleeper(workloads, place, "naps", 0, 0) for place in ("naps/secret", "elsewhere")]
    for other in others:
        other.workload.go()
    truth = napper.warm_up(engine, "counted").go().finish()
    for other in others:
        other.workload.kill()
    read_out(engine, "counted", "streamed", "pointers", "strict", "cramped")

    for profile in (engine.blocks["counted"], engine.blocks["streamed"]):
        long_ns, short_ns = (blocked_ns(profile, name) for name in ("long_nap", "short_nap"))
        assert long_ns == pytest.approx(truth["long_nap"], rel=0.05)
        assert short_ns == pytest.approx(truth["short_nap"], rel=0.05)
        # On a busy host each nap ends in a wait for a CPU, which is no part of the ratio.
        asleep = [blocked_ns(profile, name, "sleeping") for name in ("long_nap", "short_nap")]
        assert asleep[0] / asleep[1] == pytest.approx(3, rel=0.25)
        assert set(by_pid(counts_of(profile))) == {napper.pid}
        assert profile.ledger.filtered > 0
    naps = [stack for stack in counts_of(engine.blocks["counted"]) if "long_nap" in names(stack)]
    assert {kernel_names(stack)[0] for stack in naps} == {"__schedule"}
    assert any("do_nanosleep" in kernel_names(stack) for stack in naps)
    assert engine.profiles["counted"].intervals and not engine.profiles["streamed"].intervals

    everything_ns = counts_of(engine.blocks["counted"]).total()
    assert counts_of(engine.blocks["pointers"]).total() == pytest.approx(everything_ns, rel=0.001)
    assert not any(map(kernel_names, counts_of(engine.blocks["pointers"])))
    assert not counts_of(engine.blocks["strict"])
    assert engine.blocks["cramped"].ledger.map_full > 0
    # It read the kernel's own count a few switches before its end.
    for name in ("counted", "streamed", "pointers", "strict", "cramped"):
        ledger = engine.blocks[name].ledger
        switches = truth["switches"] - earlier_switches
        assert ledger.ticks - ledger.filtered == pytest.approx(switches, abs=30)

    entries = sorted(
        entry
        for interval in engine.blocks["streamed"].intervals
        for each in interval.timeline.values()
        for entry in each
    )
    assert {thread for _, thread, _ in entries} == {napper.pid}
    assert sum(ns for *_, ns in entries) == counts_of(engine.blocks["streamed"]).total()
    assert entries[-1][0] + entries[-1][2] - entries[0][0] >= sum(ns for *_, ns in entries)


@pytest.mark.not_emulated("needs a disk to write to, and the guest has none")
def test_a_mutex_an_fsync_and_a_crowded_cpu_are_told_apart(workloads, engine):
    engine.apply(kinds=off_cpu_spec("10us", cgroups=[workloads.cgroup("kinds")]))
    # /tmp may be in memory, where an fsync waits for nothing.
    with tempfile.TemporaryDirectory(dir=host.cache_folder()) as on_disk:
        sleepers = [
            Sleeper(workloads, "kinds", "contend", 25),
            Sleeper(workloads, "kinds", "fsync", Path(on_disk, "file"), 10),
            Sleeper(workloads, "kinds", "crowded", 100, cpu=min(os.sched_getaffinity(0))),
        ]
        for sleeper in sleepers:
            sleeper.workload.go()
        for sleeper in sleepers:
            sleeper.wait_until_whole(engine, "kinds").go()
        mutex, _, crowded = (sleeper.finish() for sleeper in sleepers)
    read_out(engine, "kinds")
    profile = engine.blocks["kinds"]

    def heaviest(function, state):
        counts = counts_of(profile)
        fitting = (each for each in counts if function in names(each) and each.state == state)
        return max(fitting, key=counts.__getitem__)

    assert blocked_ns(profile, "want_lock") == pytest.approx(mutex["want_lock"], rel=0.1)
    waiter = heaviest("want_lock", "sleeping")
    assert "contend" in names(waiter) and any("futex" in name for name in kernel_names(waiter))
    saver = heaviest("save_file", "uninterruptible")
    assert "main" in names(saver) and any("fsync" in name for name in kernel_names(saver))

    assert blocked_ns(profile, "compete", "sleeping") == 0
    for function, queued_ns in crowded.items():  # Preempted; and woken, but not yet running.
        assert blocked_ns(profile, function, "runnable") == pytest.approx(queued_ns, rel=0.25)


def test_a_long_block_shows_while_it_lasts_and_is_counted_once(workloads, engine, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    sleeper = Sleeper(workloads, "long", "fifo", tmp_path / "fifo")
    target = {"cgroups": [workloads.path("long")]}
    engine.apply(
        removed=off_cpu_spec(**target),
        kept=off_cpu_spec(**target),
        edited=off_cpu_spec(**target),
        long_only=off_cpu_spec("1500ms", collection=STREAM, **target),
    )
    sleeper.warm_up(engine, "kept").go()

    def shown_ns(name):
        return blocked_ns(engine.blocks[name], "wait_for_writer")

    engine.wait(lambda: shown_ns("long_only") and shown_ns("edited"), "the block to show")
    # The policies after the removed one move up a place, and the budget is no part of a block.
    engine.apply(
        removed=None,
        kept=off_cpu_spec(more={"budget": {"maxCPUTax": "7%"}}, **target),
        edited=off_cpu_spec(cgroups=[workloads.cgroup("empty")]),
        late=off_cpu_spec(**target),
    )
    read_out(engine, "kept", "edited")
    until_the_edit_ns = shown_ns("edited")
    os.close(os.open(tmp_path / "fifo", os.O_WRONLY))
    truth_ns = sleeper.finish()["wait_for_writer"]
    read_out(engine, "kept", "edited", "long_only", "late")

    assert [shown_ns("kept"), shown_ns("long_only")] == pytest.approx([truth_ns] * 2, rel=0.05)
    assert engine.blocks["long_only"].ledger.recorded == 1
    assert shown_ns("removed") == shown_ns("edited") == until_the_edit_ns < shown_ns("kept")
    assert shown_ns("late") + until_the_edit_ns == pytest.approx(shown_ns("kept"), abs=1e6)
    collector = engine.sampler.collectors[OFF_CPU]
    assert (len(collector.open_blocks), collector.hook.blocks.read_all()) == (0, (b"", b""))


def test_python_frames_are_read_and_the_hook_leaves_with_the_last_policy(workloads, engine):
    links = descriptors(kind="bpf_link")
    engine.apply(
        ticks=spec(hz=19, all=True), python=off_cpu_spec(cgroups=[workloads.cgroup("python")])
    )
    # One is for switches, and one for moves between cgroups.
    assert engine.snapshot.report.host.switch_hook and descriptors(kind="bpf_link") == links + 2
    source = "import time\ndef doze(): time.sleep(0.02)\nwhile True: doze()"
    workload = workloads.hold("python", sys.executable, "-S", "-c", source).go()

    def chains():
        return [names(stack, FrameKind.PYTHON) for stack in counts_of(engine.blocks["python"])]

    engine.wait(lambda: ["doze", "<module>"] in chains())
    engine.wait(lambda: block_ledger_of(engine.report("python").measurement).recorded)
    measurement = engine.report("python").measurement
    assert measurement.cost.interrupt_ns == 0 < measurement.off_cpu.hook_on_targets_ns
    assert measurement.off_cpu.hook_on_targets_ns < measurement.off_cpu.hook_ns
    assert measurement.cost.bpf_ns == measurement.off_cpu.hook_ns + measurement.off_cpu.stacks_ns
    metrics = AgentMetrics(lambda: engine.snapshot, lambda: True).collect()
    blocks = {
        sample.labels["outcome"]: sample.value
        for metric in metrics
        for sample in metric.samples
        if sample.name == "fleetprof_agent_blocks_total"
    }
    assert blocks["recorded"] > 0 == blocks["thinned"]
    engine.apply(python=None)
    workload.kill()
    assert not engine.snapshot.report.host.switch_hook and descriptors(kind="bpf_link") == links
