"""A node with no kubelet: the test writes Pods to a real API server, and makes their cgroups."""

import contextlib
import secrets
import socket
import threading
from dataclasses import dataclass, field

from fleetprof_agent.system.api_server import ApiServer
from fleetprof_agent.targets.pods.feed import PodFeed
from tests.support.relay import Relay
from tools.localcluster.api import RequestError

_RBAC = "/apis/rbac.authorization.k8s.io/v1"


class ApiRelay(Relay):
    """From a port of the test's own loopback to the API server's."""

    def __init__(self, connect):
        self.silent = self.refusing = False
        self._connect, self._carried = connect, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """An injected fault: ends every connection, and every new one while `refusing`."""
        self.refusing = True
        for near in self._carried:
            with contextlib.suppress(OSError):
                near.shutdown(socket.SHUT_RDWR)

    def _carry(self, near):
        self._carried.append(near)
        if self.refusing:
            near.close()
        else:
            super()._carry(near)


@dataclass
class WrittenPod:
    namespace: str
    name: str
    uid: str
    ids: dict = field(default_factory=dict)
    """The runtime's ID of each container."""

    @property
    def url(self):
        return f"/api/v1/namespaces/{self.namespace}/pods/{self.name}"

    @property
    def cgroup(self):
        return f"kubepods/burstable/pod{self.uid}"

    def cgroup_of(self, container):
        return f"{self.cgroup}/{self.ids[container]}"


class PodNode(contextlib.AbstractContextManager):
    def __init__(self, cluster, folder):
        self.name = f"node-{secrets.token_hex(4)}"
        self.account_dir = folder
        self._cluster, self._pods, self._namespaces = cluster, [], set()
        pki = cluster.folder / "pki"
        (folder / "ca.crt").write_bytes((pki / "ca.crt").read_bytes())
        self._make_account()
        self.renew_token()
        self.relay = ApiRelay(self._connect)
        self.api = ApiServer("127.0.0.1", self.relay.port, folder)

    def __exit__(self, *_):
        self.api.close()
        self.relay.close()
        for pod in list(self._pods):
            self.delete(pod)

    def feed(self, **options):
        return PodFeed(self.api, self.name, **options)

    def renew_token(self):
        url = "/api/v1/namespaces/default/serviceaccounts/pod-reader/token"
        (self.account_dir / "token").write_text(self._call("POST", url, {})["status"]["token"])

    def create(self, namespace, name, containers=("main",), node=None, **metadata):
        """Its containers have IDs, which are not in its status yet."""
        if namespace not in self._namespaces:
            self._namespaces.add(namespace)
            self._call("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
            accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
            self._call("POST", accounts, {"metadata": {"name": "default"}})
        declared = [{"name": each, "image": f"{each}:1"} for each in containers]
        body = {
            "metadata": {"name": name, **metadata},
            "spec": {"nodeName": node or self.name, "containers": declared},
        }
        uid = self._call("POST", f"/api/v1/namespaces/{namespace}/pods", body)["metadata"]["uid"]
        ids = {each: secrets.token_hex(32) for each in containers}
        self._pods.append(WrittenPod(namespace, name, uid, ids))
        return self._pods[-1]

    def report_running(self, pod):
        statuses = [
            {"name": name, "containerID": f"containerd://{each}", "state": {"running": {}}}
            for name, each in pod.ids.items()
        ]
        self._call("PATCH", f"{pod.url}/status", {"status": {"containerStatuses": statuses}})

    def namespace_uid(self, name):
        return self._call("GET", f"/api/v1/namespaces/{name}", None)["metadata"]["uid"]

    def remove_namespace(self, name):
        """By force, since no controller runs here. Its pods stay."""
        self._namespaces.remove(name)
        body = self._call("DELETE", f"/api/v1/namespaces/{name}", {})
        self._call("PUT", f"/api/v1/namespaces/{name}/finalize", body | {"spec": {}})

    def change(self, pod, **metadata):
        self._call("PATCH", pod.url, {"metadata": metadata})

    def delete(self, pod):
        self._pods.remove(pod)
        self._call("DELETE", pod.url, {"gracePeriodSeconds": 0})

    def _make_account(self):
        """With the rights that the chart gives an agent, and no others."""
        named = {"metadata": {"name": "pod-reader"}}
        rules = [
            {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
            {"apiGroups": [""], "resources": ["namespaces"], "verbs": ["get"]},
        ]
        binding = {
            "roleRef": {"kind": "ClusterRole", "name": "pod-reader"},
            "subjects": [{"kind": "ServiceAccount", "name": "pod-reader", "namespace": "default"}],
        }
        self._call("POST", f"{_RBAC}/clusterroles", {**named, "rules": rules})
        self._call("POST", f"{_RBAC}/clusterrolebindings", {**named, **binding})
        self._call("POST", "/api/v1/namespaces/default/serviceaccounts", named)

    def _connect(self):
        with self._cluster.entered():
            return socket.create_connection(("127.0.0.1", 6443), timeout=60)

    def _call(self, method, url, body):
        kind = "merge-patch+json" if method == "PATCH" else "json"
        try:
            headers = {"Content-Type": f"application/{kind}"}
            return self._cluster.api.request(method, url, body, headers)
        except RequestError as error:
            if "AlreadyExists" not in str(error):
                raise
        return None
