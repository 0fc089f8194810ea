"""fleetprof itself on a local cluster: the operator, and an agent for this host."""

import re
import socket
import sys
from pathlib import Path

from tools.localcluster import gateway
from tools.localcluster.cluster import Cluster

FLEETPROF = (sys.executable, "-m", "fleetprof_cli")

_OPERATOR_ADDRESS = "127.0.0.1:7443"
_METRICS_ADDRESSES = {"operator": "127.0.0.1:9440", "agent": "127.0.0.1:9441"}


def node_name() -> str:
    """This host's name, where Kubernetes would accept it."""
    name = socket.gethostname().lower().partition(".")[0]
    return name if re.fullmatch(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?", name) else "localhost"


def agent_state_folder(cluster: Cluster) -> Path:
    return cluster.folder / "agent"


def start_fleetprof(cluster: Cluster, cgroup_root: str | None) -> None:
    """Start whichever daemon isn't running, and return when both are ready."""
    agent = [f"--node-name={node_name()}", f"--operator={_OPERATOR_ADDRESS}"]
    agent.append(f"--state-dir={agent_state_folder(cluster)}")
    if cgroup_root:
        agent.append(f"--cgroup-root={cgroup_root}")
    cluster.add_node(node_name())
    if not cluster.process("operator"):
        gateway.publish(cluster)
    _start(cluster, "operator", [f"--listen={_OPERATOR_ADDRESS}", *gateway.OPERATOR_FLAGS])
    _start(cluster, "agent", agent)


def _start(cluster: Cluster, name: str, options: list[str]) -> None:
    metrics = _METRICS_ADDRESSES[name]
    if not cluster.process(name):
        argv = [*FLEETPROF, name, *options, f"--metrics-address={metrics}"]
        cluster.start(name, argv, cluster.environment)
    cluster.wait_until(name, lambda: cluster.answers(f"http://{metrics}/readyz"))
