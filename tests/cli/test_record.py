import json
import platform
import signal
import subprocess

import pytest

from fleetprof.profiles.pprof import read_profile
from tests.support import not_emulated
from tests.support.cli import FLEETPROF, fleetprof
from tests.support.cpu_time import CpuTime, stolen_so_far_s
from tests.support.engine import by_leaf, by_pid, counts_of, spec, user_names
from tests.support.machine import NOT_ON_THIS_ARCHITECTURE
from tests.support.policies import conditions, manifest
from tests.support.unwinding import bearable
from tests.support.workloads import built

GENEROUS = {"budget": {"maxCPUTax": "100%"}}


def write_policies(folder, **specs):
    path = folder / "policies.yaml"
    path.write_text("\n---\n".join(json.dumps(manifest(*each)) for each in specs.items()))
    return path


def results(folder, name="profile"):
    status = json.loads((folder / f"{name}.status.json").read_text())
    return status, counts_of(read_profile(folder / f"{name}.oncpu.pb.gz"))


def start(*arguments):
    process = subprocess.Popen(
        [*FLEETPROF, "record", *map(str, arguments)], stderr=subprocess.PIPE, text=True
    )
    assert process.stderr.readline().startswith("profiling ")
    return process


@pytest.mark.bpf
@not_emulated.TICK_RATE
def test_a_command_is_profiled_with_its_children_and_leaves_no_cgroup(workloads, tmp_path):
    script = f"{built('shapes')} split 0 1; echo done"
    flags = ("--hz", 499, "--out", tmp_path, "--cgroup-root", workloads.root)
    stolen_before_s = stolen_so_far_s()
    result = fleetprof("record", *flags, "--", "sh", "-c", script)
    cpu_s = CpuTime(1, stolen_so_far_s() - stolen_before_s)

    status, counts = results(tmp_path)
    assert (result.stdout, result.stderr.split()[0]) == ("done\n", "profiling")
    assert result.returncode == (3 if conditions(status)["OverBudget"]["status"] == "True" else 0)
    assert status["samples"]["recorded"] == counts.total() == cpu_s.ticks(499, rel=0.1)
    assert by_leaf(counts).most_common(1)[0][0] == "sixty"
    assert not [path for path in workloads.tree.folder(workloads.root).iterdir() if path.is_dir()]


@pytest.mark.bpf
@not_emulated.TICK_RATE
def test_the_status_covers_the_whole_run_and_a_signal_ends_it_well(workloads, tmp_path):
    name = "n" * 253
    elsewhere = {"nodeNames": ["another-node"], **GENEROUS}
    path = f"/sys/fs/cgroup{workloads.cgroup('app')}/"
    policies = write_policies(tmp_path, **{name: spec(cgroups=[path], more=elsewhere)})
    with start("-f", policies, "--out", tmp_path) as process:
        cpu_s = workloads.start("app", "split", 0, 8).finish()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0

    [status_file] = tmp_path.glob("*.status.json")
    status, counts = results(tmp_path, status_file.name.removesuffix(".status.json"))
    samples = status["samples"]
    assert samples["recorded"] == counts.total() == cpu_s.ticks(997, rel=0.05)
    assert samples["ticks"] == samples["filtered"] + samples["recorded"]
    assert min(status["microcores"].values()) > 0


@pytest.mark.bpf
def test_drops_are_flagged_and_report_refuses_that_profile(workloads, tmp_path):
    target = {"cgroups": [workloads.cgroup("app")], "more": GENEROUS}
    policies = write_policies(
        tmp_path,
        small=spec(bearable(), collection={"maxStacks": 8, "autoGrow": False}, **target),
        roomy=spec(bearable(), **target),
    )
    workloads.start("app", "many", 20)
    result = fleetprof("record", "-f", policies, "--duration", "1500ms", "--out", tmp_path)

    assert result.returncode == 3
    assert "small: SamplesDropped" in result.stderr
    assert conditions(results(tmp_path, "small")[0])["SamplesDropped"]["reason"] == "MapFull"
    assert results(tmp_path, "roomy")[0]["dropRate"] == "0%"
    assert fleetprof("report", tmp_path / "small.oncpu.pb.gz").returncode == 3
    assert fleetprof("report", tmp_path / "small.oncpu.pb.gz", "--allow-lossy").returncode == 0
    assert fleetprof("report", tmp_path / "roomy.oncpu.pb.gz").returncode == 0


@pytest.mark.bpf
@pytest.mark.shares
def test_a_recording_of_a_pid_ends_when_it_exits(workloads, tmp_path):
    target = workloads.hold("app", built("shapes"), "split", 0, 1)
    with start("--pid", target.pid, "--name", "mine", "--out", tmp_path) as process:
        target.go().finish()
        process.wait()

    status, counts = results(tmp_path, "mine")
    assert (status["targets"], status["frequencyHz"]) == (1, 19)
    assert set(by_pid(counts)) == {target.pid}


