"""Hosts that lack something. Each fault is injected in namespaces of the command's own."""

import json

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof.profiles.pprof import read_profile
from tests.support import not_emulated
from tests.support.cli import after, fleetprof
from tests.support.cpu_time import CpuTime, stolen_so_far_s
from tests.support.engine import by_leaf, counts_of, names
from tests.support.workloads import built

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
NO_BTF = after("mount -t tmpfs none /sys/kernel/btf")
NO_PRIVILEGES = ("setpriv", "--bounding-set", "-bpf,-perfmon,-sys_admin")
OWN_PIDS = ("unshare", "--pid", "--fork", "--mount-proc")


def pretending(tmp_path, path, content):
    (tmp_path / "fake").write_text(content)
    return after(f"mount --bind {tmp_path / 'fake'} {path}")


def record(tmp_path, under, *flags, shape=("split", 0, 0.5)):
    arguments = ("--hz", 997, *flags, "--out", tmp_path, "--", built("shapes"), *shape)
    result = fleetprof("record", *arguments, under=under)
    assert result.returncode in (0, 3), result.stderr
    status = json.loads((tmp_path / "profile.status.json").read_text())
    return status, counts_of(read_profile(tmp_path / "profile.oncpu.pb.gz")), result.stderr


def doctor(under, *flags):
    result = fleetprof("doctor", "--json", *flags, under=under)
    checks = json.loads(result.stdout)["checks"]
    return result.returncode, {c["check"]: c for c in checks if c["result"] != "ok"}


@pytest.mark.alone
def test_doctor_finds_this_host_healthy():
    code, findings = doctor(())
    if noise := findings.pop("tick cost", None):
        # Whether the readings agree is up to the host's other guests. There must be some.
        assert "may be off" in noise["detail"]
    assert (code, findings) == (0, {})


def test_without_privileges_the_cause_and_remedy_are_named(workloads, tmp_path):
    result = fleetprof("record", "--cgroup", workloads.root, "--out", tmp_path, under=NO_PRIVILEGES)
    assert result.returncode == 1
    assert "Run as root" in result.stderr
    code, findings = doctor(NO_PRIVILEGES)
    assert (code, findings["BPF"]["result"]) == (1, "failed")


def test_without_bcc_the_package_is_named():
    code, findings = doctor(after("mount -t tmpfs none /usr/lib/python3/dist-packages/bcc"))
    assert code == 1
    assert "python3-bpfcc" in findings["BPF"]["detail"]


@not_emulated.TICK_RATE
def test_without_btf_sampling_goes_on_and_the_depth_in_force_is_reported(tmp_path):
    status, counts, said = record(tmp_path, NO_BTF, "--depth", 300, shape=("deep", 200, 0.5))

    assert by_leaf(counts)["leaf"] > 400
    assert status["stackDepth"] == 126
    assert status["samples"]["truncated"] > 400
    assert "perf_event_max_stack (127)" in said
    assert "CONFIG_DEBUG_INFO_BTF" in said
    findings = doctor(NO_BTF)[1]
    assert findings["BTF"]["result"] == findings["off-CPU"]["result"] == "warning"
    assert "OffCPU needs the kernel's BTF" in findings["off-CPU"]["detail"]


def test_without_cgroup_v2_pids_work_and_cgroups_are_refused(workloads, tmp_path):
    unmounted = after(f"umount --lazy {workloads.tree.mount}")
    _, counts, said = record(tmp_path, unmounted)
    assert by_leaf(counts)["sixty"] > 200
    assert "children are not followed" in said

    refused = fleetprof("record", "--cgroup", workloads.root, "--out", tmp_path, under=unmounted)
    assert refused.returncode == 1
    assert "No cgroup v2 hierarchy is mounted" in refused.stderr


