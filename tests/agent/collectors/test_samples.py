"""What is sampled, and how often, against workloads of known shape."""

import os
import shutil

import pytest

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, FrameKind
from tests.support import not_emulated
from tests.support.engine import by_leaf, by_pid, names, spec, tally, user_names
from tests.support.workloads import built
from tools import waiting

pytestmark = pytest.mark.bpf


def dwarfing_its_start_s():
    """An exec takes far longer under emulation."""
    return 0.5 * waiting.patience


@not_emulated.TICK_RATE
def test_a_known_split_is_found_with_hz_times_cpu_seconds_samples(engine, workloads):
    engine.apply(p=spec(cgroups=[workloads.cgroup("app")]))
    neighbour = workloads.start("other", "split")
    target = workloads.start("app", "split", 0, 3)
    cpu_s = target.finish()
    report = engine.stop()["p"]

    counts = engine.counts("p")
    assert counts.total() == cpu_s.ticks(997, rel=0.05)
    leaves = by_leaf(counts)
    for function, share in (("sixty", 0.6), ("thirty", 0.3), ("ten", 0.1)):
        assert leaves[function] / counts.total() == pytest.approx(share, abs=0.04)
    assert neighbour.pid not in by_pid(counts)
    assert engine.profiles["p"].ledger.filtered > 1000
    assert engine.profiles["p"].ledger.dropped == 0
    hottest, _ = counts.most_common(1)[0]
    assert (hottest.process, names(hottest)[:3]) == ("shapes", ["sixty", "split", "main"])
    assert report.measurement.incomplete < 0.01 * counts.total()


@not_emulated.TICK_RATE
def test_every_cpu_is_sampled_though_the_agent_is_confined_to_one(workloads, request):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        engine = request.getfixturevalue("engine")
    finally:
        os.sched_setaffinity(0, cpus)
    engine.apply(p=spec(all=True))
    for workload in [workloads.start("app", "split", 0, 0.5, cpu=cpu) for cpu in cpus]:
        workload.finish()
    measurement = engine.stop()["p"].measurement

    assert {row.cpu for row in measurement.cpus if row.recorded > 400} == cpus
    assert measurement.capacity_ns == measurement.window_ns * os.sysconf("SC_NPROCESSORS_ONLN")


@not_emulated.TICK_RATE
def test_short_bursts_on_an_idle_cpu_get_their_full_share(engine, workloads):
    engine.apply(p=spec(hz=4999, all=True))
    cpu_s = workloads.start("app", "bursts", 0, 0.25).finish()
    engine.stop()

    assert engine.counts("p").total() == cpu_s.ticks(4999, rel=0.05)
    assert engine.profiles["p"].ledger.dropped == 0


@not_emulated.TICK_RATE
def test_policies_on_one_process_each_get_their_own_whole_profile(engine, workloads):
    engine.apply(
        shallow=spec(hz=997, depth=16, all=True),
        deep=spec(hz=997, depth=512, all=True),
        slow=spec(hz=499, depth=300, all=True),
        elsewhere=spec(hz=997, cgroups=[workloads.cgroup("empty")]),
    )
    assert engine.snapshot.report.host.timers == 2 * os.sysconf("SC_NPROCESSORS_ONLN")
    cpu_s = workloads.start("app", "deep", 400, 2).finish()
    reports = engine.stop()

    for name, hz, depth in (("shallow", 997, 16), ("slow", 499, 300)):
        counts = engine.counts(name)
        assert counts.total() == cpu_s.ticks(hz, rel=0.05)
        assert max(len(user_names(stack)) for stack in counts) == depth
        cut = tally(counts, lambda stack: stack.frames[-1])[TRUNCATED]
        assert cut == reports[name].measurement.truncated > 0.95 * counts.total()
    hottest, _ = engine.counts("deep").most_common(1)[0]
    assert names(hottest)[:402] == ["leaf", *["descend"] * 400, "main"]
    assert reports["deep"].measurement.truncated == 0
    assert engine.counts("deep").total() == engine.counts("shallow").total()
    assert not engine.counts("elsewhere")
    # A deep neighbour on the same timer does not make the shallow policy dearer.
    costs = {name: report.measurement.cost.bpf_ns for name, report in reports.items()}
    assert costs["elsewhere"] < costs["shallow"] < costs["deep"]


@pytest.mark.shares
def test_kernel_frames_are_named_and_only_there_when_asked_for(engine, workloads):
    engine.apply(both=spec(all=True), user=spec(kernel=False, all=True))
    workloads.start("app", "kernel", 0, dwarfing_its_start_s()).finish()
    engine.stop()

    both = engine.counts("both")
    in_read = tally(both, lambda stack: "vfs_read" in names(stack, FrameKind.KERNEL))
    assert in_read[True] > 0.7 * both.total()
    assert "main" in user_names(both.most_common(1)[0][0])
    assert engine.counts("user").total() == both.total()
    assert not any(names(stack, FrameKind.KERNEL) for stack in engine.counts("user"))


def test_a_target_is_followed_through_threads_fork_dlopen_and_exec(engine, workloads, tmp_path):
    successor = shutil.copy(built("shapes"), tmp_path / "successor")
    library = built("library", "-shared", "-fPIC")
    target = workloads.hold("app", built("shapes"), "change", library, successor, "split", 0, 1.2)
    engine.apply(by_cgroup=spec(all=True), by_pid=spec(pids=[target.pid]))
    target.go().finish()
    engine.stop()

    def places(name):
        counts = {stack: count for stack, count in engine.counts(name).items() if user_names(stack)}
        leaves = tally(
            counts, lambda stack: next(f for f in stack.frames if f.kind is FrameKind.NATIVE)
        )
        return {(os.path.basename(f.binary), f.name) for f, n in leaves.items() if n > 100}

    own = {("shapes", "leaf"), ("shapes", "in_thread"), ("library", "in_library")}
    own.add(("successor", "sixty"))
    assert places("by_cgroup") >= {*own, ("shapes", "in_child")}
    assert places("by_pid") >= own
    assert set(by_pid(engine.counts("by_pid"))) == {target.pid}


def test_a_process_that_lives_half_a_second_gets_names_though_its_file_is_gone(
    engine, workloads, tmp_path
):
    engine.apply(p=spec(hz=19, all=True, collection={"interval": "5m"}))
    program = shutil.copy(built("shapes"), tmp_path / "fleeting")
    workloads.hold("app", program, "deep", 3, 0.5).go().finish()
    os.unlink(program)
    engine.stop()

    hottest, _ = engine.counts("p").most_common(1)[0]
    assert (hottest.process, user_names(hottest)[:2]) == ("fleeting", ["leaf", "descend"])


@pytest.mark.shares
def test_a_stack_without_frame_pointers_is_marked_and_counted(engine, workloads):
    policy = spec(kernel=False, all=True)
    policy["sampling"]["unwind"] = "FramePointer"
    engine.apply(p=policy)
    program = built("shapes", "-O2", "-fomit-frame-pointer")
    workloads.hold("app", program, "deep", 30, dwarfing_its_start_s()).go().finish()
    report = engine.stop()["p"]

    counts = engine.counts("p")
    marked = tally(counts, lambda stack: stack.frames[-1])[INCOMPLETE]
    assert marked == report.measurement.incomplete > 0.9 * counts.total()
