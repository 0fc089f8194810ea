"""Tenants, namespaces and the DaemonSet: the real operator and API server, and scripted agents."""

import json
from pathlib import Path

import pytest

from tests.support.cli import fleetprof
from tests.support.faulty_api import write_kubeconfig
from tests.support.operator import Operator
from tests.support.policies import apply_policy, conditions, profiling_node, wait_for_status
from tests.support.waiting import wait_for
from tools.localcluster.cluster import API_SERVER_URL

ROOT = Path(__file__).parents[2]
CRD = ROOT / "crds/podprofilingpolicies.yaml"
SELECTED = {"pods": {"namespaceSelector": {"matchLabels": {"team": "payments"}}}}
GROUP = "fleetprof.dev"


def apply(cluster, *bodies):
    items = {"apiVersion": "v1", "kind": "List", "items": bodies}
    cluster.kubectl("apply", "--server-side", "-f", "-", input=json.dumps(items))


def resource(version, kind, name, namespace=None, **fields):
    metadata = {"name": name, "namespace": namespace} if namespace else {"name": name}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def tenants(namespace, name, **spec):
    spec = {"target": {"pods": {"all": True}}, **spec}
    return resource(f"{GROUP}/v1alpha1", "PodProfilingPolicy", name, namespace, spec=spec)


def grant(account, name, namespace, *rules):
    """A role and its binding. A rule is a group, its resources and their verbs."""
    rbac, kind = "rbac.authorization.k8s.io", "Role" if namespace else "ClusterRole"
    listed = [{"apiGroups": [g], "resources": r.split(), "verbs": v.split()} for g, r, v in rules]
    binding = {
        "roleRef": {"apiGroup": rbac, "kind": kind, "name": name},
        "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": "default"}],
    }
    return (
        resource(f"{rbac}/v1", kind, name, namespace, rules=listed),
        resource(f"{rbac}/v1", f"{kind}Binding", name, namespace, **binding),
    )


def log_in(cluster, account, path):
    cluster.kubectl("create", "serviceaccount", account)
    token = cluster.kubectl("create", "token", account).stdout.strip()
    return write_kubeconfig(path, API_SERVER_URL, token, cluster.folder / "pki" / "ca.crt")


def assigned(agent):
    return [(p.namespace, p.name) for each in agent.assignments[-1:] for p in each.policies]


@pytest.fixture(autouse=True)
def _clean(cluster):
    cluster.reset()
    apply(cluster, *(resource("v1", "Namespace", name) for name in ("tea", "cake")))
    cluster.add_node("worker-1")
    yield
    cluster.kubectl("label", "namespace", "tea", "cake", "team-")
    cluster.reset()


