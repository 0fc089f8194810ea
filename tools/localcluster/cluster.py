"""The control plane: a real etcd and kube-apiserver in a sandbox, with fleetprof's CRDs.

Each cluster has its own loopback, so all use the same ports. There is no controller manager,
scheduler or kubelet: a Node is an object that `add_node` writes, and nothing collects garbage.
"""

import contextlib
import ssl
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Self

from fleetprof.api.names import API_VERSION
from tools import host
from tools.localcluster.api import PORT, Api, Object, unless_absent
from tools.localcluster.binaries import Binaries, find_binaries
from tools.localcluster.pki import Authority
from tools.localcluster.sandbox import Sandbox

API_SERVER_URL = f"https://127.0.0.1:{PORT}"
_ETCD_URL = "http://127.0.0.1:2379"
SERVICE_RANGE = "10.96.0.0/16"
_API_SERVER_NAMES = ("IP:127.0.0.1", "IP:10.96.0.1", "DNS:localhost", "DNS:kubernetes.default.svc")
_CRDS = host.CHECKOUT / "crds"


class Cluster(Sandbox):
    api_server_names: tuple[str, ...] = _API_SERVER_NAMES

    @classmethod
    @contextlib.contextmanager
    def temporary(cls) -> Iterator[Self]:
        """A running cluster that leaves nothing behind, even if this process is killed."""
        binaries = find_binaries()
        with tempfile.TemporaryDirectory(prefix="fleetprof-cluster-") as folder:
            cluster = cls(Path(folder))
            cluster.binaries = binaries
            try:
                cluster.open(temporary=True)
                cluster.boot()
                yield cluster
            finally:
                cluster.close()

    @cached_property
    def binaries(self) -> Binaries:
        return find_binaries()

    @cached_property
    def api(self) -> Api:
        return Api(self)

    @property
    def kubeconfig(self) -> Path:
        return self.folder / "kubeconfig"

    @property
    def environment(self) -> dict[str, str]:
        """What points a client in the namespace at this cluster."""
        return {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self.folder / "kubectl-cache"),
            "NO_PROXY": "127.0.0.1,localhost",
            "no_proxy": "127.0.0.1,localhost",
        }

    def boot(self) -> None:
        """Start all that the cluster is made of, in its open sandbox."""
        self.start_control_plane()

    def start_control_plane(self) -> None:
        self._start_storage_and_api()
        if any(_CRDS.glob("*.yaml")):
            self.kubectl("apply", "--server-side", "-f", str(_CRDS))
            self.kubectl("wait", "--for=condition=Established", "--timeout=60s", "crd", "--all")

    def _start_storage_and_api(self) -> Authority:
        authority = Authority(self.folder / "pki")
        authority.issue("api-server", "/CN=kube-apiserver", self.api_server_names)
        authority.issue("service-accounts", "/CN=service-accounts")
        admin = authority.issue("admin", "/O=system:masters/CN=admin")
        authority.write_kubeconfig(self.kubeconfig, API_SERVER_URL, admin)
        self._start_etcd()
        self._start_api_server()
        return authority

    def restart_api_server(self) -> None:
        """Kill the API server, which breaks every watch, and return when a new one is ready."""
        self.stop("api-server", grace_s=0)
        self._start_api_server()

    def close(self) -> None:
        # The API server drains watches for a minute after SIGTERM, and has nothing to save.
        # Nor has a node, whose pods end with it.
        for name in self.services():
            at_once = name in ("api-server", "etcd", "dns") or name.startswith("node-")
            self.stop(name, grace_s=0 if at_once else 10)
        super().close()

    def kubectl(
        self, *args: str | Path, input: str | None = None, check: bool = True
    ) -> subprocess.CompletedProcess[str]:
        options = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/kubectl-cache"]
        argv = self.command([self.binaries.kubectl, *options, *args])
        return host.run(argv, input=input, check=check, timeout_s=170)

    def get(self, kind: str, name: str, namespace: str = "default") -> Object:
        return self.api.get(kind, name, namespace)

    def add_node(
        self, name: str, labels: Mapping[str, str] | None = None, ready: bool = True
    ) -> None:
        """Register a Linux node, or set the labels and readiness of one that exists."""
        condition = {"type": "Ready", "status": str(ready), "reason": "LocalCluster"}
        node = {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux", **(labels or {})}},
            "status": {"conditions": [condition]},
        }
        # A new Node takes its status as it is created, so no watcher sees it without one.
        if self.api.find("node", name):
            self.api.request("PUT", f"{self.api.path('node', name)}/status", node)
        else:
            self.api.request("POST", self.api.path("node"), node)

    def reset(self) -> None:
        """Delete every fleetprof object, node and event."""
        with unless_absent():
            for each in self.api.request("GET", f"/apis/{API_VERSION}")["resources"]:
                if "/" not in each["name"]:
                    self.api.delete_all(each["name"])
        for kind in ("nodes", "events"):
            self.api.delete_all(kind)

    def answers(self, url: str, tls: ssl.SSLContext | None = None) -> bool:
        """Whether a GET of `url`, on the cluster's loopback, succeeds."""
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)
        )
        with self.entered(), contextlib.suppress(OSError), opener.open(url, timeout=5):
            return True
        return False

    def _start_etcd(self) -> None:
        options = [
            f"--data-dir={self.folder / 'etcd'}",
            f"--listen-client-urls={_ETCD_URL}",
            f"--advertise-client-urls={_ETCD_URL}",
            "--listen-peer-urls=http://127.0.0.1:2380",
            "--unsafe-no-fsync",
        ]
        # etcd 3.4 starts on arm64 only when told to, and the name is ignored elsewhere.
        self.start("etcd", [self.binaries.etcd, *options], {"ETCD_UNSUPPORTED_ARCH": "arm64"})
        self.wait_until("etcd", lambda: self.answers(f"{_ETCD_URL}/health"))

    def _api_server_options(self) -> list[str]:
        return [
            "--bind-address=127.0.0.1",
            # With only a loopback there is no address to publish as the `kubernetes` Service.
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            # It taints each new Node as not ready, for a controller that isn't here to undo.
            "--disable-admission-plugins=TaintNodesByCondition",
        ]

    def _start_api_server(self) -> None:
        pki = self.folder / "pki"
        options = [
            f"--etcd-servers={_ETCD_URL}",
            f"--secure-port={PORT}",
            f"--tls-cert-file={pki / 'api-server.crt'}",
            f"--tls-private-key-file={pki / 'api-server.key'}",
            f"--client-ca-file={pki / 'ca.crt'}",
            "--authorization-mode=Node,RBAC",
            "--allow-privileged",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={pki / 'service-accounts.crt'}",
            f"--service-account-signing-key-file={pki / 'service-accounts.key'}",
            f"--service-cluster-ip-range={SERVICE_RANGE}",
            *self._api_server_options(),
        ]
        self.start("api-server", [self.binaries.api_server, *options])
        self.wait_until(
            "api-server",
            lambda: all(
                self.answers(f"{API_SERVER_URL}{path}", self.api.tls)
                for path in ("/readyz", "/api/v1/namespaces/default")
            ),
        )