@pytest.mark.bpf
@not_emulated.TICK_COST
def test_a_policy_ends_with_its_duration_and_a_missing_target_is_said(workloads, tmp_path):
    brief = {"duration": "1s", **GENEROUS}
    policies = write_policies(
        tmp_path,
        brief=spec(cgroups=[workloads.cgroup("app")], more=brief),
        absent=spec(cgroups=[workloads.path("absent")], more=brief),
    )
    workloads.start("app", "split")
    result = fleetprof("record", "-f", policies, "--out", tmp_path)

    assert result.returncode == 0
    assert 0 < results(tmp_path, "brief")[1].total() < 1500
    assert "Zero targets so far" in result.stderr
    assert (
        workloads.path("absent") in conditions(results(tmp_path, "absent")[0])["Ready"]["message"]
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "nothing to profile"),
        (["-f", "absent.yaml"], "absent.yaml"),
        (["-f", "absent.yaml", "--hz", "97"], "can't be combined"),
        (["--pid", "4194304"], "no process 4194304"),
        (["--pid", "0"], "--pid: must be"),
        (["--cgroup", "/a/../b"], "--cgroup: must have no"),
        (["--cgroup", "/a", "--cgroup-root", ".."], "--cgroup-root must have no"),
        (["--cgroup", "/a", "--hz", "0"], "--hz: must be"),
        (["--unwind", "lbr", "--", "true"], "--unwind: "),
        (["--depth", "100000", "--", "true"], "--depth: must be"),
        (["--cgroup", "/a", "--duration", "10"], "--duration: '10' is not a duration"),
        (["--cgroup", "/a", "--duration", "0s"], "more than zero"),
        (["--cgroup", "/a", "--name", "../x"], "--name must be"),
        (["--cgroup", "/a", "--out", "/proc/none"], "cannot write to /proc/none"),
        (["--cgroup", "/a", "--max-map-memory", "64"], "such as 64Mi"),
        (["--cgroup", "/a", "--budget", "1"], "--budget: must be"),
        (["policy.yaml"], "write -f before it"),
        (["--", "no-such-program"], "no such command"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(arguments, words, tmp_path):
    result = fleetprof("record", *arguments, cwd=tmp_path)
    assert result.returncode == 2
    [message] = result.stderr.splitlines()
    assert words in message
    assert not list(tmp_path.iterdir())


@pytest.mark.bpf
@pytest.mark.shares
@pytest.mark.skipif(platform.machine() != "x86_64", reason=f"{NOT_ON_THIS_ARCHITECTURE}tables")
def test_a_command_that_is_over_before_its_tables_are_built_has_whole_stacks(workloads, tmp_path):
    program = built("frameless", "-O2", "-fomit-frame-pointer")
    flags = ("--hz", bearable(), "--cgroup-root", workloads.root, "--out", tmp_path)
    flags += ("--max-cache-disk", 0, "--budget=100%", "--max-node-tax=100%")
    result = fleetprof("record", *flags, "--", program, "once", 100_000_000)
    counts = counts_of(read_profile(tmp_path / "profile.oncpu.pb.gz"))
    in_leaf = [user_names(stack) for stack in counts if user_names(stack)[:1] == ["leaf"]]
    assert in_leaf, result.stderr
    assert all(each[1] == "main" and each[-1] == "_start" for each in in_leaf), in_leaf


@pytest.mark.bpf
@not_emulated.TICK_COST
def test_a_blink_of_a_recording_is_not_judged_and_says_why_it_is_empty(workloads, tmp_path):
    result = fleetprof(
        "record", "--cgroup", workloads.root, "--duration", "100ms", "--out", tmp_path
    )
    assert result.returncode == 0
    assert "no tick found them on a CPU" in result.stderr
    assert conditions(results(tmp_path)[0])["OverBudget"]["status"] == "Unknown"
    assert "cpuTax" not in results(tmp_path)[0]


@pytest.mark.bpf
@not_emulated.TICK_COST
def test_budget_actions_hold_in_a_recording_too(workloads, tmp_path):
    def acting(hz, action):
        budget = {"maxTargetSlowdown": "0.5%", "maxCPUTax": "100%", "action": action}
        return spec(hz=hz, cgroups=[workloads.cgroup("app")], more={"budget": budget})

    policies = write_policies(
        tmp_path, slowed=acting(4999, "Throttle"), ended=acting(3001, "Suspend")
    )
    workloads.start("app", "deep", 60)
    flags = ("--duration", "5s", "--max-node-tax", "100%", "--out", tmp_path)
    result = fleetprof("record", "-f", policies, *flags)

    assert result.returncode == 3
    assert "ended: OverBudget" in result.stderr
    status, counts = results(tmp_path, "slowed")
    assert status["samples"]["recorded"] == counts.total()
    throttled = conditions(status)["Throttled"]
    assert throttled["status"] == "True"
    assert all(f"{hz} Hz" in throttled["message"] for hz in (4999, status["frequencyHz"]))
    assert conditions(results(tmp_path, "ended")[0])["Throttled"]["reason"] == "BudgetSuspended"


@pytest.mark.bpf
@pytest.mark.shares
def test_an_earlier_recording_is_kept(workloads, tmp_path):
    flags = ("--out", tmp_path, "--cgroup-root", workloads.root, "--budget", "100%")
    (tmp_path / "profile.oncpu.pb.gz.old1").write_text("the oldest")
    fleetprof("record", *flags, "--", "true")
    first = {path.name: path.read_bytes() for path in tmp_path.glob("profile.*[zn]")}
    again = fleetprof("record", *flags, "--", "true")

    assert len(first) == 2 and "kept the earlier recording as" in again.stderr
    assert {name: (tmp_path / f"{name}.old2").read_bytes() for name in first} == first
    assert (tmp_path / "profile.oncpu.pb.gz.old1").read_text() == "the oldest"
    assert (tmp_path / "profile.oncpu.pb.gz").read_bytes() != first["profile.oncpu.pb.gz"]
    assert fleetprof("report", tmp_path / "profile.oncpu.pb.gz.old2").returncode == 0


@pytest.mark.bpf
@pytest.mark.shares
def test_a_remedy_for_its_stacks_names_a_flag_and_not_a_field(workloads, tmp_path):
    flags = ("--hz", 199, "--depth", 2, "--out", tmp_path, "--cgroup-root", workloads.root)
    said = fleetprof("record", *flags, "--", built("shapes"), "split", 0, 1).stderr
    assert "cut at --depth" in said and "stackDepth" not in said
    assert said.count("of stacks are cut short, chiefly in the process shapes") == 1
