"""Which processes a target reaches, on the real cgroup hierarchy."""

import os
import subprocess
import threading

import pytest

from fleetprof.api.policy import Target
from fleetprof_agent.process.stat import read_stat
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.targets.resolver import Resolver, pin_processes
from tests.support import not_emulated
from tests.support.engine import LiveEngine, by_pid, descriptors, reader_stopped, spec
from tests.support.workloads import built

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


@not_emulated.TICK_RATE
@pytest.mark.alone
def test_a_child_cgroup_made_later_is_included_and_so_is_a_move_into_one(engine, workloads):
    engine.apply(p=spec(cgroups=[workloads.cgroup("app")]))
    late = workloads.start("app/made/later", "split", 0, 0.5)
    cpu_s = late.finish()
    mover = workloads.start("elsewhere", "split")
    workloads.move(mover, "app/another")
    engine.wait(lambda: by_pid(engine.counts("p"))[mover.pid])
    engine.stop()

    assert by_pid(engine.counts("p"))[late.pid] == cpu_s.ticks(997, rel=0.1)


@pytest.mark.alone
def test_a_missing_cgroup_means_no_timer_until_it_appears(engine, workloads):
    path = workloads.path("not/yet")
    engine.apply(p=spec(cgroups=[path], collection={"interval": "5m"}))
    report = engine.report("p")
    assert (report.state, report.targets) == ("NoTargets", 0)
    assert path in report.notices[0].message
    assert descriptors(kind="perf_event") == 0

    for _ in range(2):  # The second is another cgroup of the same name.
        workloads.cgroup("not/yet")
        engine.wait(lambda: engine.report("p").state == "Profiling")
        workload = workloads.start("not/yet", "split", 0, 0.2)
        workload.finish()
        workloads.tree.dissolve(workloads.path("not"))
        engine.wait(lambda: engine.report("p").state == "NoTargets")
        assert descriptors(kind="perf_event") == 0
    engine.stop()
    assert by_pid(engine.counts("p"))[workload.pid] > 150


def test_exclude_wins_over_all_cgroups_and_pids(engine, workloads):
    kept = workloads.start("app", "split")
    secret = workloads.start("app/vault/inner", "split")
    exclude = {"cgroups": [workloads.path("app/vault")]}
    engine.apply(
        everything=spec(all=True, exclude=exclude),
        cgroups=spec(
            cgroups=[workloads.path("app"), workloads.path("app/vault/inner")], exclude=exclude
        ),
        pids=spec(pids=[kept.pid, secret.pid], exclude=exclude),
        witness=spec(pids=[secret.pid]),
    )
    engine.wait_for_samples("witness", 200)
    reports = engine.stop()

    for name in ("everything", "cgroups", "pids"):
        assert set(by_pid(engine.counts(name))) == {kept.pid}
    assert reports["pids"].notices[0].message == f"Excluded: PID {secret.pid}."


def test_an_excluded_cgroup_that_is_made_later_has_not_one_sample(engine, workloads, monkeypatch):
    """Injected fault: the engine's thread is held up, and so hears of no new cgroup."""
    kept = [workloads.start(cgroup, "bursts") for cgroup in ("", "app", "app/old")]
    workloads.cgroup("app/restarted")
    later = ["app/vault", "app/restarted", "deep/er/vault"]
    exclude = {"cgroups": [workloads.path(each) for each in later]}
    engine.apply(p=spec(all=True, exclude=exclude), witness=spec(all=True))
    with reader_stopped(monkeypatch) as is_held:
        assert is_held.wait(60)
        workloads.tree.dissolve(workloads.path("app/restarted"))
        secrets = [workloads.start(cgroup, "split", 0, 0.05) for cgroup in later]
        sibling = workloads.start("app/new", "bursts")
        for each in secrets:
            each.finish()
    wanted = {each.pid for each in (*kept, sibling)}
    engine.wait(lambda: by_pid(engine.counts("p")).keys() >= wanted)
    engine.stop()

    assert by_pid(engine.counts("p")).keys() == wanted
    assert by_pid(engine.counts("witness")).keys() >= {each.pid for each in secrets}


def test_nothing_outside_the_cgroup_root_is_sampled(workloads):
    inside = workloads.start("node/app", "split")
    outside = workloads.start("beside", "split")
    with LiveEngine(workloads.path("node")) as engine:
        engine.apply(
            everything=spec(all=True),
            above=spec(cgroups=[workloads.root]),
            beside=spec(cgroups=[workloads.path("beside")], pids=[outside.pid]),
        )
        engine.wait_for_samples("everything", 200)
        reports = engine.stop()

    assert (
        set(by_pid(engine.counts("everything")))
        == set(by_pid(engine.counts("above")))
        == {inside.pid}
    )
    assert reports["beside"].state == "NoTargets"
    assert "--cgroup-root" in reports["beside"].notices[0].message


def test_a_pid_that_exits_leaves_zero_targets_and_no_timer(engine, workloads):
    target = workloads.hold("app", built("shapes"), "split", 0, 0.1)
    engine.apply(p=spec(pids=[target.pid]))
    target.go().finish()
    engine.wait(lambda: engine.report("p").state == "NoTargets")

    assert engine.report("p").notices[0].message == f"Exited: PID {target.pid}."
    assert descriptors(kind="perf_event") == 0


def test_a_pid_means_the_process_that_it_first_meant(workloads):
    pid = workloads.start("app", "split").pid
    start = read_stat(pid).start_ticks
    resolve = Resolver(workloads.root, speaks_for_node=True).resolve

    assert resolve(Target(pids=[pid]), pin_processes([pid], {})).processes == {(pid, start)}
    for earlier in (start - 1, None):
        assert not resolve(Target(pids=[pid]), pin_processes([pid], {pid: earlier})).count


def test_a_thread_id_is_explained():
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    try:
        pins = pin_processes([thread.native_id], {})
        resolved = Resolver(None, False).resolve(Target(pids=[thread.native_id]), pins)
    finally:
        done.set()
    assert resolved.count == 0
    assert resolved.notices[0].message.startswith("A thread, not a process")


def test_a_process_name_cannot_confuse_the_reading_of_its_start_time(tmp_path):
    os.symlink("/bin/sleep", tmp_path / "a) Z 1 (\n) b")
    with subprocess.Popen([tmp_path / "a) Z 1 (\n) b", "60"]) as process:
        stat = read_stat(process.pid)
        process.kill()
    assert not stat.exited
    assert stat.start_ticks >= read_stat(os.getpid()).start_ticks


def test_a_missing_cgroup_root_is_a_problem_and_not_the_whole_machine(workloads):
    with pytest.raises(ProblemError, match="does not exist"):
        Resolver(workloads.path("absent"), speaks_for_node=True).root_id()