def test_tenants_run_capped_beside_a_cluster_policy(cluster, least_privilege, connect, tmp_path):
    greedy = {"sampling": {"frequencyHz": 997}, "budget": {"maxCPUTax": "50%"}}
    apply(cluster, tenants("tea", "web", **greedy), tenants("cake", "web"), tenants("cake", "xtra"))
    apply_policy(cluster, "web", collection={})
    flags = "--tenant-rates=19,53", "--tenant-max-policies=1", "--tenant-max-cpu-tax=0.1%"
    with Operator(cluster, *flags, kubeconfig=least_privilege) as operator:
        agent = connect(operator, "worker-1")
        first = wait_for(lambda: agent.assignments)[0].policies
        assert [p.name for p in first] == ["web"] * 3
        assert (first[0].namespace, {p.namespace for p in first[1:]}) == ("", {"tea", "cake"})

        cluster.kubectl("wait", "-ntea", "ppp/web", "--for=condition=OverBudget", "--timeout=60s")
        said = conditions(cluster.api.get("ppp", "web", "tea")["status"])
        assert "every pod in namespace tea on 1 node at 53 Hz" in said["Ready"]["message"]
        assert "frequencyHz is 53, not 997" in said["Capped"]["message"]
        assert "over the budget of 0.1%" in said["OverBudget"]["message"]
        assert "frequencyHz: 19 would fit" in said["OverBudget"]["message"]
        row = cluster.kubectl("get", "ppp", "-ntea", "--no-headers").stdout.split()
        assert (row[1], row[5], row[9]) == ("53", "0.1%", "True")
        cluster.kubectl("wait", "-ncake", "ppp/xtra", "--for=condition=Stalled", "--timeout=60s")

        def events():
            return cluster.kubectl("describe", "-ntea", "ppp/web").stdout.partition("\nEvents:")[2]

        wait_for(lambda: "Capped" in (text := events()) and "OverBudget" in text)
        assert operator.metric("policy_requested_frequency_hertz", policy_namespace="tea") == 53
        assert operator.metric("policy_requested_frequency_hertz", policy="web") == 53 + 19 + 19

        def rates_on_node():
            entries = (profiling_node(cluster, "worker-1") or {}).get("status", {}).get("policies")
            return {entry.get("namespace"): entry.get("frequencyHz") for entry in entries or ()}

        wait_for(lambda: rates_on_node() == {None: 19, "tea": 53, "cake": 19})
        wait_for_status(cluster, "web", OverBudget="False")
        check_status_command(cluster, tmp_path)

        cluster.kubectl("delete", "-ncake", "ppp/web")
        wait_for(lambda: set(assigned(agent)) == {("", "web"), ("tea", "web"), ("cake", "xtra")})
        forged = json.dumps({"status": {"conditions": [], "granted": None}})
        overwrite = "-ntea", "ppp/web", "--subresource=status", "--type=merge", "-p", forged
        cluster.kubectl("patch", *overwrite)
        wait_for(lambda: cluster.api.get("ppp", "web", "tea")["status"].get("granted"))
    assert '"level": "error"' not in operator.log


def check_status_command(cluster, folder):
    def status(kubeconfig, *arguments):
        inside = cluster.command(["env", "no_proxy=127.0.0.1"])
        return fleetprof("status", "--kubeconfig", kubeconfig, *arguments, under=inside)

    everything = json.loads(status(cluster.kubeconfig, "--json").stdout)["policies"]
    assert {(p["namespace"], p["name"]): p["verdict"] for p in everything} == {
        (None, "web"): "OK",
        ("tea", "web"): "OverBudget",
        ("cake", "web"): "OK",
        ("cake", "xtra"): "Stalled",
    }

    apply(cluster, *grant("taster", "view", "tea", (GROUP, "podprofilingpolicies", "list watch")))
    path = log_in(cluster, "taster", folder / "taster")
    path.write_text(
        path.read_text().replace('"user": "test"', '"user": "test", "namespace": "tea"')
    )
    own = status(path, "--wait=1m")
    row = own.stdout.splitlines()[1].split()
    assert (own.returncode, row[0], row[3], row[6]) == (3, "tea/web", "0.106%>0.1%", "53/997")
    assert "Capped (AboveCap)" in own.stdout
    assert "and PodProfilingPolicies outside tea." in " ".join(own.stdout.split())
    assert "ppp/tea/web" in status(path, "ppp/web").stdout
    other = status(path, "ppp/web", "-n", "cake")
    assert (other.returncode, other.stdout) == (1, "")
    assert "permission to list podprofilingpolicies" in other.stderr


