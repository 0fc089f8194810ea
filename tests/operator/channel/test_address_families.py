"""Two replicas and an agent with the chart's own addresses, each pod in a network namespace."""

import contextlib
import socket
import sys
from pathlib import Path

import pytest

from fleetprof.api.reply import Answer
from tests.support.chart import container, render
from tests.support.gateway import HOME, ChartSite, events_of, patiently, post
from tests.support.site import PodAgent, Replica
from tests.support.waiting import wait_for
from tools import host
from tools.localcluster.cluster import Cluster

pytestmark = [pytest.mark.bpf, pytest.mark.shares, pytest.mark.cluster]
V4, V6 = "10.98.0.{}", "fd98::{}"
PORTS = (7443, 8443, 9440, 9441)
WITHOUT_IPV6 = (sys.executable, "-P", host.CHECKOUT / "tests" / "support" / "without_ipv6.py")
# The pods' addresses with their first one first, the namespace's sysctl, and what each runs under.
NETWORKS = {
    "IPv6 first": ((V6, V4), "bindv6only", ()),
    "IPv6 switched off": ((V4,), "conf/all/disable_ipv6", ()),
    "IPv6 not in the kernel": ((V4,), "conf/all/disable_ipv6", WITHOUT_IPV6),
}


class Bridged(Cluster):
    api_server_names = (*Cluster.api_server_names, *(f"IP:{each.format(1)}" for each in (V4, V6)))

    def _api_server_options(self):
        return [*super()._api_server_options(), "--bind-address=::"]


def ip(under, *steps):
    host.run([*under, host.find_program("ip"), "-batch", "-"], input="\n".join([*steps, ""]))


def addresses(families, number, device):
    lengths = {V4: "/24", V6: "/64 nodad"}
    return [f"address add {each.format(number)}{lengths[each]} dev {device}" for each in families]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Bridged.temporary() as cluster:
        bridge = ["link add pods address 02:00:00:00:00:01 type bridge", "link set pods up"]
        ip(cluster.command([]), *bridge, *addresses((V4, V6), 1, "pods"))
        cluster.add_node("worker")
        yield ChartSite(cluster, tmp_path_factory.mktemp("site"))


@contextlib.contextmanager
def pod_network(cluster, number, families, sysctl):
    """Gives the command that runs another inside it."""
    name, own = f"pod{number}", Path("/proc/self/ns/net").readlink()
    script = f"echo 1 >/proc/sys/net/ipv6/{sysctl} && echo made && exec sleep infinity"
    cluster.start(name, ["unshare", "--net", "sh", "-c", script])
    try:
        cluster.wait_until(name, lambda: "made" in cluster.log(name).read_text())
        pid = cluster.process(name).pid
        assert Path(f"/proc/{pid}/ns/net").readlink() != own
        inside = ("nsenter", f"--net=/proc/{pid}/ns/net")
        pair = f"link add {name} type veth peer name eth0 netns {pid}"
        ip(cluster.command([]), pair, f"link set {name} master pods up")
        ip(inside, "link set lo up", "link set eth0 up", *addresses(families, number, "eth0"))
        yield inside
    finally:
        cluster.stop(name, grace_s=0)


def listening(component):
    flags = ("--listen=", "--fetch-listen=", "--metrics-address=")
    return [word for word in container(render(), component)["args"] if word.startswith(flags)]


def reached_at(daemon, cluster, address, port):
    def connect(_):
        with cluster.entered():
            return socket.create_connection((address, port), timeout=30)

    daemon._connect, daemon.address = connect, address
    return daemon


@pytest.mark.parametrize(
    "network", [pytest.param(n, marks=[pytest.mark.slow] * n.endswith("off")) for n in NETWORKS]
)
def test_every_port_answers_and_a_standby_leads_agents_and_fetches_to_the_leader(
    site, workloads, network
):
    cluster, (families, sysctl, under) = site.cluster, NETWORKS[network]
    first = 2 + 2 * list(NETWORKS).index(network)
    in_a_pod = ("env", f"KUBERNETES_SERVICE_HOST={families[0].format(1)}")
    with contextlib.ExitStack() as stack:
        replicas = []
        for number in (first, first + 1):
            address = families[0].format(number)
            inside = stack.enter_context(pod_network(cluster, number, families, sysctl))
            flags = (*listening("operator"), *site.flags(address))
            replica = Replica(site, *flags, under=(*inside, *in_a_pod, *under))
            replicas.append(stack.enter_context(reached_at(replica, cluster, address, 9440)))
            wait_for(lambda: replicas[0].records("leading"), 60, "the first to lead")
        leader, standby = replicas

        agent = PodAgent(site, "worker", workloads.root, 7443, under=(*inside, *in_a_pod, *under))
        host_part = f"[{standby.address}]" if ":" in standby.address else standby.address
        agent.argv += [f"--operator={host_part}:7443", *listening("agent")]
        stack.enter_context(reached_at(agent, cluster, standby.address, 9441))
        wait_for(lambda: leader.metric("reports_total"), 60, "the agent to find the leader")

        for family in families:
            for port in PORTS:
                with cluster.entered():
                    socket.create_connection((family.format(first + 1), port), timeout=30).close()

        reader = site.certified(f"reader-{first}")
        site.grant(reader, HOME)
        for family in families:
            issued, port = reader.create(HOME), (family.format(first + 1), 8443)
            answer = patiently(lambda i=issued, p=port: post(cluster, p, i.path, i.headers))
            _, [event] = events_of(answer)
            assert (type(event), event.node) == (Answer, "worker")
        started = leader.records("fetch started")
        assert [each["peer"] for each in started] == [standby.address] * len(families)
        assert [each["forwarded_for"] for each in started] == [each.format(1) for each in families]
