"""The real parts: an API server with the fleet's objects, and the operator as the chart runs it."""

import asyncio
import ssl
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.bench import process_cpu_ns
from benchmarks.fleet.agents import Operator
from fleetprof.api.names import API_VERSION, POLICY_KIND
from fleetprof.api.protocol import DEFAULT_AUDIENCE
from fleetprof.errors import FleetprofError
from fleetprof_operator.kube.client import NODES, POLICIES, Kube
from tools.localcluster.cluster import Cluster

POLICY_COUNT = 20
_PORT, _METRICS_PORT = 7443, 9440
_TLS_NAME = "operator.default.svc"
_DEFAULT = "/api/v1/namespaces/default"
_AT_ONCE = 16


class Stage:
    """Use it inside the cluster's network namespace."""

    def __init__(self, cluster: Cluster, kube: Kube) -> None:
        self._cluster, self.kube = cluster, kube
        self.tokens: dict[str, str] = {}
        """By node."""
        self.policies: dict[str, str] = {}
        """Each one's UID by its name."""

    async def furnish(self, nodes: int) -> None:
        """Grow the cluster to this many nodes, each with an agent's pod and that pod's token."""
        if not self.policies:
            account = {"metadata": {"name": "agent"}}
            await self.kube.request("POST", f"{_DEFAULT}/serviceaccounts", account)
            for name in map("policy-{:02}".format, range(POLICY_COUNT)):
                made = await self.kube.request("POST", POLICIES.path, _policy(name))
                self.policies[name] = made["metadata"]["uid"]
        names = map("node-{:04}".format, range(len(self.tokens), nodes))

        async def add_nodes() -> None:
            for name in names:
                self.tokens[name] = await self._add_node(name)

        await asyncio.gather(*(add_nodes() for _ in range(_AT_ONCE)))

    async def _add_node(self, name: str) -> str:
        await self.kube.request("POST", NODES.path, _node(name))
        containers = [{"name": "agent", "image": "none"}]
        spec = {"nodeName": name, "serviceAccountName": "agent", "containers": containers}
        pod = {"metadata": {"name": name}, "spec": spec | {"automountServiceAccountToken": False}}
        await self.kube.request("POST", f"{_DEFAULT}/pods", pod)
        bound = {"apiVersion": "v1", "kind": "Pod", "name": name}
        request = {"spec": {"audiences": [DEFAULT_AUDIENCE], "boundObjectRef": bound}}
        answer = await self.kube.request("POST", f"{_DEFAULT}/serviceaccounts/agent/token", request)
        return str(answer["status"]["token"])

    async def start_operator(self) -> None:
        flags = [
            *(f"--listen=127.0.0.1:{_PORT}", f"--metrics-address=127.0.0.1:{_METRICS_PORT}"),
            *("--namespace=default", "--ca-secret=ca", "--ca-configmap=ca"),
            *(f"--tls-name={_TLS_NAME}", "--agent-service-account=agent"),
        ]
        argv = [sys.executable, "-m", "fleetprof_cli", "operator", *flags]
        await asyncio.to_thread(self._cluster.start, "operator", argv, self._cluster.environment)

    async def kill_operator(self) -> None:
        await asyncio.to_thread(self._cluster.stop, "operator", 0)

    async def operator(self) -> Operator:
        """Once it is ready."""
        url = f"http://127.0.0.1:{_METRICS_PORT}/readyz"
        await asyncio.to_thread(
            self._cluster.wait_until, "operator", lambda: self._cluster.answers(url)
        )
        # The operator can't tell, and checking for a whole fleet would take the CPU that it needs.
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
        tls.set_alpn_protocols(["h2"])
        return Operator(_PORT, _TLS_NAME, tls)

    async def metrics(self) -> Callable[..., float]:
        """The operator's, as a function from a name and labels to the sum of those series."""
        url = f"http://127.0.0.1:{_METRICS_PORT}/metrics"
        async with aiohttp.request("GET", url) as answer:
            families = text_string_to_metric_families(await answer.text())
        samples = [sample for family in families for sample in family.samples]
        return lambda name, **labels: sum(
            sample.value
            for sample in samples
            if sample.name == f"fleetprof_operator_{name}"
            and labels.items() <= sample.labels.items()
        )

    def cpu_s(self, service: str = "operator") -> float:
        return process_cpu_ns(self._pid(service)) / 1e9

    def peak_megabytes(self) -> float:
        status = Path(f"/proc/{self._pid('operator')}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def _pid(self, service: str) -> int:
        if process := self._cluster.process(service):
            return process.pid
        log = self._cluster.log(service).read_text()
        raise FleetprofError(f"the {service} has died:\n{log[-2000:]}")


async def until(holds: Callable[[], Awaitable[object]], limit_s: float, every_s: float) -> bool:
    """Whether it came to hold in time."""
    deadline_s = asyncio.get_running_loop().time() + limit_s
    while not await holds():
        if asyncio.get_running_loop().time() > deadline_s:
            return False
        await asyncio.sleep(every_s)
    return True


def _policy(name: str) -> dict[str, Any]:
    pods = {"namespaces": ["shop"], "selector": {"matchLabels": {"app": name}}}
    return {
        "apiVersion": API_VERSION,
        "kind": POLICY_KIND,
        "metadata": {"name": name},
        "spec": {"target": {"pods": pods}},
    }


def _node(name: str) -> dict[str, Any]:
    labels = {
        "kubernetes.io/os": "linux",
        "kubernetes.io/arch": "amd64",
        "kubernetes.io/hostname": name,
        "node.kubernetes.io/instance-type": "standard-16",
        "topology.kubernetes.io/region": "region-1",
        "topology.kubernetes.io/zone": "region-1a",
    }
    status = {"conditions": [{"type": "Ready", "status": "True"}]}
    return {"metadata": {"name": name, "labels": labels}, "status": status}