def test_an_operator_newer_than_its_role_and_crds_takes_each_up_as_it_comes(
    cluster, connect, tmp_path, request
):
    released = grant(
        "early",
        "released",
        None,
        ("", "nodes", "list watch"),
        ("", "events", "create"),
        (GROUP, "profilingpolicies", "list watch"),
        (GROUP, "profilingpolicies/status", "patch"),
        (GROUP, "profilingnodes", "get list create patch delete"),
        (GROUP, "profilingnodes/status", "update"),
    )
    added = grant(
        "early",
        "added",
        None,
        ("", "namespaces", "list watch"),
        ("apps", "daemonsets", "get"),
        (GROUP, "podprofilingpolicies", "list watch"),
        (GROUP, "podprofilingpolicies/status", "patch"),
    )
    labels = {"app": "agent"}
    pod = {"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}}
    spec = {"selector": {"matchLabels": labels}, "template": pod}
    apply(cluster, *released, resource("apps/v1", "DaemonSet", "agent", "tea", spec=spec))

    def install():
        cluster.kubectl("apply", "--server-side", "-f", CRD)
        cluster.kubectl("wait", "--for=condition=Established", "-f", CRD)

    request.addfinalizer(install)
    cluster.kubectl("delete", "-f", CRD)
    cluster.kubectl("label", "namespace", "tea", "team=payments")
    cluster.add_node("tainted")
    cluster.kubectl("taint", "node", "tainted", "gpu=yes:NoSchedule")
    apply_policy(cluster, "plain", nodeNames=["worker-1"])
    apply_policy(cluster, "selective", target=SELECTED)
    flags = "--resync=1s", "--grace=5s", "--namespace=tea", "--agent-daemonset=agent"
    with Operator(cluster, *flags, kubeconfig=log_in(cluster, "early", tmp_path / "k")) as operator:
        agent = connect(operator, "worker-1")
        wait_for_status(cluster, "plain", Ready="True/Profiling")
        status = wait_for_status(cluster, "selective", Stalled="True/NamespacesUnreadable")
        assert "list namespaces or watch namespaces" in conditions(status)["Ready"]["message"]
        assert (operator.metric("lacking"), status["summary"]["matchedNodes"]) == (3, 2)

        apply(cluster, *added)
        wait_for(lambda: agent.policies["selective"].selected_namespaces == ["tea"])
        status = wait_for_status(cluster, "selective", Ready="True/Profiling")
        assert status["summary"]["matchedNodes"] == 1
        wait_for(lambda: not profiling_node(cluster, "tainted"))
        wait_for(lambda: "its CRD is not installed" in operator.log)

        install()
        wait_for(lambda: operator.metric("lacking") == 0)
        apply(cluster, tenants("tea", "late"))
        wait_for(lambda: ("tea", "late") in assigned(agent))

        cluster.kubectl("delete", "-f", CRD)
        wait_for(lambda: operator.metric("lacking") == 1)
        assert assigned(agent) == [("", "plain"), ("", "selective")]
        assert (operator.probe("/healthz")[0], agent.endings) == (200, [])


def test_the_watch_brings_a_relabelled_namespace_to_the_agents_that_need_it(
    cluster, least_privilege, connect
):
    cluster.add_node("worker-2")
    cluster.kubectl("label", "namespace", "cake", "team=payments")
    apply_policy(cluster, "selective", target=SELECTED, nodeNames=["worker-1"])
    with Operator(cluster, "--resync=5m", kubeconfig=least_privilege) as operator:
        agent, bystander = connect(operator, "worker-1"), connect(operator, "worker-2")
        wait_for(lambda: agent.assignments and bystander.assignments)
        status = wait_for_status(cluster, "selective", Ready="True")
        assert "any namespace labelled team=payments" in conditions(status)["Ready"]["message"]
        assert "namespaceSelector matches cake." in conditions(status)["Ready"]["message"]
        cluster.kubectl("label", "namespace", "tea", "unrelated=yes")
        cluster.kubectl("label", "namespace", "cake", "team-")
        wait_for(lambda: not agent.policies["selective"].selected_namespaces)
        sent = [
            (p.generation, p.selected_namespaces) for a in agent.assignments for p in a.policies
        ]
        assert (sent, len(bystander.assignments)) == ([(1, ["cake"]), (1, [])], 1)


def test_a_tenant_at_its_cap_is_told_so_and_an_expiry_makes_room(cluster, least_privilege, connect):
    apply(cluster, tenants("tea", "asleep", suspend=True), tenants("tea", "brief", duration="1h"))
    with Operator(cluster, "--tenant-max-policies=1", kubeconfig=least_privilege) as operator:
        agent = connect(operator, "worker-1")
        apply(cluster, tenants("tea", "capture"))
        cluster.kubectl("wait", "-ntea", "ppp/capture", "--for=condition=Stalled", "--timeout=60s")
        ready = conditions(cluster.api.get("ppp", "capture", "tea")["status"])["Ready"]
        assert "at most 1 PodProfilingPolicies" in ready["message"]
        wait_for(lambda: set(assigned(agent)) == {("tea", "asleep"), ("tea", "brief")})
        apply(cluster, tenants("tea", "brief", duration="2s"))
        wait_for(lambda: ("tea", "capture") in assigned(agent))
