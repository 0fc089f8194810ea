"""On two real kubelets: how soon pods are followed, failover, and what the chart's pods use.

A pod's delays are read from the timestamps of a Stream policy's samples. Each spans from the
change to the first or last sample, so it is late or early by at most the gap between two samples.
"""

import json
import os
import signal
import statistics
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from benchmarks.bench import Row, process_cpu_ns
from fleetprof.profiles.model import Interval
from fleetprof.profiles.pprof import read_profile
from tools import host
from tools.images.containerfile import build_image
from tools.images.programs import APP_IMAGES
from tools.localcluster import pods, release
from tools.localcluster.kubelets import KubeletCluster
from tools.waiting import wait_for

_ROUNDS = 3
_FOLLOW_TARGET_S, _FAILOVER_TARGET_S = 2, 20
_WARM_UP_S, _STEADY_S = 12, 20
_POLICY = """
apiVersion: fleetprof.dev/v1alpha1
kind: ProfilingPolicy
metadata: {name: bench}
spec:
  target: {pods: {selector: {matchLabels: {app: bench}}}}
  sampling: {frequencyHz: 97}
  collection: {mode: Stream, interval: 1s}
"""


def run() -> Iterator[Row]:
    image = build_image()
    with KubeletCluster.temporary() as cluster:
        release.install(cluster, image)
        cluster.kubectl("apply", "-f", host.CHECKOUT / "examples" / "whole-fleet.yaml")
        cluster.kubectl("apply", "-f", host.CHECKOUT / "examples" / "shop" / "deployments.yaml")
        cluster.kubectl("wait", "--for=condition=Ready", "pp/whole-fleet", "--timeout=60s")
        yield from _footprint(cluster)
        cluster.kubectl("delete", "pp/whole-fleet", "namespace/shop", "--wait=false")

        cluster.kubectl("apply", "-f", "-", input=_POLICY)
        cluster.kubectl("wait", "--for=condition=Ready", "pp/bench", "--timeout=60s")
        rounds = [_life_of_a_pod(cluster, f"bench-{number}") for number in range(_ROUNDS)]
        for what in rounds[0]:
            delays_s = [each[what] for each in rounds]
            figure = f"{statistics.median(delays_s):.2f} s (at most {max(delays_s):.2f})"
            yield Row(what, figure, f"under {_FOLLOW_TARGET_S} s", max(delays_s) < _FOLLOW_TARGET_S)
        yield _failover(cluster)


def _footprint(cluster: KubeletCluster) -> Iterator[Row]:
    time.sleep(_WARM_UP_S)
    leader = wait_for(lambda: pods.leader(cluster))
    replicas = pods.own_pods(cluster, "operator")
    [standby] = [each for each in replicas if each["metadata"]["uid"] != leader["metadata"]["uid"]]
    measured = {
        "an agent under `all: true` at 19 Hz": pods.own_pods(cluster, "agent")[0],
        "the leading operator": leader,
        "the standby": standby,
    }
    pids = {what: pods.container_pid(cluster, pod) for what, pod in measured.items()}
    before_ns = {what: process_cpu_ns(pid) for what, pid in pids.items()}
    time.sleep(_STEADY_S)
    for what, pod in measured.items():
        millicores = (process_cpu_ns(pids[what]) - before_ns[what]) / _STEADY_S / 1e6
        held, peak = (size / 2**20 for size in _memory_bytes(cluster, pod))
        yield Row(what, f"{millicores:.1f} millicores, {held:.0f} MiB (at most {peak:.0f})")


def _memory_bytes(cluster: KubeletCluster, pod: pods.Pod) -> tuple[int, int]:
    """The container's working set, as the kubelet counts it, and the most that it has held."""
    if (mount := Path("/sys/fs/cgroup/memory")).exists():
        files, inactive = ("usage_in_bytes", "max_usage_in_bytes"), "total_inactive_file"
    else:
        mount, files, inactive = mount.parent, ("current", "peak"), "inactive_file"
    cgroup = pods.container_cgroup(cluster, pod, mount)
    used, peak = (int((cgroup / f"memory.{name}").read_text()) for name in files)
    parts = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    return used - int(parts[inactive]), peak


