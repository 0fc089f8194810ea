"""Node.js and the JVM, sampled by the real engine, with the flags that the manual gives."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof_agent.engine import run
from tests.support import not_emulated
from tests.support.engine import spec
from tests.support.workloads import SOURCES

pytestmark = [pytest.mark.bpf, pytest.mark.shares]

NODE = ("node", "--perf-basic-prof", "--interpreted-frames-native-stack", "/tmp/hot.js")
JAVA = (
    *("java", "-XX:+PreserveFramePointer", "-XX:+UnlockDiagnosticVMOptions"),
    *("-XX:+DumpPerfMapAtExit", "-XX:CompileCommand=quiet", "-XX:CompileCommand=dontinline,Hot::*"),
    *("-cp", "/tmp", "Hot"),
)
# Its working folder stays the test's, whatever hides it.
OWN_TMP = ("sh", "-c", 'mount -t tmpfs none /tmp && cp ./* /tmp && exec "$@"', "sh")
MOUNTS = ("unshare", "--mount", "--propagation=private")
CONTAINER = (*MOUNTS, "--pid", "--kill-child", "--mount-proc")


def need(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed; run `tools/setup --with-qemu`")


def samples_in(engine, pattern, since=0):
    """Those whose innermost user frame is generated code with such a name."""
    total = 0
    for interval in engine.profiles["p"].intervals[since:]:
        for stack, count in interval.counts.items():
            leaf = next((each for each in stack.frames if each.kind != FrameKind.KERNEL), None)
            if leaf and leaf.kind == FrameKind.JIT and re.search(pattern, leaf.name):
                total += count
    return total


def run_late_and_exit(engine, workloads, policy, workload, monkeypatch):
    """All within one interval, so that nothing is named before the process has gone."""
    # A first interval ends after ten seconds, and on a busy machine a second of CPU takes longer.
    monkeypatch.setattr(run, "CHECK_EVERY_S", 300)
    engine.apply(p=policy | {"collection": {"interval": "5m"}})
    Path("late").touch()

    def used_s():
        stat = (workloads.tree.folder(policy["target"]["cgroups"][0]) / "cpu.stat").read_text()
        return int(stat.split()[1]) / 1e6

    goal_s = used_s() + 1
    engine.wait(lambda: used_s() > goal_s)
    Path("end").touch()
    workload.finish()
    engine.stop()


@pytest.mark.parametrize(
    ("namespaces", "unwind"), [(CONTAINER, "Auto"), (MOUNTS, "FramePointer")], ids=["pod", "host"]
)
@not_emulated.TOO_LONG
def test_node(namespaces, unwind, engine, workloads, tmp_path, monkeypatch):
    need("node")
    monkeypatch.chdir(tmp_path)
    shutil.copy(SOURCES / "hot.js", tmp_path)
    policy = spec(199, cgroups=[workloads.cgroup("js")])
    policy["sampling"]["unwind"] = unwind
    workload = workloads.hold("js", *namespaces, *OWN_TMP, *NODE)
    engine.apply(p=policy)
    workload.go()
    engine.wait(lambda: samples_in(engine, r"\Wearly ") >= 50)
    # On a busy machine, earlier intervals are written before the worker has read the map.
    since = len(engine.profiles["p"].intervals)
    run_late_and_exit(engine, workloads, policy, workload, monkeypatch)
    assert samples_in(engine, r"\Wlate ") >= 50
    assert samples_in(engine, r"^\[anon\]", since) <= 0.01 * samples_in(engine, "", since)


@not_emulated.TOO_LONG
def test_the_jvm(engine, workloads, tmp_path, monkeypatch):
    need("java", "javac", "jcmd")
    monkeypatch.chdir(tmp_path)
    subprocess.run(
        ["javac", "-J-XX:TieredStopAtLevel=1", "-d", ".", SOURCES / "Hot.java"], check=True
    )
    policy = spec(199, cgroups=[workloads.cgroup("jvm")])
    workload = workloads.hold("jvm", *CONTAINER, *OWN_TMP, *JAVA)
    engine.apply(p=policy)
    workload.go()
    engine.wait(lambda: samples_in(engine, r"^\[anon\]") >= 150)
    assert samples_in(engine, "Hot") == 0

    pid = Path(f"/proc/{workload.pid}/task/{workload.pid}/children").read_text().strip()
    inside = ("nsenter", f"--target={pid}", "--mount", "--pid")
    subprocess.run([*inside, "jcmd", "1", "Compiler.perfmap"], check=True, capture_output=True)
    engine.wait(lambda: samples_in(engine, r"Hot\.early\(") >= 50)
    run_late_and_exit(engine, workloads, policy, workload, monkeypatch)
    assert samples_in(engine, r"Hot\.late\(") >= 50
    callers = {
        stack.frames[1].name
        for stack in engine.counts("p")
        if "Hot.late(" in stack.frames[0].name and len(stack.frames) > 1
    }
    assert any(re.search(r"Hot\.main|Interpreter", name) for name in callers)