@pytest.mark.alone
@not_emulated.TICK_RATE
def test_a_rate_above_the_kernels_limit_is_lowered_with_the_reason(tmp_path):
    limited = pretending(tmp_path, "/proc/sys/kernel/perf_event_max_sample_rate", "800\n")
    stolen_before_s = stolen_so_far_s()
    status, counts, said = record(tmp_path, limited, shape=("split", 0, 1))
    cpu_s = CpuTime(1, stolen_so_far_s() - stolen_before_s)

    assert status["frequencyHz"] == 600
    assert counts.total() == cpu_s.ticks(600, rel=0.1)
    assert "perf_event_max_sample_rate (800)" in said


@pytest.mark.alone
def test_a_gap_in_the_online_cpus_is_left_out_of_timers_and_capacity(tmp_path):
    only_the_second = pretending(tmp_path, "/sys/devices/system/cpu/online", "1\n")
    status, counts, _ = record(
        tmp_path, ("taskset", "-c", "1", *only_the_second), shape=("split", 0, 1.2)
    )

    assert counts.total() > 400
    tax_microcores = sum(status["microcores"].values()) - status["microcores"]["preparation"]
    assert float(status["cpuTax"][:-1]) * 10_000 == pytest.approx(tax_microcores, rel=0.02)


def test_with_kernel_addresses_hidden_user_frames_are_still_named(tmp_path):
    hidden = pretending(tmp_path, "/proc/kallsyms", "0000000000000000 T _stext\n" * 100)
    status, counts, _ = record(tmp_path, hidden, shape=("kernel", 0, 0.5))

    hottest, _ = counts.most_common(1)[0]
    assert "main" in names(hottest)
    assert set(names(hottest, FrameKind.KERNEL)) == {"[kernel]"}
    assert "kptr_restrict" in status["conditions"][0]["message"]


def test_in_its_own_pid_namespace_record_gets_the_pids_that_it_sees(tmp_path):
    _, counts, _ = record(tmp_path, OWN_PIDS)
    hottest, _ = counts.most_common(1)[0]
    assert (hottest.pid, names(hottest)[0]) == (2, "sixty")


def test_targets_that_a_pid_namespace_hides_are_refused(workloads, tmp_path):
    workloads.start("app", "split")
    result = fleetprof(
        "record", "--cgroup", workloads.path("app"), "--out", tmp_path, under=OWN_PIDS
    )
    assert result.returncode == 1
    assert "hostPID" in result.stderr
    assert doctor(OWN_PIDS, "--cgroup-root", workloads.root)[1]["targets"]["result"] == "failed"


def test_a_proc_of_another_pid_namespace_is_refused(workloads, tmp_path):
    under = ("unshare", "--pid", "--fork")
    result = fleetprof("record", "--cgroup", workloads.root, "--out", tmp_path, under=under)
    assert result.returncode == 1
    assert "/proc shows another PID namespace" in result.stderr


@pytest.mark.alone
def test_a_cgroup_namespace_works_with_the_hosts_mount_and_is_refused_without(workloads, tmp_path):
    mount = workloads.tree.mount
    enter = after(f"echo $$ > {workloads.tree.folder(workloads.cgroup('agent'))}/cgroup.procs")
    hosts_mount = (*enter, "unshare", "--cgroup")
    workloads.start("app", "split")
    flags = (
        "--cgroup",
        workloads.path("app"),
        "--hz",
        997,
        "--duration",
        "500ms",
        "--out",
        tmp_path,
    )
    fleetprof("record", *flags, under=hosts_mount)
    assert by_leaf(counts_of(read_profile(tmp_path / "profile.oncpu.pb.gz")))["sixty"] > 20

    own_mount = (*hosts_mount, *after(f"umount --lazy {mount}; mount -t cgroup2 none {mount}"))
    code, findings = doctor(own_mount)
    assert code == 1
    assert "its own part of the cgroup hierarchy" in findings["targets"]["detail"]
    assert doctor(own_mount, "--cgroup-root", "/") == (0, {})
