"""On Debian's own kernel, whose verifier is strict, in a machine that is ours to change.

The CPUs are emulated and slow, so these tests check what is sampled, and little of how often.
"""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from fleetprof.profiles.model import TRUNCATED, FrameKind
from fleetprof.profiles.pprof import read_profile
from tests.support.cli import FLEETPROF
from tests.support.engine import (
    LiveEngine,
    by_leaf,
    by_pid,
    counts_of,
    descriptors,
    names,
    spec,
    tally,
    user_names,
)
from tests.support.settings import changed
from tests.support.workloads import Workloads, built

pytestmark = pytest.mark.bpf
CPU_1 = "/sys/devices/system/cpu/cpu1/online"


@pytest.fixture(scope="module")
def running():
    """One engine for several tests, since starting one is slow here."""
    with Workloads() as workloads, LiveEngine(workloads.root) as engine:
        yield workloads, engine


@pytest.fixture
def start(running):
    """Starts workloads that end with the test."""
    with contextlib.ExitStack() as stack:

        def started(*arguments, **options):
            workload = running[0].start(*arguments, **options)
            stack.callback(workload.kill)
            # Or the symbol worker would take minutes here.
            os.setpriority(os.PRIO_PROCESS, workload.pid, 19)
            return workload

        yield started


@pytest.fixture
def engine(running):
    engine = running[1]
    yield engine
    engine.apply(**dict.fromkeys(report.uid for report in engine.snapshot.report.policies))


def test_the_full_programs_load_and_sample(running, engine, start):
    deep, other = start("app", "deep", 200), start("other", "kernel")
    engine.apply(
        by_cgroup=spec(hz=97, depth=512, cgroups=[running[0].path("app")]),
        cut=spec(hz=97, depth=16, pids=[deep.pid]),
        rest=spec(hz=53, all=True, exclude={"cgroups": [running[0].path("app")]}),
    )
    assert set(engine.snapshot.report.host.features) == {"BPF", "BTF", "CgroupV2"}
    assert engine.snapshot.report.host.tick_cost_ns > 0

    def has(name, check):
        return lambda: any(map(check, engine.counts(name)))

    whole = ["leaf", *["descend"] * 200, "main"]
    engine.wait(has("by_cgroup", lambda stack: names(stack)[:202] == whole))
    engine.wait(has("cut", lambda stack: names(stack) == [*whole[:16], TRUNCATED.name]))
    engine.wait(has("rest", lambda stack: "vfs_read" in names(stack, FrameKind.KERNEL)))
    assert (
        set(by_pid(engine.counts("by_cgroup"))) == set(by_pid(engine.counts("cut"))) == {deep.pid}
    )
    assert set(by_pid(engine.counts("rest"))) == {other.pid}


def test_stacks_without_frame_pointers_are_unwound_by_table(running, engine):
    program = built("frameless", "-O2", "-fomit-frame-pointer")
    shapes = {
        ("signal",): ["leaf", "on_signal", "interrupted", "take_signal", "main"],
        ("deep", 500): ["leaf", *["descend"] * 500, "main"],
    }
    pointers = spec(hz=53, kernel=False, all=True)
    pointers["sampling"]["unwind"] = "FramePointer"
    engine.apply(tables=spec(hz=53, depth=512, kernel=False, all=True), pointers=pointers)

    def chains():
        whole = [stack for stack in engine.counts("tables") if stack.frames[-1].name == "_start"]
        return [[f.name for f in stack.frames[:-1] if f.binary == program] for stack in whole]

    for arguments, chain in shapes.items():
        workload = running[0].hold("app", program, *arguments).go()
        os.setpriority(os.PRIO_PROCESS, workload.pid, 19)
        try:
            engine.wait(lambda chain=chain: chain in chains())
        finally:
            workload.kill()
    assert engine.profiles["pointers"].ledger.recorded > 0
    assert not any(
        "main" in names(stack) for stack in engine.counts("pointers") if names(stack)[0] == "leaf"
    )


def test_python_frames_are_read(running, engine):
    engine.apply(python=spec(hz=53, kernel=False, all=True))
    source = "def inner():\n    while True: pass\ndef outer(): inner()\nouter()"
    workload = running[0].hold("app", "/usr/bin/python3", "-S", "-c", source).go()
    os.setpriority(os.PRIO_PROCESS, workload.pid, 19)

    def chains():
        return [names(stack, FrameKind.PYTHON) for stack in engine.counts("python")]

    try:
        engine.wait(lambda: ["inner", "outer", "<module>"] in chains())
    finally:
        workload.kill()


def test_a_full_quota_is_counted(engine, start):
    start("app", "many", 20)
    engine.apply(small=spec(hz=97, all=True, collection={"maxStacks": 2, "autoGrow": False}))
    engine.wait(lambda: engine.profiles["small"].ledger.map_full > 50)
    assert engine.profiles["small"].ledger.balanced


