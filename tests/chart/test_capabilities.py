"""The chart's capabilities are enough, something breaks without each, and the rest are dropped."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fleetprof.profiles.pprof import read_profile
from tests.support.capabilities import (
    DEFAULTS,
    Agent,
    hang_a_stranger,
    held_by,
    holding,
    mainline_paranoia,
    record,
    start_a_stranger,
    without,
)
from tests.support.cli import fleetprof
from tests.support.engine import spec
from tests.support.sleepers import blocked_ns
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
USER_FUNCTION, KERNEL_FUNCTION = "main", "vfs_read"

PARSER = """
import os, signal
from fleetprof_agent.system.confinement import confine

(told, tell), (released, release) = os.pipe(), os.pipe()
if not (child := os.fork()):
    os.close(release)
    confine()
    os.write(tell, b"uid=%d gid=%d" % (os.getuid(), os.getgid()))
    os.read(released, 1)
    os._exit(0)
os.close(tell)
print(os.read(told, 100).decode())
try:
    os.kill(child, signal.SIGKILL)
    print("killed")
except PermissionError:
    print("alive")
"""


DROP_AND_EXEC = """
import os, pathlib, sys
from fleetprof_agent.control.capabilities import drop_unneeded

drop_unneeded(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
os.execvp("cat", ["cat", "/proc/self/status"])
"""


@pytest.fixture(scope="module", autouse=True)
def _where_sys_admin_is_not_needed():
    with mainline_paranoia():
        yield


@pytest.fixture(scope="module")
def stranger():
    with Workloads() as workloads:
        yield start_a_stranger(workloads)


def test_they_name_another_users_deleted_binary_and_the_kernel(stranger, tmp_path):
    seen, printed = record(stranger, without(), tmp_path)
    assert {USER_FUNCTION, KERNEL_FUNCTION} <= seen, printed


def test_they_read_another_users_container_that_has_hung(workloads, tmp_path):
    flags = ("--off-cpu", "--budget=100%", "--max-node-tax=100%", "--duration=500ms")
    flags += ("--cgroup", hang_a_stranger(workloads), "--out", tmp_path)
    run = fleetprof("record", *flags, under=holding(without()))
    assert run.returncode == 0, run.stderr
    profile = read_profile(tmp_path / "profile.offcpu.pb.gz")
    whole_ns = sum(each.duration_ns for each in profile.intervals)
    for function in ("left_first", "right_first"):
        assert blocked_ns(profile, function) == pytest.approx(whole_ns)


@pytest.mark.parametrize("capability", ["BPF", "PERFMON"])
def test_without_these_nothing_is_sampled(stranger, tmp_path, capability):
    seen, printed = record(stranger, without(capability), tmp_path)
    assert (seen, "The kernel refused" in printed) == (set(), True)


@pytest.mark.parametrize("capability", ["SYS_PTRACE", "CHECKPOINT_RESTORE", "DAC_READ_SEARCH"])
def test_without_these_that_binary_has_no_names(stranger, tmp_path, capability):
    seen, _ = record(stranger, without(capability), tmp_path)
    assert {USER_FUNCTION, KERNEL_FUNCTION} & seen == {KERNEL_FUNCTION}


def test_without_syslog_the_kernel_hides_its_addresses():
    def shown(capabilities):
        argv = [*holding(capabilities), "grep", "-m1", f" {KERNEL_FUNCTION}$", "/proc/kallsyms"]
        return int(subprocess.check_output(argv).split()[0], 16) != 0

    kptr_restrict, paranoid = (
        int(Path("/proc/sys/kernel", name).read_text())
        for name in ("kptr_restrict", "perf_event_paranoid")
    )
    open_to_all = kptr_restrict == 0 and paranoid <= 1
    assert (shown(DEFAULTS), shown(without("SYSLOG"))) == (True, open_to_all)


@pytest.mark.parametrize(
    ("capabilities", "outcome"),
    [
        (DEFAULTS, "uid=65534 gid=65534 killed"),
        (without("SETUID"), "uid=0 gid=65534 killed"),
        (without("SETGID"), "uid=65534 gid=0 killed"),
        (without("KILL"), "uid=65534 gid=65534 alive"),
    ],
)
def test_the_rest_make_the_parser_nobody_and_stop_it(capabilities, outcome):
    argv = [*holding(capabilities), sys.executable, "-c", PARSER]
    assert subprocess.check_output(argv, text=True).split() == outcome.split()


def test_no_thread_or_child_of_the_agent_keeps_sys_admin_and_it_samples(stranger, tmp_path):
    both = {"profiles": ["OnCPU", "OffCPU"]}
    with Agent(DEFAULTS, stranger, tmp_path) as agent:
        agent.operator.assign(p=spec(97, collection={"mode": "Stream"}, more=both, all=True))
        threads, children = wait_for(lambda: (seen := agent.statuses())[1] and seen, 120, "a child")
        wait_for(lambda: agent.recorded("p"), 120, "samples")
        assert "SYS_ADMIN" not in agent.logged("outcome") and "PERFMON" in agent.logged("outcome")
        assert agent.why_not_live() is None
    (held,) = set(map(held_by, threads))
    assert held | {"SYSLOG"} == set(without()) and len(threads) > 1
    assert all(held_by(child) <= held for child in children)


def after_an_exec(under, state_dir, port=0):
    argv = [*under, sys.executable, "-c", DROP_AND_EXEC, state_dir, str(port)]
    return subprocess.check_output(argv, text=True)


def test_a_privileged_agent_is_left_with_what_it_uses(tmp_path):
    status = after_an_exec((), tmp_path / "new" / "state")
    assert held_by(status) | {"SYSLOG"} == {*without(), "IPC_LOCK"}
    assert held_by(status, "CapBnd") == held_by(status)


def test_it_keeps_what_its_folder_and_port_call_for(tmp_path):
    shutil.chown(tmp_path, 4321, 4321)
    held = held_by(after_an_exec((), tmp_path / "state", port=80))
    assert held - {*without(), "IPC_LOCK"} == {"DAC_OVERRIDE", "NET_BIND_SERVICE"}


@pytest.mark.parametrize("capability", ["BPF", "PERFMON", "CHECKPOINT_RESTORE"])
def test_sys_admin_is_kept_where_it_stands_in_for_another(tmp_path, capability):
    granted = holding([*without(capability), "SYS_ADMIN"])
    assert "SYS_ADMIN" in held_by(after_an_exec(granted, tmp_path))


def test_doctor_says_what_is_kept_and_samples_with_that():
    checks = json.loads(fleetprof("doctor", "--json", under=holding(DEFAULTS)).stdout)["checks"]
    found = {each["check"]: each for each in checks}
    assert found["capabilities"]["detail"].startswith("kept BPF, CHECKPOINT_RESTORE")
    assert "SYS_ADMIN" not in found["capabilities"]["detail"]
    assert found["sampling"]["result"] == found["off-CPU"]["result"] == "ok"
