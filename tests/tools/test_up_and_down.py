import os
import signal
import subprocess
import sys

import pytest

from tests.support.leftovers import processes_marked
from tests.support.waiting import wait_for
from tools import host
from tools.localcluster.cluster import Cluster

POLICY = """
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata: {name: everything}
spec: {target: {all: true}}
"""


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "a cluster"


@pytest.fixture
def localcluster(folder, tmp_path):
    def run(*args):
        return subprocess.run(
            [sys.executable, "-m", "tools.localcluster", f"--folder={folder}", *args],
            cwd=host.CHECKOUT,
            env={**os.environ, "TMPDIR": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )

    yield run
    run("down")


@pytest.fixture
def cgroup_root():
    name = f"fleetprof-up-test-{os.getpid()}"
    (host.cgroup2_mount() / name).mkdir()
    yield f"/{name}"
    (host.cgroup2_mount() / name).rmdir()


def crash(process):
    os.kill(process.pid, signal.SIGKILL)
    wait_for(lambda: not process.is_running(), what="the process to die")


@pytest.mark.bpf
@pytest.mark.cluster
@pytest.mark.shares
def test_a_cluster_from_up_to_down_after_a_crash(localcluster, folder, cgroup_root, tmp_path):
    result = localcluster("up", f"--cgroup-root={cgroup_root}")
    assert result.returncode == 0, result.stderr
    host.run([folder / "kubectl", "apply", "-f", "-"], input=POLICY)
    host.run([folder / "run", "kubectl", "wait", "--for=condition=Ready", "pp/everything"])
    assert host.run([folder / "run", "sh", "-c", "exit 7"], check=False).returncode == 7

    cluster = Cluster(folder)
    first = {name: cluster.process(name) for name in cluster.services()}
    assert set(first) == {"etcd", "api-server", "operator", "agent"}
    assert localcluster("up").returncode == 0
    assert {name: cluster.process(name) for name in cluster.services()} == first
    assert "make cluster-down" in localcluster("up", "--cgroup-root=/other").stderr

    crash(first["agent"])
    assert localcluster("up").returncode == 0
    agent_command = processes_marked("TMPDIR", tmp_path)[cluster.process("agent").pid]
    assert f"--cgroup-root={cgroup_root} " in agent_command
    assert first["api-server"].is_running()

    crash(cluster.reaper())
    assert "not running" in host.run([folder / "kubectl", "version"], check=False).stderr
    for _ in range(2):
        assert localcluster("down").returncode == 0
        assert processes_marked("TMPDIR", tmp_path) == {}
        assert not folder.exists()


@pytest.mark.cluster
def test_a_failed_up_says_why_stops_everything_and_keeps_the_logs(localcluster, folder, tmp_path):
    result = localcluster("up", "--cgroup-root=/a/../b")
    assert result.returncode == 1
    assert "agent exited" in result.stderr
    assert "Traceback" not in result.stderr
    assert processes_marked("TMPDIR", tmp_path) == {}
    assert ".." in (folder / "logs" / "agent.log").read_text()


def test_down_leaves_a_folder_that_is_not_a_clusters(localcluster, folder):
    folder.mkdir()
    (folder / "notes").write_text("keep")
    result = localcluster("down")
    assert result.returncode == 1
    assert "not a cluster's" in result.stderr
    assert (folder / "notes").read_text() == "keep"
