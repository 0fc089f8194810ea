"""A namespace set up as docs/install.md says, and the daemons run in it as if in pods.

There is no kubelet: a Pod is an object that a token can be bound to, and each daemon gets its
ServiceAccount's folder through a mount of its own.
"""

import contextlib
import itertools
import json
import queue
import shutil
import socket
import subprocess
import threading

import grpc

from fleetprof.api.agent_pb2 import AgentMessage, Hello
from fleetprof.api.protocol import DEFAULT_AUDIENCE
from tests.support.agent import Agent
from tests.support.cli import FLEETPROF, after
from tests.support.manual import blocks
from tests.support.operator import Operator
from tests.support.relay import Relay
from tests.support.scripted_agent import open_stream

TLS_NAME = "fleetprof-operator.test.svc"
CA = "fleetprof-ca"
LEASE = "fleetprof-operator"
_IN_A_POD = ("env", "-u", "KUBECONFIG", "KUBERNETES_SERVICE_HOST=127.0.0.1")
_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
_numbers = itertools.count()
_ports = itertools.count(20000)


def _object(kind, name, **fields):
    version = "rbac.authorization.k8s.io/v1" if "Role" in kind else "v1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, **fields}


def replace_file(path, text):
    path.with_suffix(".new").write_text(text)
    return path.with_suffix(".new").replace(path)


class Site:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.namespace = f"site-{next(_numbers)}"
        objects = [
            _object("Namespace", self.namespace),
            *(_object("ServiceAccount", name) for name in ("operator", "agent", "stranger")),
            *(_object(kind, CA) for kind in ("Secret", "ConfigMap")),
            self._binding("ClusterRole", "fleetprof-operator", "operator"),
            self._binding("ClusterRole", "fleetprof-token-reviews", "operator"),
            self._binding("Role", "fleetprof-operator", "operator"),
            self._binding("Role", "fleetprof-agent", "agent"),
        ]
        documents = [*map(json.dumps, objects), *blocks("install.md", "yaml")]
        self.kubectl("apply", "-f", "-", input="---\n" + "\n---\n".join(documents))

    def _binding(self, kind, role, account):
        return _object(
            f"{kind}Binding",
            f"{self.namespace}-{role}",
            roleRef={"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": role},
            subjects=[{"kind": "ServiceAccount", "name": account, "namespace": self.namespace}],
        )

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options).stdout

    def get(self, kind, name):
        return self.cluster.get(kind, name, self.namespace)

    @contextlib.contextmanager
    def watched(self, kind, name, field):
        """Gives a list that, at the end, holds each value that this field of the object had."""
        command = [self.cluster.binaries.kubectl, f"--kubeconfig={self.cluster.kubeconfig}"]
        command += ["-n", self.namespace, "get", kind, name, "--watch", r"-o=jsonpath={@}{'\n'}"]
        argv = self.cluster.command(command)
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as watch:
            try:
                values = [json.loads(watch.stdout.readline())[field]]
                yield values
                self.kubectl("label", kind, name, "watch=over")  # The watch may lag.
                for version in map(json.loads, watch.stdout):
                    if "labels" in version["metadata"]:
                        break
                    values.append(version[field])
            finally:
                watch.terminate()

    def bundle(self):
        return self.get("configmap", CA).get("data", {}).get("ca.crt", "")

    def pod(self, node, account="agent"):
        name = f"{account}-{next(_numbers)}"
        containers = [{"name": "main", "image": "none"}]
        spec = {"nodeName": node, "serviceAccountName": account, "containers": containers}
        self.kubectl("create", "-f", "-", input=json.dumps(_object("Pod", name, spec=spec)))
        return name

    def delete_pod(self, name):
        self.kubectl("delete", "pod", name, "--force", "--wait=false")

    def token(self, pod=None, audience=DEFAULT_AUDIENCE, account="agent"):
        flags = [f"--audience={audience}"] if audience else []
        if pod:
            account = pod.rpartition("-")[0]
            flags += ["--bound-object-kind=Pod", f"--bound-object-name={pod}"]
        return self.kubectl("create", "token", account, *flags).strip()

    def account_dir(self, token):
        folder = self.folder / f"account-{next(_numbers)}"
        folder.mkdir()
        shutil.copy(self.cluster.folder / "pki" / "ca.crt", folder)
        (folder / "token").write_text(token)
        return folder


