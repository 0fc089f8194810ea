"""Off-CPU profiles of threads that were blocked before a policy covered them."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from benchmarks.sampler import bare_sampler
from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, FrameKind
from fleetprof_agent.collectors.offcpu import census, sleeping_stacks
from fleetprof_agent.collectors.offcpu.iterator import ThreadIterator
from fleetprof_agent.collectors.offcpu.settings import OffCpuSettings
from fleetprof_agent.collectors.offcpu.thread_memory import SleepingThread
from fleetprof_agent.collectors.plan import Plan
from fleetprof_agent.system.pacing import Pace
from fleetprof_agent.unwind.stops import Stop, StoppedError
from tests.support.engine import LiveEngine, by_pid, counts_of, names, tally, user_names
from tests.support.sampling import OFF_CPU, plan_of, slot_for
from tests.support.sleepers import (
    Sleeper,
    blocked_ns,
    hang,
    hung_program,
    hung_threads,
    kernel_names,
    off_cpu_spec,
    read_out,
)
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
STREAM = {"mode": "Stream"}
DEADLOCKED = ("left_first", "right_first", "main")
ROUNDING_NS = 1000

PYTHON = """
import ctypes, threading
def stick(lock):
    ctypes.CDLL(None).prctl(15, b"stuck")
    lock.acquire()
