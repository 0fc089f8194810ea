"""A whole cluster: the control plane with its controllers, scheduler and DNS, and two nodes.

The nodes hang on a bridge in the cluster's network namespace, which routes between their pods and
has no way out. From that namespace, every node, pod and Service can be reached.
"""

import secrets
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path

from fleetprof.errors import FleetprofError
from tools import host
from tools.images import containerfile
from tools.images.layout import Image
from tools.images.programs import program_images
from tools.localcluster import cgroups
from tools.localcluster.binaries import find_binaries
from tools.localcluster.cluster import SERVICE_RANGE, Cluster
from tools.localcluster.node import BRIDGE, Node
from tools.localcluster.node_programs import NodePrograms, find_node_programs
from tools.localcluster.node_settings import GATEWAY
from tools.localcluster.sandbox import missing_privilege

_NODE_COUNT = 2
_START_TIMEOUT_S = 300
_COREFILE = """\
.:53 {{
    errors
    kubernetes cluster.local {{
        kubeconfig "{kubeconfig}" local
    }}
}}
"""
# What a node needs of the kernel and of the file system that holds its images.
_TRIAL = """
ip link add one type veth peer name other && ip link add nodes type bridge &&
iptables --table nat --append OUTPUT --match comment --comment trial &&
cd "$1" && mkdir lower upper work merged &&
mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay merged
"""


def why_no_kubelets() -> str | None:
    """Why this machine can't run a `KubeletCluster` with our image, if it can't."""
    if reason := missing_privilege() or cgroups.missing_cgroups():
        return reason
    if missing := [name for name in containerfile.PROGRAMS if not host.find_program(name)]:
        return f"not installed: {', '.join(missing)}; run `make setup-kubelets`"
    try:
        find_node_programs(find_binaries())
    except FleetprofError as error:
        return str(error)
    with tempfile.TemporaryDirectory(prefix="fleetprof-trial-") as folder:
        namespaces = ["unshare", "--net", "--mount", "--cgroup", "--pid", "--fork"]
        script = f"PATH=$PATH:/usr/sbin:/sbin{_TRIAL}"
        trial = host.run([*namespaces, "sh", "-c", script, "sh", folder], check=False)
    if trial.returncode:
        problem = trial.stderr.strip().partition("\n")[0]
        return f"a node needs namespaces, veth, bridges, NAT and overlay mounts: {problem}"
    return None


class KubeletCluster(Cluster):
    api_server_names = (*Cluster.api_server_names, f"IP:{GATEWAY}")

    @cached_property
    def programs(self) -> NodePrograms:
        return find_node_programs(self.binaries)

    @property
    def nodes(self) -> list[Node]:
        return [Node(self, number) for number in range(1, _NODE_COUNT + 1)]

    @property
    def cgroup(self) -> str:
        """The cgroup that holds the nodes, relative to each hierarchy's root."""
        return (self.folder / "nodes-cgroup").read_text()

    def boot(self) -> None:
        """Start a cluster with no fleetprof in it, not even the CRDs, which are the chart's."""
        self._make_network()
        authority = self._start_storage_and_api()
        self._start_controllers()
        self._make_cgroup()
        for node in self.nodes:
            node.start(authority, self.programs, f"{self.cgroup}/{node.name}")
        network = [host.find_program("ip") or "ip", "route", "add", SERVICE_RANGE]
        host.run(self.command([*network, "via", self.nodes[0].address]))
        for node in self.nodes:
            self._wait_on(node, "containerd", node.runtime_answers)
        self.load(*program_images())
        for node in self.nodes:
            self._wait_on(node, "kubelet", partial(self._takes_pods, node))
        self.wait_until("controller-manager", self._has_default_account, _START_TIMEOUT_S)

    def is_whole(self) -> bool:
        parts = ["etcd", "api-server", "controller-manager", "scheduler", "dns"]
        return self.is_open() and all(map(self.process, parts + [n.name for n in self.nodes]))

    def load(self, *images: Image) -> None:
        """Put images on every node. There is no registry to pull from."""
        with ThreadPoolExecutor() as pool:
            for image in images:
                list(pool.map(partial(Node.load, image=image), self.nodes))

    def _api_server_options(self) -> list[str]:
        pki = self.folder / "pki"
        return [
            f"--advertise-address={GATEWAY}",
            "--enable-admission-plugins=NodeRestriction",
            f"--kubelet-certificate-authority={pki / 'ca.crt'}",
            f"--kubelet-client-certificate={pki / 'admin.crt'}",
            f"--kubelet-client-key={pki / 'admin.key'}",
            "--kubelet-preferred-address-types=InternalIP",
        ]

    def _make_network(self) -> None:
        steps = [
            # Left to itself, a bridge takes a new address as each node joins.
            f"link add {BRIDGE} address 02:00:00:00:00:01 type bridge",
            f"address add {GATEWAY}/24 dev {BRIDGE}",
            f"link set {BRIDGE} up",
        ]
        ip = [host.find_program("ip") or "ip", "-batch", "-"]
        host.run(self.command(ip), input="\n".join([*steps, ""]))
        with self.entered():
            Path("/proc/sys/net/ipv4/ip_forward").write_text("1")

    def _make_cgroup(self) -> None:
        (self.folder / "nodes-cgroup").write_text(f"fleetprof-nodes-{secrets.token_hex(4)}")
        for hierarchy in cgroups.hierarchies():
            path = Path(hierarchy.mount, self.cgroup)
            self.make_cgroup(path)
            cgroups.inherit_cpuset(path)
            cgroups.hand_down_controllers(path)
            cgroups.weigh_as(path, processes=2 * _NODE_COUNT)

    def _start_controllers(self) -> None:
        paths, pki = self.programs.paths, self.folder / "pki"
        shared = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        options = [
            f"--root-ca-file={pki / 'ca.crt'}",
            f"--service-account-private-key-file={pki / 'service-accounts.key'}",
            f"--flex-volume-plugin-dir={self.folder / 'volume-plugins'}",
            "--node-monitor-period=1s",
        ]
        corefile = self.folder / "Corefile"
        corefile.write_text(_COREFILE.format(kubeconfig=self.kubeconfig))
        for name, argv in (
            ("controller-manager", [paths["kube-controller-manager"], *shared, *options]),
            ("scheduler", [paths["kube-scheduler"], *shared]),
            ("dns", [paths["coredns"], "-conf", corefile]),
        ):
            self.start(name, [str(word) for word in argv], self.environment)

    def _wait_on(self, node: Node, service: str, is_ready: Callable[[], bool]) -> None:
        log = node.folder / "log" / f"{service}.log"
        try:
            self.wait_until(node.name, is_ready, _START_TIMEOUT_S)
        except FleetprofError as error:
            tail = log.read_text(errors="replace").splitlines()[-10:] if log.exists() else []
            raise FleetprofError("\n  ".join([f"{error}\nIts {service} logged:", *tail])) from None

    def _takes_pods(self, node: Node) -> bool:
        if not (state := self.api.find("node", node.name)):
            return False
        conditions = {each["type"]: each["status"] for each in state["status"]["conditions"]}
        return conditions["Ready"] == "True" and not state["spec"].get("taints")

    def _has_default_account(self) -> bool:
        return bool(self.api.find("serviceaccount", "default"))
