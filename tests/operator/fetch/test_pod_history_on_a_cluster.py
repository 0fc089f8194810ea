"""The real operator, with the chart's roles, and nodes without agents. Pods are only objects."""

import json

import pytest

from fleetprof.api.reply import Missing
from tests.support.gateway import ChartSite
from tests.support.policies import conditions, manifest
from tests.support.waiting import wait_for
from tools.localcluster import gateway
from tools.localcluster.cluster import Cluster

pytestmark = [pytest.mark.cluster, pytest.mark.slow, pytest.mark.timeout(600)]


def test_a_node_without_an_agent_concerns_a_tenant_only_through_its_own_pods(tmp_path):
    with Cluster.temporary() as cluster:
        site = ChartSite(cluster, tmp_path)
        replica = site.replica(gateway.ADDRESSES[0])
        replica.argv.append("--grace=1s")
        with replica:
            wait_for(lambda: site.get("configmap", "fleetprof-nodes").get("data"), 60, "a leader")
            check(cluster, site)


def check(cluster, site):
    def in_shop(*arguments, **options):
        return cluster.kubectl("-n", "shop", *arguments, **options).stdout

    def run_pod(name, node):
        in_shop(
            "run", name, "--image=none", f"--overrides={json.dumps({'spec': {'nodeName': node}})}"
        )

    def stalls_on():
        status = cluster.api.get("ppp", "p", "shop").get("status", {})
        message = conditions(status).get("Stalled", {}).get("message", "")
        return [name for name in ("hosting", "other") if name in message]

    def missed():
        events = tenant.fetch("shop", policy="shop/p")[1]
        return sorted(each.node for each in events if isinstance(each, Missing))

    cluster.kubectl("create", "namespace", "shop")
    site.grant(tenant := site.certified("team"), "shop")
    in_shop("create", "serviceaccount", "default")
    for name in ("hosting", "other"):
        cluster.add_node(name)
    run_pod("web", "hosting")
    own = manifest("p", {"target": {"pods": {"all": True}}}) | {"kind": "PodProfilingPolicy"}
    in_shop("create", "-f", "-", input=json.dumps(own))
    wait_for(lambda: stalls_on() == ["hosting"], 60, "only the node with a pod to count")
    assert missed() == ["hosting"]

    run_pod("brief", "other")
    wait_for(lambda: stalls_on() == ["hosting", "other"], 60, "the new pod's node to count")
    in_shop("delete", "pod", "brief", "--force")
    wait_for(lambda: stalls_on() == ["hosting"], 60, "it to count no longer")
    assert missed() == ["hosting", "other"]