def _life_of_a_pod(cluster: KubeletCluster, name: str) -> dict[str, float]:
    node = cluster.nodes[0]
    folder = release.profiles_folder(node) / "bench"
    agent = pods.own_pods(cluster, "agent")[0]

    def first_sample_s(after_s: float) -> float:
        def later() -> list[float]:
            return [time_s for time_s in _sample_times_s(folder, name) if time_s > after_s]

        return min(wait_for(later, 60, f"samples of {name}"))

    def process() -> int:
        return pods.container_pid(cluster, cluster.get("pod", name))

    def relabel(app: str) -> float:
        start_s = time.time()
        cluster.kubectl("label", "--overwrite", f"pod/{name}", f"app={app}")
        return start_s

    delays_s = {}
    placement = json.dumps({"spec": {"nodeName": node.name}})
    options = [f"--image={APP_IMAGES[0]}", "--labels=app=bench", f"--overrides={placement}"]
    cluster.kubectl("run", name, *options, "--", "checkout", "100")
    cluster.kubectl("wait", "--for=condition=Ready", f"pod/{name}")
    first = process()
    born_s = _start_s(first)
    delays_s["a new pod, from its process's start to a sample"] = first_sample_s(born_s) - born_s

    os.kill(first, signal.SIGKILL)
    restarted = "--for=jsonpath={.status.containerStatuses[0].restartCount}=1"
    cluster.kubectl("wait", restarted, f"pod/{name}")
    born_s = _start_s(process())
    delays_s["a restarted container, likewise"] = first_sample_s(born_s) - born_s

    start_s = relabel("other")
    _wait_for_no_targets(cluster, agent)
    time.sleep(2)  # For the open interval to be written.
    delays_s["a label removed, from kubectl's start to the last sample"] = (
        max(_sample_times_s(folder, name)) - start_s
    )
    start_s = relabel("bench")
    delays_s["a label added, to the first sample"] = first_sample_s(start_s) - start_s

    start_s = time.time()
    cluster.kubectl("delete", f"pod/{name}", "--wait=false")
    _wait_for_no_targets(cluster, agent)
    delays_s["a deleted pod, from kubectl's start until it is no target"] = time.time() - start_s
    return delays_s


def _start_s(pid: int) -> float:
    ticks = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[19])
    boot_s = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
    return boot_s + ticks / os.sysconf("SC_CLK_TCK")


@cache
def _interval(path: Path) -> Interval:
    return read_profile(path).intervals[0]


def _sample_times_s(folder: Path, pod: str) -> list[float]:
    """Of the workload's own process: the runtime is in the pod's cgroup before it."""
    return [
        time_ns / 1e9
        for path in folder.glob("*.oncpu.stacks")
        for stack, samples in _interval(path).timeline.items()
        if stack.process == "app" and stack.pod and stack.pod.name == pod
        for time_ns, _ in samples
    ]


def _wait_for_no_targets(cluster: KubeletCluster, agent: pods.Pod) -> None:
    name = "fleetprof_agent_targets"
    wait_for(lambda: pods.metric(cluster, agent, name, policy="bench") == 0)


def _failover(cluster: KubeletCluster) -> Row:
    leader = wait_for(lambda: pods.leader(cluster))

    def has_every_agent() -> bool:
        successor = pods.leader(cluster)
        name = "fleetprof_operator_agents_connected"
        return bool(successor and pods.metric(cluster, successor, name) == len(cluster.nodes))

    start_s = time.monotonic()
    pods.crash_for_good(cluster, leader)
    wait_for(has_every_agent, 120, "a new leader")
    took_s = time.monotonic() - start_s
    what = "from the leader's SIGKILL until the next one has every agent"
    return Row(
        what, f"{took_s:.1f} s", f"under {_FAILOVER_TARGET_S} s", took_s < _FAILOVER_TARGET_S
    )
