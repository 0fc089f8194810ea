"""The pods of a cluster with kubelets, and their processes as the machine sees them."""

import json
import os
import signal
import urllib.request
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from fleetprof.errors import FleetprofError
from tools import host
from tools.localcluster.kubelets import KubeletCluster
from tools.localcluster.release import NAMESPACE

Pod = dict[str, Any]


def list_pods(cluster: KubeletCluster, namespace: str, selector: str = "") -> list[Pod]:
    """Those that are not being deleted, in the order of their nodes."""
    found = cluster.api.items("pods", namespace, labelSelector=selector)
    staying = [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]
    return sorted(staying, key=lambda pod: pod["spec"].get("nodeName", ""))


def own_pods(cluster: KubeletCluster, component: str) -> list[Pod]:
    """fleetprof's pods of one kind: "agent" or "operator"."""
    return list_pods(cluster, NAMESPACE, f"app.kubernetes.io/component={component}")


def leader(cluster: KubeletCluster) -> Pod | None:
    lease = cluster.api.find("lease", "fleetprof-operator", NAMESPACE)
    holder = lease and lease["spec"].get("holderIdentity")
    replicas = own_pods(cluster, "operator")
    return next((pod for pod in replicas if pod["metadata"]["name"] == holder), None)


def container_cgroup(cluster: KubeletCluster, pod: Pod, mount: Path | None = None) -> Path:
    """The cgroup of the pod's first container, in the v2 hierarchy unless `mount` is another."""
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    nodes = Path(mount or host.cgroup2_mount() or "", cluster.cgroup)
    # By depth and not with **, which fails when another pod's folder goes meanwhile.
    for qos_class in ("", "*/"):
        for found in nodes.glob(f"*/kubelet/kubepods/{qos_class}pod*/{container}"):
            return found
    raise FleetprofError(f"the pod {pod['metadata']['name']} has no running container")


def container_pid(cluster: KubeletCluster, pod: Pod) -> int:
    """The machine's PID of that container's first process."""
    pids = (container_cgroup(cluster, pod) / "cgroup.procs").read_text().split()
    return min(map(int, pids), key=_start_ticks)


def _start_ticks(pid: int) -> float:
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].split()[19])
    except (FileNotFoundError, ProcessLookupError):
        return float("inf")


def crash_for_good(cluster: KubeletCluster, pod: Pod) -> None:
    """End a pod so that it can neither say goodbye nor be restarted under its name."""
    handle = os.pidfd_open(container_pid(cluster, pod))
    try:
        signal.pidfd_send_signal(handle, signal.SIGSTOP)
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        cluster.kubectl("delete", "pod", name, f"--namespace={namespace}", "--wait=false")
        signal.pidfd_send_signal(handle, signal.SIGKILL)
    finally:
        os.close(handle)


def log_records(cluster: KubeletCluster, pod: Pod) -> list[dict[str, Any]]:
    """The log of one of fleetprof's pods, every line of which is JSON."""
    text = cluster.kubectl("logs", f"--namespace={NAMESPACE}", pod["metadata"]["name"]).stdout
    return [json.loads(line) for line in text.splitlines()]


def metric(cluster: KubeletCluster, pod: Pod, name: str, **labels: str) -> float:
    """The sum of a metric of one of fleetprof's pods, over the series that have these labels."""
    ports = {port["name"]: port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    url = f"http://{pod['status']['podIP']}:{ports['metrics']}/metrics"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with cluster.entered(), opener.open(url, timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [each for family in families for each in family.samples if each.name == name]
    return sum(each.value for each in samples if labels.items() <= each.labels.items())
