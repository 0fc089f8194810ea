"""What the agent costs a full, busy node, and how that grows with processes, stacks and policies.

The API server, the operator, the agent and the cgroups are real. The benchmark stands in for the
kubelet: it makes the pods' cgroups and processes, and sends the chart's probes.
"""

import contextlib
import json
import os
import re
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.bare_pods import account_that_lists_pods, create_pods
from benchmarks.bench import Row, build_workload, family, process_cpu_ns, resident_bytes
from benchmarks.solo import Ground
from fleetprof.api.units import format_percent
from tools.localcluster.cluster import Cluster
from tools.localcluster.daemons import FLEETPROF, agent_state_folder, node_name, start_fleetprof

_PODS, _APPS = 100, 20
_WARM_UP_S, _STEADY_S = 25, 60
_PROBES_S = {"readyz": 10, "healthz": 30}
_AGENT = "http://127.0.0.1:9441"
_CPUS = os.cpu_count() or 1


class Case(NamedTuple):
    what: str
    policies: int = _APPS
    processes: int = _PODS
    hz: int = 19
    shape: str = "split"


_IDLE = Case("no policy", policies=0)
_BUSY = Case("100 pods, 1 policy", policies=1)
_FULL = Case("100 pods, 20 policies")
_FEW = Case("2 processes of few stacks, 1 policy", policies=1, processes=2)
CASES = (
    _IDLE,
    _FEW,
    _FEW._replace(what="the same, ten times the samples", hz=191),
    _FEW._replace(what="the same, each sample a new stack", hz=191, shape="many 20"),
    _BUSY,
    _FULL,
    Case("the same, ten times the processes", processes=10 * _PODS),
)


class Footprint(NamedTuple):
    millicores: float
    steady_mb: float
    peak_mb: float
    metrics: dict[str, float]
    hooks: int


def run(cases: tuple[Case, ...] = CASES) -> Iterator[Row]:
    with Ground() as ground, Cluster.temporary() as cluster:
        node = Node(ground, cluster)
        for case in cases:
            with node.running(case) as agent_pid:
                yield from _rows(case, node.measure(agent_pid))


def _rows(case: Case, found: Footprint) -> Iterator[Row]:
    memory = f"{found.steady_mb:.0f} MB, at peak {found.peak_mb:.0f}"
    cpu = f"{found.millicores:.2f} millicores"
    if case is _IDLE:
        yield Row("no policy: timers and hooks", str(found.hooks), "none", not found.hooks)
        yield Row("no policy: CPU", cpu, "under 0.5", found.millicores < 0.5)
        yield Row("no policy: memory", memory, "under 90 MB", found.steady_mb < 90)
        return
    tax = found.metrics["node_cpu_tax_ratio"] * _CPUS / 2
    cost = f"{format_percent(tax)} of two cores; the agent {cpu}"
    if case in (_BUSY, _FULL):
        yield Row(f"{case.what}: whole tax", cost, "at most 0.10%", tax <= 0.001)
        is_small = found.steady_mb <= 200 and found.peak_mb <= 300
        yield Row(f"{case.what}: memory", memory, "at most 200 MB, and 300", is_small)
    else:
        yield Row(case.what, f"{cost}; {memory}")


class Node:
    def __init__(self, ground: Ground, cluster: Cluster) -> None:
        self._ground, self._cluster = ground, cluster
        self._program = build_workload(Path("tests/workloads/shapes.c"), ground.folder)
        uids = create_pods(cluster, node_name(), [f"app{at % _APPS}" for at in range(_PODS)])
        self._account = account_that_lists_pods(cluster)
        self._containers = [f"kubepods/pod{uid}/{os.urandom(32).hex()}" for uid in uids]
        for container in self._containers:
            ground.make_cgroup(container)

    @contextlib.contextmanager
    def running(self, case: Case) -> Iterator[int]:
        """A new agent each time, whose PID it gives."""
        cluster = self._cluster
        with contextlib.ExitStack() as stack:
            stack.callback(cluster.stop, "agent")
            argv = [*FLEETPROF, "agent", f"--node-name={node_name()}"]
            argv += [f"--cgroup-root={self._ground.root}", f"--service-account-dir={self._account}"]
            api = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
            cluster.start("agent", [*argv, f"--state-dir={agent_state_folder(cluster)}"], api)
            start_fleetprof(cluster, self._ground.root)
            if case.policies:
                cluster.kubectl("apply", "-f", "-", input=json.dumps(_policies(case)))
                stack.callback(cluster.kubectl, "delete", "pp", "--all")
                cluster.kubectl("wait", "--for=condition=Ready", "pp", "--all", "--timeout=100s")
            # The lowest weight, so that a thousand of them leave the benchmark its turn.
            argv = ["chrt", "--idle", "0", str(self._program), *case.shape.split()]
            workloads = []
            for at in range(case.processes):
                running = self._ground.running(argv, self._containers[at % _PODS])
                workloads.append(stack.enter_context(running))
            # All at once: one at a time, each would wait behind the rest for its turn to die.
            for workload in workloads:
                stack.callback(workload.kill)
            agent = cluster.process("agent")
            assert agent is not None
            yield agent.pid

    def measure(self, pid: int) -> Footprint:
        """Memory is looked at twice a second, from the first sample on."""
        resident, started_ns, started_cpu_ns = [], 0, 0
        for half in range(2 * (_WARM_UP_S + _STEADY_S)):
            if half == 2 * _WARM_UP_S:
                started_ns, started_cpu_ns = time.monotonic_ns(), _cpu_ns(pid)
            for path, period_s in _PROBES_S.items():
                if half % (2 * period_s) == 0:
                    self._get(path)
            resident.append(resident_bytes(pid))
            time.sleep(0.5)
        millicores = 1e3 * (_cpu_ns(pid) - started_cpu_ns) / (time.monotonic_ns() - started_ns)
        found = re.findall(r"(?m)^fleetprof_agent_(\w+) (\S+)$", self._get("metrics"))
        metrics = {name: float(value) for name, value in found}
        steady, peak = (
            (max(each) + metrics["map_bytes"]) / 1e6
            for each in (resident[2 * _WARM_UP_S :], resident)
        )
        return Footprint(millicores, steady, peak, metrics, _hooks(pid))

    def _get(self, path: str) -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with self._cluster.entered(), opener.open(f"{_AGENT}/{path}", timeout=30) as reply:
            return str(reply.read().decode())


def _policies(case: Case) -> dict[str, object]:
    """They share the pods out among them."""
    items = []
    for number in range(case.policies):
        apps = [f"app{at}" for at in range(number, _APPS, case.policies)]
        selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": apps}]}
        spec = {"target": {"pods": {"selector": selector}}, "sampling": {"frequencyHz": case.hz}}
        kind = {"apiVersion": "fleetprof.dev/v1alpha1", "kind": "ProfilingPolicy"}
        items.append({**kind, "metadata": {"name": f"p{number}"}, "spec": spec})
    return {"apiVersion": "v1", "kind": "List", "items": items}


def _cpu_ns(pid: int) -> int:
    return sum(map(process_cpu_ns, family(pid)))


def _hooks(pid: int) -> int:
    kinds = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            kinds.append(os.readlink(link))
    return sum(bool(re.search("perf_event|bpf[-_]link", kind)) for kind in kinds)
