"""How soon agents are back with a leader: one agent after kill -9, and then a whole fleet.

The operators and the API server are real, with TLS and a token for each node. The agents are the
real agent's Link, all in one process, with no sampling and no reports. That process's TLS
handshakes share the machine with the operators, which a real fleet's would not. Its one event loop
also lags by more than a dial's time limit, so the fleet dials with none.
"""

import asyncio
import json
import math
import resource
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Row
from fleetprof.api.protocol import DEFAULT_AUDIENCE
from fleetprof.daemon.address import Address
from fleetprof_agent.control import link
from fleetprof_agent.control.trust import TlsOptions, Trust
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics
from tools.localcluster.cluster import Cluster
from tools.waiting import wait_for

_TLS_NAME = "operator.default.svc"
_DEFAULT = "/api/v1/namespaces/default"
_PORTS = {"first": 7001, "second": 7002}
_MODULE = (sys.executable, "-m", "benchmarks.channel")


def run(agents: int = 5000) -> Iterator[Row]:
    with Cluster.temporary() as cluster:
        cluster.kubectl("create", "serviceaccount", "agent")
        with cluster.entered():
            asyncio.run(_issue_tokens(cluster, agents))
        _start(cluster, "first")
        wait_for(lambda: _metric(cluster, "first", "leader"))
        _start(cluster, "second")
        authorities = cluster.get("configmap", "ca")["data"]["ca.crt"]
        (cluster.folder / "ca.crt").write_text(authorities)

        _dial(cluster, "second", 1)
        _time_until(cluster, "first", 1)
        cluster.stop("first", grace_s=0)
        took_s = _time_until(cluster, "second", 1)
        yield Row("failover after kill -9", f"{took_s:.1f} s", "under 20 s", took_s < 20)

        cluster.stop("agents")
        _start(cluster, "first")
        cpu_s = _metric(cluster, "second", "cpu_seconds_total", "process")
        _dial(cluster, "first", agents)  # At the standby, so each is turned away once.
        took_s = _time_until(cluster, "second", agents)
        what = f"{agents:,} agents that dial at once are admitted"
        yield Row(what, f"{took_s:.1f} s", "under 60 s", took_s < 60)
        cpu_s = _metric(cluster, "second", "cpu_seconds_total", "process") - cpu_s
        yield Row("the leader's CPU time for that", f"{cpu_s:.1f} s")
        megabytes = _metric(cluster, "second", "resident_memory_bytes", "process") / 1e6
        yield Row("the leader's memory then", f"{megabytes:.0f} MB")
        terms = _metric(cluster, "first", "terms_total") + _metric(cluster, "second", "terms_total")
        yield Row("leaders meanwhile", f"{terms:.0f}", "1", terms == 1)


async def _issue_tokens(cluster: Cluster, count: int) -> None:
    async def issue(numbers: range) -> None:
        for name in map("node-{}".format, numbers):
            containers = [{"name": "agent", "image": "none"}]
            spec = {"nodeName": name, "serviceAccountName": "agent", "containers": containers}
            await kube.request(
                "POST", f"{_DEFAULT}/pods", {"metadata": {"name": name}, "spec": spec}
            )
            pod = {"apiVersion": "v1", "kind": "Pod", "name": name}
            request = {"spec": {"audiences": [DEFAULT_AUDIENCE], "boundObjectRef": pod}}
            answer = await kube.request("POST", f"{_DEFAULT}/serviceaccounts/agent/token", request)
            (cluster.folder / name).write_text(answer["status"]["token"])

    kube = Kube(Credentials(str(cluster.kubeconfig)), Metrics())
    try:
        await asyncio.gather(*(issue(range(first, count, 16)) for first in range(16)))
    finally:
        await kube.close()


def _start(cluster: Cluster, name: str) -> None:
    flags = [
        *(f"--listen=127.0.0.1:{_PORTS[name]}", f"--metrics-address=127.0.0.1:{_PORTS[name] + 10}"),
        *("--namespace=default", "--lease=lease", f"--identity={name}"),
        *("--advertise-address=127.0.0.1", "--ca-secret=ca", "--ca-configmap=ca"),
        *(f"--tls-name={_TLS_NAME}", "--agent-service-account=agent"),
    ]
    argv = [sys.executable, "-m", "fleetprof_cli", "operator", *flags]
    cluster.start(name, argv, cluster.environment)
    url = f"http://127.0.0.1:{_PORTS[name] + 10}/readyz"
    cluster.wait_until(name, lambda: cluster.answers(url))


def _metric(cluster: Cluster, name: str, metric: str, prefix: str = "fleetprof_operator") -> float:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = f"http://127.0.0.1:{_PORTS[name] + 10}/metrics"
    with cluster.entered(), opener.open(url, timeout=60) as answer:
        lines = answer.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"{prefix}_{metric} "))


def _time_until(cluster: Cluster, name: str, agents: int) -> float:
    began_s = time.monotonic()
    wait_for(lambda: _metric(cluster, name, "agents_connected") == agents, 180, "the agents")
    return time.monotonic() - began_s


def _dial(cluster: Cluster, name: str, agents: int) -> None:
    cluster.start("agents", [*_MODULE, json.dumps([str(cluster.folder), _PORTS[name], agents])])


async def _be_agents(folder: str, port: int, count: int) -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    if count > 1:
        link._FIRST_DIAL_S = math.inf
    async with asyncio.TaskGroup() as group:
        for node in map("node-{}".format, range(count)):
            options = TlsOptions(_TLS_NAME, None, Path(folder, "ca.crt"), Path(folder, node))
            agent = link.Link(
                Address("127.0.0.1", port), node, lambda _: None, Trust(options, None)
            )
            group.create_task(agent.run())


if __name__ == "__main__":
    asyncio.run(_be_agents(*json.loads(sys.argv[1])))