class Replica(Operator):
    """It logs in with the ServiceAccount's token, and has only the documented roles."""

    def __init__(self, site, *flags, source=(f"--ca-secret={CA}",), under=()):
        super().__init__(site.cluster, port=next(_ports), metrics_port=next(_ports))
        self.identity = self._name
        self.port = self._port
        self.pod = site.pod("control", "operator")
        self.account_dir = site.account_dir(site.token(self.pod, audience=None))
        mount = f"mount -t tmpfs none /var/run; mkdir -p {_ACCOUNT_DIR}; "
        mount += f"mount --bind {self.account_dir} {_ACCOUNT_DIR}"
        self.argv = [
            *(*after(mount), *_IN_A_POD, "KUBERNETES_SERVICE_PORT=6443", "POD_IP=127.0.0.1"),
            *(f"POD_NAMESPACE={site.namespace}", f"POD_NAME={self.identity}", *under),
            *(*FLEETPROF, "operator", f"--listen=0.0.0.0:{self._port}", *source),
            *(f"--metrics-address=127.0.0.1:{self._metrics_port}", f"--tls-name={TLS_NAME}"),
            *(f"--ca-configmap={CA}", "--agent-service-account=agent", *flags),
        ]


class PodAgent(Agent):
    def __init__(self, site, node, cgroup_root, port, under=()):
        state = site.folder / f"state-{next(_numbers)}"
        under = (*_IN_A_POD, "KUBERNETES_SERVICE_PORT=6443", *under)
        super().__init__(site.cluster, node, cgroup_root, state, under, next(_ports))
        self.first_pod = site.pod(node)
        account_dir = site.account_dir(site.token(audience=None))
        self.token_file = replace_file(account_dir / "ours", site.token(self.first_pod))
        self.argv += [
            *(f"--operator=127.0.0.1:{port}", f"--tls-name={TLS_NAME}"),
            *(f"--ca-configmap={site.namespace}/{CA}", f"--token-file={self.token_file}"),
            f"--service-account-dir={account_dir}",
        ]


class Caller:
    """One stream over TLS, which says Hello and then whatever is put in `outbox`."""

    def __init__(self, replica, authorities, node, token):
        options = [
            ("grpc.ssl_target_name_override", TLS_NAME),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        credentials = grpc.ssl_channel_credentials(authorities.encode())
        if token:
            credentials = grpc.composite_channel_credentials(
                credentials, grpc.access_token_call_credentials(token)
            )
        self._channel = grpc.secure_channel(replica.target, credentials, options)
        self.outbox = queue.SimpleQueue()
        self.outbox.put(AgentMessage(hello=Hello(node=node)))
        self.call = open_stream(self._channel, iter(self.outbox.get, None))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.outbox.put(None)
        self._channel.close()

    def is_admitted(self):
        """Wait for the first assignment, or the refusal."""
        with contextlib.suppress(grpc.RpcError):
            return next(self.call).HasField("assignment")
        return False


class Service(Relay):
    """Stands in for a ClusterIP: each connection goes to the next of `ports`, dead or alive.

    None is an endpoint whose node has died, and that answers nothing.
    """

    def __init__(self, cluster, ports):
        self.silent = False
        self.route(ports)
        with cluster.entered():  # The thread, and those that it starts, stay in the namespace.
            self._listener = socket.create_server(("127.0.0.1", 0))
            self._void = socket.create_server(("127.0.0.1", 0))
            threading.Thread(target=self._accept, daemon=True).start()
        self.port = self._listener.getsockname()[1]

    def route(self, ports):
        self._turns = itertools.cycle(ports)

    def _connect(self):
        port = next(self._turns) or self._void.getsockname()[1]
        return socket.create_connection(("127.0.0.1", port))

    def close(self):
        super().close()
        self._void.close()