def pay(lock): stick(lock)
def ship(lock): sorted([lock], key=stick)
held = threading.Lock()
held.acquire()
for work in (pay, ship): threading.Thread(target=work, args=[held]).start()
stick(held)
"""


@pytest.fixture(scope="module")
def running():
    with pytest.MonkeyPatch.context() as patch, Workloads() as workloads:
        # Other tests' moves between cgroups would use up what the census is allowed.
        patch.setattr(census, "Pace", lambda *_, **__: Pace(burst_s=1e6))
        patch.setattr(census, "_RETRY_NS", 0)
        with LiveEngine(workloads.root) as engine:
            yield workloads, engine


@pytest.fixture
def workloads(running):
    return running[0]


@pytest.fixture
def engine(running):
    engine = running[1]
    yield engine
    engine.apply(**dict.fromkeys(report.uid for report in engine.snapshot.report.policies))
    for profile in engine.blocks.values():
        assert all(interval.ledger.balanced for interval in profile.intervals)
        assert not profile.ledger.dropped


def finish(engine, *policies):
    """Their profiles, once they have been removed and all of them is written."""
    read_out(engine, *policies)
    removed_ns = time.time_ns()
    engine.apply(**dict.fromkeys(policies))
    profiles = [engine.blocks[name] for name in policies]
    engine.wait(lambda: all(end_ns(each) > removed_ns for each in profiles), "the last parts")
    return profiles


def end_ns(profile):
    return profile.intervals[-1].start_ns + profile.intervals[-1].duration_ns


def whole_time(profile):
    return pytest.approx(sum(each.duration_ns for each in profile.intervals), abs=ROUNDING_NS)


def causes_of(engine, policy):
    stops = engine.wait(lambda: engine.report(policy).measurement.quality.stops, "a cause")
    return [each.cause for each in stops]


def switches(pid):
    return {
        thread: (status["voluntary_ctxt_switches"], status["nonvoluntary_ctxt_switches"])
        for thread, status in hung_threads(pid).items()
    }


def test_every_thread_of_a_deadlock_shows_for_the_whole_time_and_none_is_woken(workloads, engine):
    hung = hang(workloads, "deadlock", 3, hung_program(), "beside")
    before, target = switches(hung.pid), {"pids": [hung.pid]}
    engine.apply(
        counted=off_cpu_spec(both=True, hz=19, **target),
        streamed=off_cpu_spec(collection=STREAM, **target),
        shallow=off_cpu_spec(depth=2, kernel=False, **target),
    )
    counted, streamed, shallow = finish(engine, "counted", "streamed", "shallow")

    assert switches(hung.pid) == before
    for profile in (counted, streamed):
        assert [blocked_ns(profile, each) for each in DEADLOCKED] == [whole_time(profile)] * 3
        assert blocked_ns(profile, "heartbeat") > 0
        for stack in (each for each in counts_of(profile) if "heartbeat" not in names(each)):
            if {*DEADLOCKED} & {*names(stack)}:
                assert INCOMPLETE not in stack.frames and stack.state == "sleeping"
                assert any("futex" in name for name in kernel_names(stack))
    timelines = (each for interval in streamed.intervals for each in interval.timeline.values())
    by_thread = Counter()
    for _, thread, weight_ns in (entry for each in timelines for entry in each):
        by_thread[thread] += weight_ns
    assert [by_thread[thread] for thread in before] == [whole_time(streamed)] * 3
    cut = [stack for stack in counts_of(shallow) if TRUNCATED in stack.frames]
    assert {len(stack.frames) for stack in cut} == {3}
    assert sum(counts_of(shallow)[stack] for stack in cut) >= whole_time(shallow).expected * 3


@pytest.mark.not_emulated("gdb takes minutes there")
@pytest.mark.parametrize(("threads", "shape"), [(3, ["deadlock"]), (1, ["deep", 200])])
def test_stacks_have_the_frames_that_gdb_finds(workloads, engine, threads, shape):
    hung = hang(workloads, "gdb", threads, hung_program(), *shape)
    engine.apply(**{shape[0]: off_cpu_spec(depth=512, pids=[hung.pid])})
    (profile,) = finish(engine, shape[0])
    # Without debug files, which would add frames for inlined calls and tail calls.
    settings = ("debug-file-directory /none", "debuginfod enabled off", "backtrace past-main on")
    argv = ["gdb", "-nx", "-batch", *(f"-iex=set {each}" for each in settings), f"-p={hung.pid}"]
    printed = subprocess.check_output([*argv, "-ex=thread apply all bt"], text=True)

    own = {*DEADLOCKED, "take_both", "descend", "_start"}
    found = (
        re.findall(r"^#.* (\S+) \(", each, re.MULTILINE) for each in printed.split("\nThread ")
    )
    expected, ours = list(found)[1:], list(map(user_names, counts_of(profile)))
    assert len(expected) == threads

    def outlines(stacks):
        return sorted([name if name in own else "" for name in each] for each in stacks)

    assert outlines(ours) == outlines(expected)


def test_a_hung_python_program_has_its_python_frames(workloads, engine):
    hung = hang(workloads, "python", 3, sys.executable, "-S", "-c", PYTHON)
    wait_for(lambda: switches(hung.pid) == (time.sleep(0.1), switches(hung.pid))[1], 60, "the GIL")
    engine.apply(python=off_cpu_spec(pids=[hung.pid]))
    (profile,) = finish(engine, "python")

    chains = tally(counts_of(profile), lambda stack: tuple(names(stack, FrameKind.PYTHON)[:2]))
    assert chains == {("stick", each): whole_time(profile) for each in ("pay", "ship", "<module>")}
    assert not any(INCOMPLETE in stack.frames for stack in counts_of(profile))


def test_a_crowd_is_read_whole_and_then_shares_one_stack(workloads, engine):
    crowd = 600
    hung = hang(workloads, "crowd", crowd + 1, hung_program(), "crowd", crowd)
    engine.apply(crowd=off_cpu_spec(collection=STREAM, pids=[hung.pid]))
    waits = engine.sampler.collectors[OFF_CPU].open_blocks._open
    engine.wait(lambda: len({each.stack for each in list(waits.values())}) == 2, "two stacks")
    (profile,) = finish(engine, "crowd")
    hung.kill()

    assert blocked_ns(profile, "idle_worker") / crowd == whole_time(profile)
    assert profile.ledger.recorded == crowd + 1
    for interval in profile.intervals:
        entries = [entry for each in interval.timeline.values() for entry in each]
        assert sum(weight_ns for *_, weight_ns in entries) == interval.counts.total()
    assert engine.sampler.finisher.room.bytes == 0


def test_threads_that_find_no_room_are_read_by_a_later_census(workloads, engine, monkeypatch):
    monkeypatch.setattr(sleeping_stacks, "_MAX_UNREAD_PER_TENANT", 0)
    hung = hang(workloads, "cramped", 7, hung_program(), "crowd", 6)
    engine.apply(cramped=off_cpu_spec(pids=[hung.pid]))
    assert causes_of(engine, "cramped") == [Stop.NO_ROOM_TO_KEEP]
    monkeypatch.undo()
    engine.wait(lambda: blocked_ns(engine.blocks["cramped"], "idle_worker"), "another census")
    (profile,) = finish(engine, "cramped")
    assert counts_of(profile).total() / 7 == whole_time(profile)


def test_threads_are_read_though_the_first_has_ended(workloads, engine):
    hung = hang(workloads, "orphans", 2, hung_program(), "orphans")
    engine.apply(orphans=off_cpu_spec(cgroups=[workloads.path("orphans")]))
    (profile,) = finish(engine, "orphans")
    assert blocked_ns(profile, "take_both", pid=hung.pid) / 2 == whole_time(profile)


def test_a_wait_that_was_found_ends_when_the_thread_wakes(workloads, engine, tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    sleeper = Sleeper(workloads, "fifo", "fifo", fifo).go()
    sleeper.workload.go()
    wchan = Path(f"/proc/{sleeper.pid}/wchan")
    wait_for(lambda: wchan.read_text() in ("wait_for_partner", "fifo_open"), 60)
    engine.apply(fifo=off_cpu_spec(collection=STREAM, cgroups=[workloads.path("fifo")]))
    read_out(engine, "fifo")
    before_ns = time.time_ns()
    os.close(os.open(fifo, os.O_WRONLY))
    after_ns = time.time_ns()
    sleeper.finish()
    (profile,) = finish(engine, "fifo")

    woken_ns = profile.intervals[0].start_ns + blocked_ns(profile, "wait_for_writer", "sleeping")
    assert before_ns - 2e6 < woken_ns < after_ns + 2e6


def test_edits_keep_the_threads_that_are_still_targets(workloads, engine):
    app = workloads.cgroup("edited")
    kept, dropped = (
        hang(workloads, f"edited/{name}", 3, hung_program(), "deadlock") for name in ("a", "b")
    )
    engine.apply(edited=off_cpu_spec(cgroups=[app]))
    read_out(engine, "edited")
    engine.apply(edited=off_cpu_spec("2ms", cgroups=[app], exclude={"cgroups": [f"{app}/b"]}))
    edited_ns = time.time_ns()
    engine.apply(edited=off_cpu_spec(kernel=False, collection=STREAM, cgroups=[f"{app}/a"]))
    last_edit_ns = time.time_ns()
    read_out(engine, "edited")
    (profile,) = finish(engine, "edited")

    assert [blocked_ns(profile, each, pid=kept.pid) for each in DEADLOCKED] == [
        whole_time(profile)
    ] * 3
    first_ns = profile.intervals[0].start_ns
    assert 0 < blocked_ns(profile, "main", pid=dropped.pid) < edited_ns - first_ns
    later = counts_of(profile, since_ns=last_edit_ns)
    assert len(later) == 3 and not any(map(kernel_names, later))
    assert profile.ledger.recorded == 6


def test_a_resumed_policy_finds_them_again_and_leaves_out_its_suspension(workloads, engine):
    target = {"pids": [hang(workloads, "resumed", 3, hung_program(), "deadlock").pid]}
    engine.apply(resumed=off_cpu_spec(**target), other=off_cpu_spec(**target))
    engine.apply(resumed=off_cpu_spec(more={"suspend": True}, **target))
    read_out(engine, "other")
    engine.apply(resumed=off_cpu_spec(**target))
    resumed, other = finish(engine, "resumed", "other")
    assert blocked_ns(resumed, "main") == whole_time(resumed)
    assert blocked_ns(resumed, "main") < blocked_ns(other, "main") == whole_time(other)


def test_a_process_counts_while_it_is_in_a_target_and_no_other_is_read(
    workloads, engine, monkeypatch
):
    read, copy = set(), SleepingThread.copy
    monkeypatch.setattr(
        SleepingThread, "copy", lambda self, pages: (read.add(self.pid), copy(self, pages))[1]
    )
    app = workloads.cgroup("moved")
    mover = hang(workloads, "elsewhere", 3, hung_program(), "deadlock")
    hang(workloads, "moved/secret", 3, hung_program(), "deadlock")
    with Workloads() as outside_the_root:
        stranger = hang(outside_the_root, "", 3, hung_program(), "deadlock")
        target = {"cgroups": [app], "exclude": {"cgroups": [f"{app}/secret"]}}
        engine.apply(moved=off_cpu_spec(pids=[stranger.pid], **target))
        read_out(engine, "moved")
        assert not read
        moves_ns = []
        for cgroup in ("moved", "elsewhere"):
            moves_ns.append(time.monotonic_ns())
            workloads.move(mover, cgroup)
            moves_ns.append(time.monotonic_ns())
            engine.wait(lambda: blocked_ns(engine.blocks["moved"], "main"), "the process")
            read_out(engine, "moved")
        (profile,) = finish(engine, "moved")

    assert read == set(by_pid(counts_of(profile))) == {mover.pid}
    assert moves_ns[2] - moves_ns[1] <= blocked_ns(profile, "main") <= moves_ns[3] - moves_ns[0]


@pytest.mark.parametrize("cause", [Stop.THREAD_RAN, Stop.MEMORY_NOT_READ])
def test_a_stack_that_cannot_be_read_keeps_its_time_and_says_why(
    workloads, engine, monkeypatch, cause
):
    """Injected fault: each copy fails."""

    def fail(*_):
        raise StoppedError(cause)

    monkeypatch.setattr(SleepingThread, "copy", fail)
    hung = hang(workloads, "unread", 3, hung_program(), "deadlock")
    engine.apply(**{cause: off_cpu_spec(pids=[hung.pid])})
    assert causes_of(engine, cause) == [cause]
    assert all(INCOMPLETE in stack.frames for stack in counts_of(engine.blocks[cause]))
    monkeypatch.undo()
    if cause is Stop.MEMORY_NOT_READ:
        engine.wait(lambda: blocked_ns(engine.blocks[cause], "main"), "another try")
    (profile,) = finish(engine, cause)
    assert counts_of(profile).total() / 3 == whole_time(profile)


def test_a_process_whose_memory_hangs_holds_up_no_other(workloads, engine, monkeypatch):
    """Injected fault: a read of its memory waits, as it does while its mappings are locked."""
    locked, _ = (hang(workloads, "locked", 3, hung_program(), "deadlock") for _ in range(2))
    released, copy = threading.Event(), SleepingThread.copy

    def copy_or_wait(thread, pages):
        if thread.pid == locked.pid:
            released.wait()
        return copy(thread, pages)

    monkeypatch.setattr(SleepingThread, "copy", copy_or_wait)
    try:
        engine.apply(locked=off_cpu_spec(cgroups=[workloads.path("locked")]))
        assert causes_of(engine, "locked") == [Stop.MEMORY_NOT_READ]
        (profile,) = finish(engine, "locked")
    finally:
        released.set()
    assert blocked_ns(profile, "left_first") == whole_time(profile)
    assert by_pid(counts_of(profile))[locked.pid] / 3 == whole_time(profile)


def test_a_kernel_that_lists_no_threads_is_reported(workloads, engine, monkeypatch):
    """Injected fault."""

    def refuse(_):
        raise PermissionError("no iterators")

    monkeypatch.setattr(ThreadIterator, "start", refuse)
    engine.apply(refused=off_cpu_spec(cgroups=[workloads.cgroup("refused")]))
    assert "no iterators" in engine.notices("refused")["SleepersNotFound"]


def test_thinning_passes_over_none_that_are_found(workloads):
    hung = hang(workloads, "thinned", 41, hung_program(), "crowd", 40)
    thinned = plan_of(thinned=slot_for(hung.pid, blocks=OffCpuSettings(10**6, one_in=16)))
    with bare_sampler() as sampler:
        sampler.load(OFF_CPU)
        started_s = sampler.swap(thinned).swapped_at_s
        wait_for(lambda: sampler.attend() or len(sampler.collectors[OFF_CPU].open_blocks) == 41, 60)
        reading = sampler.swap(Plan())
    counts = reading.policies["thinned"][OFF_CPU].counts
    assert sum(counts.values()) / 41e9 == pytest.approx(reading.swapped_at_s - started_s)
