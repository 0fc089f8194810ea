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
from tests.support.rig import Rig, by_pid, descriptors, reader_stopped, spec
from tests.support.workloads import built

pytestmark = pytest.mark.bpf


@not_emulated.TICK_RATE
def test_a_child_cgroup_made_later_is_included_and_so_is_a_move_into_one(rig, yard):
    rig.apply(p=spec(cgroups=[yard.cgroup("app")]))
    late = yard.start("app/made/later", "split", 0, 0.5)
    cpu_s = late.finish()
    mover = yard.start("elsewhere", "split")
    yard.move(mover, "app/another")
    rig.wait(lambda: by_pid(rig.counts("p"))[mover.pid])
    rig.stop()

    assert by_pid(rig.counts("p"))[late.pid] == cpu_s.ticks(997, rel=0.1)


def test_a_missing_cgroup_means_no_timer_until_it_appears(rig, yard):
    path = yard.path("not/yet")
    rig.apply(p=spec(cgroups=[path], collection={"interval": "5m"}))
    report = rig.report("p")
    assert (report.state, report.targets) == ("NoTargets", 0)
    assert path in report.notices[0].message
    assert descriptors(kind="perf_event") == 0

    for _ in range(2):  # The second is another cgroup of the same name.
        yard.cgroup("not/yet")
        rig.wait(lambda: rig.report("p").state == "Profiling")
        workload = yard.start("not/yet", "split", 0, 0.2)
        workload.finish()
        yard.tree.dissolve(yard.path("not"))
        rig.wait(lambda: rig.report("p").state == "NoTargets")
        assert descriptors(kind="perf_event") == 0
    rig.stop()
    assert by_pid(rig.counts("p"))[workload.pid] > 150


def test_exclude_wins_over_all_cgroups_and_pids(rig, yard):
    kept = yard.start("app", "split")
    secret = yard.start("app/vault/inner", "split")
    exclude = {"cgroups": [yard.path("app/vault")]}
    rig.apply(
        everything=spec(all=True, exclude=exclude),
        cgroups=spec(cgroups=[yard.path("app"), yard.path("app/vault/inner")], exclude=exclude),
        pids=spec(pids=[kept.pid, secret.pid], exclude=exclude),
        witness=spec(pids=[secret.pid]),
    )
    rig.wait_for_samples("witness", 200)
    reports = rig.stop()

    for name in ("everything", "cgroups", "pids"):
        assert set(by_pid(rig.counts(name))) == {kept.pid}
    assert reports["pids"].notices[0].message == f"Excluded: PID {secret.pid}."


def test_an_excluded_cgroup_that_is_made_later_has_not_one_sample(rig, yard, monkeypatch):
    """Injected fault: the engine's thread is held up, and so hears of no new cgroup."""
    kept = [yard.start(cgroup, "bursts") for cgroup in ("", "app", "app/old")]
    yard.cgroup("app/restarted")
    later = ["app/vault", "app/restarted", "deep/er/vault"]
    exclude = {"cgroups": [yard.path(each) for each in later]}
    rig.apply(p=spec(all=True, exclude=exclude), witness=spec(all=True))
    with reader_stopped(monkeypatch) as is_held:
        assert is_held.wait(60)
        yard.tree.dissolve(yard.path("app/restarted"))
        secrets = [yard.start(cgroup, "split", 0, 0.05) for cgroup in later]
        sibling = yard.start("app/new", "bursts")
        for each in secrets:
            each.finish()
    wanted = {each.pid for each in (*kept, sibling)}
    rig.wait(lambda: by_pid(rig.counts("p")).keys() >= wanted)
    rig.stop()

    assert by_pid(rig.counts("p")).keys() == wanted
    assert by_pid(rig.counts("witness")).keys() >= {each.pid for each in secrets}


def test_nothing_outside_the_cgroup_root_is_sampled(yard):
    inside = yard.start("node/app", "split")
    outside = yard.start("beside", "split")
    with Rig(yard.path("node")) as rig:
        rig.apply(
            everything=spec(all=True),
            above=spec(cgroups=[yard.root]),
            beside=spec(cgroups=[yard.path("beside")], pids=[outside.pid]),
        )
        rig.wait_for_samples("everything", 200)
        reports = rig.stop()

    assert set(by_pid(rig.counts("everything"))) == set(by_pid(rig.counts("above"))) == {inside.pid}
    assert reports["beside"].state == "NoTargets"
    assert "--cgroup-root" in reports["beside"].notices[0].message


def test_a_pid_that_exits_leaves_zero_targets_and_no_timer(rig, yard):
    target = yard.hold("app", built("shapes"), "split", 0, 0.1)
    rig.apply(p=spec(pids=[target.pid]))
    target.go().finish()
    rig.wait(lambda: rig.report("p").state == "NoTargets")

    assert rig.report("p").notices[0].message == f"Exited: PID {target.pid}."
    assert descriptors(kind="perf_event") == 0


def test_a_pid_means_the_process_that_it_first_meant(yard):
    pid = yard.start("app", "split").pid
    start = read_stat(pid).start_ticks
    resolve = Resolver(yard.root, speaks_for_node=True).resolve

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


def test_a_missing_cgroup_root_is_a_problem_and_not_the_whole_machine(yard):
    with pytest.raises(ProblemError, match="does not exist"):
        Resolver(yard.path("absent"), speaks_for_node=True).root_id()
