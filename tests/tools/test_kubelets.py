"""The nodes are walled in, change nothing on the machine, and go with their owner."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.leftovers import processes_marked
from tests.support.shop import pod
from tests.support.waiting import wait_for
from tools import host
from tools.localcluster import cgroups
from tools.localcluster.kubelets import KubeletCluster
from tools.localcluster.pods import container_pid, list_pods
from tools.localcluster.processes import Process

pytestmark = [pytest.mark.slow, pytest.mark.kubelets, pytest.mark.alone, pytest.mark.timeout(900)]

OWNER = """
import time
from tools.localcluster.kubelets import KubeletCluster

with KubeletCluster.temporary() as cluster:
    print(cluster.folder, flush=True)
    time.sleep(900)
"""
# Writable, and yet they move by themselves.
COUNTERS = {"ns_last_pid", "perf_event_max_sample_rate", "hung_task_warnings"}


def machine_settings():
    settings = {}
    own = [Path("/proc/sys"), Path("/sys/module/nf_conntrack/parameters")]
    for path in (path for folder in own for path in folder.rglob("*")):
        if path.is_file() and path.stat().st_mode & 0o600 == 0o600 and path.name not in COUNTERS:
            with contextlib.suppress(OSError):
                settings[path] = path.read_bytes()
    for folder in ("/etc/cni", "/opt/containerd", "/var/lib/kubelet", "/usr/libexec/kubernetes"):
        settings[folder] = os.path.exists(folder)
    return settings


def test_two_clusters_run_at_once_change_no_setting_and_vanish_with_a_killed_owner(tmp_path):
    before = machine_settings()
    assert Path("/proc/sys/vm/overcommit_memory") in before
    with contextlib.ExitStack() as stack:
        owners = [stack.enter_context(owner(tmp_path)) for _ in range(2)]
        clusters = [KubeletCluster(Path(each.stdout.readline().strip())) for each in owners]
        workloads = [start_pod(cluster) for cluster in clusters]
        assert_walled_in(clusters[0])
        assert machine_settings() == before
        names = [cluster.cgroup for cluster in clusters]

        owners[0].kill()
        wait_for(lambda: not clusters[0].folder.exists(), 120, "the first cluster to go")
        assert [process.is_running() for process in workloads] == [False, True]
        assert clusters[1].is_whole()

    wait_for(lambda: not processes_marked("TMPDIR", tmp_path), 120, "every process to end")
    assert not workloads[1].is_running()
    assert list(tmp_path.iterdir()) == []
    assert str(tmp_path) not in Path("/proc/self/mounts").read_text()
    assert not [h for h in cgroups.hierarchies() for name in names if Path(h.mount, name).exists()]


@contextlib.contextmanager
def owner(tmp_path):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER],
        cwd=host.CHECKOUT,
        env={**os.environ, "TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def start_pod(cluster):
    cluster.kubectl("create", "-f", "-", input=json.dumps(pod("p", "search", namespace="default")))
    cluster.kubectl("wait", "--for=condition=Ready", "pod/p", "--timeout=120s")
    return Process.of(container_pid(cluster, list_pods(cluster, "default")[0]))


def assert_walled_in(cluster):
    def on(node, script):
        return host.run(node.command(["sh", "-c", script])).stdout.split()

    with_pod, without = cluster.nodes
    assert "app" in on(with_pod, "cat /proc/[0-9]*/comm || true")
    programs = set(on(without, "cat /proc/[0-9]*/comm || true"))
    assert "kubelet" in programs
    assert not programs & {"app", "etcd", "kube-apiserver"}

    find_pods = "find /sys/fs/cgroup -type d -name 'pod*'"
    assert on(with_pod, find_pods)
    assert not on(without, find_pods)
    shielded = "/proc/sys/vm/swappiness /sys/kernel/mm/transparent_hugepage/enabled"
    assert not on(without, f"for each in {shielded}; do [ ! -w $each ] || echo $each; done")
    assert "default" not in host.run(cluster.command(["ip", "route"])).stdout
