"""How soon a policy is in force, and what the agent holds and uses at 19 Hz, on a real cluster."""

import json
import os
import shutil
import statistics
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from benchmarks.bench import (
    Row,
    build_workload,
    process_cpu_ns,
    require_cgroup_mount,
    resident_bytes,
)
from tools.localcluster.cluster import Cluster
from tools.localcluster.daemons import agent_state_folder, node_name, start_fleetprof
from tools.waiting import wait_for

_APPLIES, _EDITS = 5, 10
_WARM_UP_S, _STEADY_S = 30, 120


def run() -> Iterator[Row]:
    root = f"/fleetprof-bench-{os.getpid()}"
    with Cluster.temporary() as cluster:
        cgroup = Path(f"{require_cgroup_mount()}{root}")
        cluster.make_cgroup(cgroup)
        program = build_workload(Path("tools/demo/checkout.c"), cluster.folder, "-O0")
        for cpu in range(os.cpu_count() or 1):
            join_and_run = 'echo $$ > "$1/cgroup.procs" && exec "$2"'
            cluster.start(f"workload-{cpu}", ["sh", "-c", join_and_run, "sh", cgroup, program])

        first_s, later_s = [], []
        for _ in range(_APPLIES):
            # The agent keeps its bytecode there, and would otherwise compile only once.
            shutil.rmtree(agent_state_folder(cluster), ignore_errors=True)
            first_s.append(_apply_to_new_agent(cluster, root))
            later_s.append(_apply_to_new_agent(cluster, root))
        yield _spread("apply to sampling, with the first compile", first_s, 3)
        yield _spread("the same after a restart, from cached bytecode", later_s, 3)

        start_fleetprof(cluster, root)
        _time_to_force(cluster, 19)
        edits_s = [_time_to_force(cluster, 19 if edit % 2 else 97) for edit in range(_EDITS)]
        yield _spread("an edit in force", edits_s, 1)
        yield from _footprint(cluster)


def _apply_to_new_agent(cluster: Cluster, root: str) -> float:
    cluster.reset()
    start_fleetprof(cluster, root)
    wait_for(lambda: "connected" in _messages_since_start(cluster))
    took_s = _time_to_force(cluster, 19)
    cluster.kubectl("delete", "pp", "bench")
    wait_for(lambda: "policy removed" in _messages_since_start(cluster))
    cluster.stop("agent")
    return took_s


def _spread(what: str, seconds: list[float], target_s: float) -> Row:
    median_s = statistics.median(seconds)
    figure = f"{median_s:.2f} s (at most {max(seconds):.2f})"
    return Row(what, figure, f"under {target_s} s", median_s < target_s)


def _records(cluster: Cluster) -> list[dict[str, str]]:
    """The agent's log since its last start."""
    text = cluster.log("agent").read_text().rpartition('"agent started"')[2]
    return [json.loads(line) for line in text.split("\n")[1:-1]]


def _messages_since_start(cluster: Cluster) -> list[str]:
    return [record["message"] for record in _records(cluster)]


def _time_to_force(cluster: Cluster, frequency_hz: int) -> float:
    """From the start of kubectl to the line that the agent logs once its timers run."""
    policy = {
        "apiVersion": "fleetprof.dev/v1alpha1",
        "kind": "ProfilingPolicy",
        "metadata": {"name": "bench"},
        "spec": {"target": {"all": True}, "sampling": {"frequencyHz": frequency_hz}},
    }
    seen, started_s = len(_records(cluster)), time.time()
    cluster.kubectl("apply", "-f", "-", input=json.dumps(policy))
    in_force = wait_for(
        lambda: [each for each in _records(cluster)[seen:] if each.get("state") == "Profiling"]
    )
    return datetime.fromisoformat(in_force[0]["time"]).timestamp() - started_s


def _footprint(cluster: Cluster) -> Iterator[Row]:
    agent = cluster.process("agent")
    assert agent is not None
    time.sleep(_WARM_UP_S)
    before_ns, resident_mb = process_cpu_ns(agent.pid), []
    for _ in range(_STEADY_S // 5):
        time.sleep(5)
        resident_mb.append(resident_bytes(agent.pid) / 1e6)
    millicores = (process_cpu_ns(agent.pid) - before_ns) / 1e6 / _STEADY_S
    node = cluster.get("profilingnodes", node_name())["status"]
    held_mb = max(resident_mb) + node["mapBytes"] / 1e6
    figure = f"{held_mb:.0f} MB, of which BPF maps {node['mapBytes'] / 1e6:.0f}"
    yield Row("memory at 19 Hz, all CPUs busy", figure, "under 120 MB", held_mb < 120)
    yield Row(
        "CPU at 19 Hz, all CPUs busy", f"{millicores:.2f} millicores", "under 2", millicores < 2
    )