def test_a_stream_has_every_sample_and_a_small_quota_grows(engine, start):
    target = start("app", "many", 20)
    engine.apply(
        stream=spec(hz=97, all=True, collection={"mode": "Stream", "bufferPages": 1}),
        growing=spec(hz=97, all=True, collection={"maxStacks": 16}),
    )
    engine.wait_for_samples("stream", 300)
    interval = engine.profiles["stream"].intervals[0]
    threads = [thread for samples in interval.timeline.values() for _, thread in samples]
    assert threads == [target.pid] * interval.ledger.recorded
    assert engine.report("growing").max_stacks > 16


def test_a_cpu_that_goes_and_comes_back_is_sampled_again(engine, start):
    streamed = spec(hz=97, all=True, collection={"mode": "Stream"})
    engine.apply(hotplug=spec(hz=97, all=True), streamed=streamed)
    with changed(CPU_1, 0):
        engine.wait(lambda: engine.snapshot.report.host.online_cpus == 1)
        assert engine.snapshot.report.host.timers == 1
        engine.wait(lambda: descriptors(kind="perf_event") == 2, "one timer and one Stream buffer")
        engine.apply(hotplug=spec(hz=97, all=True))
        engine.wait(lambda: engine.report("hotplug").HasField("measurement"))
        measurement = engine.report("hotplug").measurement
        assert measurement.capacity_ns == measurement.window_ns
    for _ in range(2):  # The second time, it may be back before the agent looks.
        pinned = start("app", "split", cpu=1)
        engine.wait(lambda pid=pinned.pid: by_pid(engine.counts("hotplug"))[pid] > 20)
        engine.wait(lambda pid=pinned.pid: by_pid(engine.counts("streamed"))[pid] > 20)
        pinned.kill()
        with changed(CPU_1, 0):
            pass


def test_a_rate_limit_that_is_lowered_later_is_followed_and_explained(engine, start):
    start("app", "split")
    engine.apply(limited=spec(hz=499, all=True))
    with changed("/proc/sys/kernel/perf_event_max_sample_rate", 400):
        engine.wait(lambda: engine.report("limited").frequency_hz == 300)
        assert "perf_event_max_sample_rate (400)" in engine.report("limited").notices[0].message
        engine.wait_for_samples("limited", 100)
    engine.wait(lambda: engine.report("limited").frequency_hz == 499)


def test_ticks_that_the_kernel_withholds_are_counted_as_missed(engine, start):
    """The limit falls in the middle of an interval, and the kernel throttles the timer."""
    start("app", "split")
    engine.apply(withheld=spec(hz=1999, all=True, collection={"interval": "5s"}))
    with changed("/proc/sys/kernel/perf_event_max_sample_rate", 250):
        engine.wait(lambda: engine.profiles["withheld"].intervals)
    ledger = engine.profiles["withheld"].intervals[0].ledger
    assert ledger.missed > ledger.recorded > 0


def record(tmp_path, *wrapper):
    argv = [*wrapper, *FLEETPROF, "record", "--hz", "97"]
    argv += ["--max-node-tax", "100%", "--unwind", "FramePointer"]
    argv += ["--depth", "200", "--out", tmp_path, "--", built("shapes"), "deep", "150", "2"]
    result = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert result.returncode in (0, 3), result.stderr
    status = json.loads((tmp_path / "profile.status.json").read_text())
    return status, counts_of(read_profile(tmp_path / "profile.oncpu.pb.gz"))


def test_the_programs_for_a_nested_pid_namespace_load_and_sample(tmp_path):
    with changed("/proc/sys/kernel/kptr_restrict", 2):
        status, counts = record(tmp_path, "unshare", "--pid", "--fork", "--mount-proc")
    assert status["stackDepth"] == 200
    assert len(user_names(counts.most_common(1)[0][0])) > 150
    assert "kptr_restrict" in status["conditions"][0]["message"]


@pytest.fixture(scope="module")
def lockdown():
    subprocess.run(["mount", "-t", "securityfs", "none", "/sys/kernel/security"], check=True)
    Path("/sys/kernel/security/lockdown").write_text("confidentiality")


@pytest.mark.irreversible
def test_under_lockdown_what_can_work_does(lockdown, workloads):
    with LiveEngine(workloads.root) as engine:
        engine.apply(p=spec(hz=97, depth=200, all=True))
        os.setpriority(os.PRIO_PROCESS, workloads.start("app", "deep", 150).pid, 19)
        engine.wait(lambda: by_leaf(engine.counts("p"))["leaf"] > 100)
        engine.wait(
            lambda: tally(engine.counts("p"), lambda stack: stack.frames[-1])[TRUNCATED] > 100
        )
        assert engine.report("p").stack_depth == 126
        assert "lockdown" in " ".join(engine.notices("p").values())


@pytest.mark.slow
@pytest.mark.irreversible
def test_under_lockdown_record_says_what_is_missing(lockdown, tmp_path):
    status, counts = record(tmp_path)

    assert by_leaf(counts)["leaf"] > 100, status["conditions"][0]["message"]
    assert status["stackDepth"] == 126
    assert tally(counts, lambda stack: stack.frames[-1])[TRUNCATED] > 100
    assert "lockdown" in status["conditions"][0]["message"]
