"""What other clusters have: a full node, another architecture, CRI-O's seccomp profile."""

import json
from datetime import UTC, datetime

import pytest

from tests.support.chart import container as rendered_container
from tests.support.chart import render
from tests.support.cli import FLEETPROF
from tests.support.crio import seccomp_profile
from tests.support.policies import conditions
from tests.support.shop import MARKS, NODES, container, functions, name_of, pod, policy
from tests.support.waiting import wait_for
from tools import host
from tools.localcluster.pods import own_pods

pytestmark = MARKS


def test_a_pod_of_the_agents_priority_waits_for_free_cpu_and_evicts_nobody(shop):
    [agent, _] = (each["spec"] for each in own_pods(shop.cluster, "agent"))
    assert agent["priority"] > 0
    everything = shop.cluster.get("node", NODES[0])["status"]["allocatable"]["cpu"]
    # There would be room for it if every pod of a lower priority left.
    own = agent["containers"][0]["resources"]["requests"]["cpu"]
    millicores = 1000 * int(everything) - int(own.removesuffix("m"))
    large = container("search", resources={"requests": {"cpu": f"{millicores}m"}})
    waiting = pod("waiting", "waiting", large, priorityClassName=agent["priorityClassName"])
    waiting["spec"]["nodeSelector"] = {"kubernetes.io/hostname": waiting["spec"].pop("nodeName")}
    before = shop.own_pod_names(), *map(name_of, shop.pods("checkout"))
    shop.apply(waiting)
    try:
        found = wait_for(lambda: conditions(shop.get("pod", "waiting")["status"]))
    finally:
        shop.delete(waiting)
    said = found["PodScheduled"]["message"]
    assert "Insufficient cpu" in said and "preemptionPolicy=Never" in said
    assert (shop.own_pod_names(), *map(name_of, shop.pods("checkout"))) == before


def test_a_node_of_another_architecture_gets_no_pod_and_is_missed_by_nothing(shop):
    """It has no kubelet, so a pod on it would never start, as with an image that it can't run."""
    cluster, since = shop.cluster, datetime.now(UTC).isoformat()
    settings = [f"{name}={value}" for name, value in cluster.environment.items()]
    fetch = [*FLEETPROF, "fetch", "checkout", "--from", since, "--allow-lossy"]
    probe = policy("mixed-fleet", {"pods": {"namespaces": ["shop"]}})
    cluster.add_node("other", {"kubernetes.io/arch": "riscv64"})
    try:
        shop.apply(probe)
        assert shop.wait_until_healthy("mixed-fleet")["summary"]["matchedNodes"] == len(NODES)
        assert [each["spec"]["nodeName"] for each in own_pods(cluster, "agent")] == NODES
        assert "partial" not in host.run(cluster.command(["env", *settings, *fetch])).stderr
    finally:
        shop.delete(probe)
        shop.kubectl("delete", "node", "other")
    assert "partial" not in host.run(cluster.command(["env", *settings, *fetch])).stderr


@pytest.mark.slow
def test_the_agent_samples_under_cri_os_seccomp_profile(shop):
    granted = rendered_container(render(), "agent")["securityContext"]["capabilities"]["add"]
    for node in shop.cluster.nodes:
        folder = node.folder / "lib" / "kubelet" / "seccomp"
        folder.mkdir(exist_ok=True)
        (folder / "crio.json").write_text(json.dumps(seccomp_profile(granted)))
    chosen = "agent.seccompProfile.type=Localhost,agent.seccompProfile.localhostProfile=crio.json"
    try:
        shop.install(f"--set={chosen}")
        assert "handle_checkout" in functions(shop.samples_from_now("checkout"))
        shop.wait_until_healthy()
    finally:
        shop.install()
