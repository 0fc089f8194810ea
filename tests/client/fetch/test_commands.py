"""`fetch` and `profile` against a real API server, its RBAC and proxy, and the real operator.

The agents are scripted, to be absent, empty or over budget on demand, and pods are only objects.
"""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import threading

import grpc
import pytest

from fleetprof.api import protocol
from fleetprof.api.agent_pb2 import AgentMessage, Hello, Host, Report, UploadPart
from fleetprof.profiles.model import TRUNCATED
from fleetprof_cli.main import main
from fleetprof_client.capture import run as capturing
from fleetprof_client.capture.policy import LABEL
from tests.support.cli import FLEETPROF
from tests.support.gateway import upload_of
from tests.support.kubeconfigs import binding, with_certificate, with_token
from tests.support.operator import Operator
from tests.support.policies import apply_policy, manifest, wait_for_status
from tests.support.profiles import PRICE, interval
from tests.support.replies import content_of, in_pod, one_pod
from tests.support.scripted_agent import measurement, obedient, open_stream
from tools import host
from tools.helm import find_helm
from tools.localcluster import gateway
from tools.localcluster.cluster import Cluster

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]
"""The first test's time includes the start of the cluster and the operator."""
TENANT = "system:serviceaccount:shop:tenant"
NODES = ("node-a", "node-b")


class Node:
    """It runs any policy as `script` says, and holds profiles of captures and deleted policies."""

    samples = 100

    def __init__(self, target, name):
        self.name, self.orders, self.specs, self.script = name, [], {}, obedient
        self._assigned, self._closed = (), threading.Event()
        self._channel = grpc.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1)])
        threading.Thread(target=self._obey, daemon=True).start()

    def close(self):
        self._closed.set()

    def _messages(self):
        yield AgentMessage(hello=Hello(node=self.name))
        facts = Host(
            online_cpus=2,
            features=[*protocol.AGENT_FEATURES, "OffCPU"],
        )
        while not self._closed.wait(0.1):
            yield AgentMessage(report=Report(host=facts, policies=map(self.script, self._assigned)))

    def _obey(self):
        upload = self._channel.stream_unary(protocol.UPLOAD_METHOD, UploadPart.SerializeToString)
        try:
            for message in open_stream(self._channel, self._messages()):
                if message.HasField("assignment"):
                    self._assigned = message.assignment.policies
                    self.specs |= {p.name: json.loads(p.spec_json) for p in self._assigned}
                    continue
                self.orders.append(order := message.fetch)
                holds = order.policy in ("deleted", "shop/former") or "profile-" in order.policy
                chunks = [one_pod(f"on-{self.name}", self.samples)] if holds else []
                upload(upload_of(order, self.name, *chunks, policies=["deleted", "older"]))
        except grpc.RpcError:
            pass


def thing(kind, name, version="v1", labels=None, **fields):
    metadata = {"name": name, "namespace": "shop", "labels": labels or {}}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def workload(kind, name):
    containers = {"containers": [{"name": "server", "image": "none"}]}
    template = {"metadata": {"labels": {"app": name}}, "spec": containers}
    selector = {"matchExpressions": [{"key": "app", "operator": "In", "values": [name]}]}
    if kind == "Job":
        containers["restartPolicy"] = "Never"
        spec = {"selector": selector, "manualSelector": True, "template": template}
        return thing(kind, name, "batch/v1", spec=spec)
    return thing(kind, name, "apps/v1", spec={"selector": selector, "template": template})


def apply(cluster, *objects, options=()):
    text = "\n".join(map(json.dumps, objects))
    cluster.kubectl("apply", "--server-side", *options, "-f", "-", input=text)


def furnish(cluster):
    """The chart's roles, and workloads of which all but `idle` select a pod on the first node."""
    chart = [find_helm(), "template", "fleetprof", host.CHECKOUT / "charts" / "fleetprof"]
    roles = host.run([*chart, "--kube-version=1.30.0", "-s", "templates/user-roles.yaml"]).stdout
    cluster.kubectl("apply", "-f", "-", input=roles)
    pods = {}
    for name, labels in (("web-1", {"app": "web"}), ("bare", {})):
        spec = {"nodeName": NODES[0], "containers": [{"name": "server", "image": "none"}]}
        pods[name] = thing("Pod", name, labels=labels, spec=spec)
    # Nothing here aggregates roles, so `view` is empty.
    viewing = "system:aggregate-to-view"
    apply(
        cluster,
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}},
        thing("ServiceAccount", "default"),
        *(workload(kind, "web") for kind in ("Deployment", "StatefulSet", "DaemonSet", "Job")),
        workload("Deployment", "idle"),
        *pods.values(),
        *(binding(TENANT, role, "shop") for role in (viewing, "fleetprof-tenant-edit")),
        *(binding(user, gateway.READER_ROLE, "shop") for user in (TENANT, "viewer", "reader")),
        binding("viewer", viewing, "shop"),
    )
    running = (thing("Pod", name, status={"phase": "Running"}) for name in pods)
    apply(cluster, *running, options=["--subresource=status", "--force-conflicts"])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Cluster.temporary() as cluster:
        gateway.publish(cluster)
        for name in NODES:
            cluster.add_node(name)
        with Operator(cluster, *gateway.OPERATOR_FLAGS) as operator:
            nodes = [Node(operator.target, name) for name in NODES]
            try:
                furnish(cluster)
                users = tmp_path_factory.mktemp("users")
                with_token(cluster, users, "tenant", "shop")
                for name in ("viewer", "reader", "nobody"):
                    with_certificate(cluster, users, name)
                apply_policy(cluster, "checkout")
                wait_for_status(cluster, "checkout", Ready="True")
                yield cluster, nodes, users
            finally:
                for node in nodes:
                    node.close()


@pytest.fixture
def node(site):
    first, _ = nodes = site[1]
    yield first
    for each in nodes:
        each.script = obedient


@pytest.fixture
def run(site, monkeypatch, capsys, tmp_path):
    """In this process, which spares each case the import of the client."""
    cluster, _, users = site
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(words, user=None):
        monkeypatch.setenv("KUBECONFIG", str(users / user if user else cluster.kubeconfig))
        monkeypatch.setattr(sys, "argv", ["fleetprof", *words.split()])
        with cluster.entered(), pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


def captures(cluster):
    return cluster.kubectl("get", "pp,ppp", "-A", "-l", LABEL, "-o", "name").stdout.split()


def test_a_deleted_policy_is_fetched_as_narrowly_as_was_asked(run, node):
    narrow = "-n shop --workload sts/db --revision 5d4f9c --pod db-0 -c server"
    code, out, said = run(f"fetch pp/deleted --from 1h --to 10m {narrow} --format folded")
    assert (code, out) == (0, "shop;main;price 200\n"), said
    assert "2 of 2 nodes answered" in said and "\r" not in said
    order = node.orders[-1]
    asked = (order.namespace, order.workload, order.revision, order.pod, order.container)
    assert asked == ("shop", "StatefulSet/db", "5d4f9c", "db-0", "server")
    assert order.from_age_s - order.to_age_s == pytest.approx(3000, abs=0.01)
    assert order.to_age_s >= 600 and not order.confined_to


def test_a_bare_name_finds_a_tenant_s_deleted_policy_in_the_context_s_namespace(run, node):
    code, out, said = run("fetch former", "tenant")
    assert (code, "Policy:     shop/former" in out) == (0, True), said
    assert node.orders[-1].confined_to == "shop"


def test_a_node_that_does_not_answer_is_named_and_what_came_is_kept(run):
    code, _, said = run("fetch deleted --node node-a --node node-z -o flame.html")
    assert (code, "node-z: the cluster has no such node" in said) == (3, True), said
    kept = re.search(r"is in (\S+),", said)[1]
    assert run(f"report {kept}")[0] == 3
    code, out, _ = run(f"report {kept} --allow-partial --format folded")
    assert code == 0 and out.startswith("[PARTIAL];") and out.endswith("\nshop;main;price 100\n")


@pytest.mark.parametrize(
    ("words", "user", "code", "message"),
    [
        ("fetch chekout", None, 2, "there is no such policy. Did you mean pp/checkout?"),
        ("fetch pp/deletd -n shop", "reader", 2, "Did you mean pp/deleted?"),
        ("fetch pp/zzz", None, 2, "The nodes hold: pp/deleted, pp/older."),
        ("fetch older", None, 0, "reach further back with --since"),
        ("fetch older", None, 0, "there are no samples in that time"),
        ("fetch checkout --node nodea", None, 2, "the cluster has no node nodea"),
        ("fetch pp/zzz", "tenant", 2, "shows to you only where it has samples of shop"),
        ("fetch checkout --off-cpu", None, 2, "pp/checkout takes no OffCPU profiles"),
        ("fetch checkout --workload web --revision 3 -n shop", None, 2, "has no revision 3"),
        ("fetch checkout -n shop --pod web-2", None, 2, "Did you mean web-1?"),
        ("fetch checkout -n shop", "reader", 0, "there are no samples of namespace shop"),
        ("fetch checkout --pod web-1", None, 0, "there are no samples of pod web-1"),
        ("fetch checkout -n shpo", None, 2, "Did you mean shop?"),
        ("fetch checkout -n shop --workload deploy/idel", "viewer", 2, "mean Deployment/idle?"),
        ("fetch checkout -n shop --workload deploy/idle", "viewer", 0, "there are no samples of"),
        ("fetch checkout -n shop --workload a=b,c", None, 2, "Check the name."),
        ("fetch checkout -n shop -c sever", None, 2, "Did you mean server?"),
        ("fetch checkout -n shop --revision abcdefg", None, 2, 'no revision "abcdefg" in the'),
        ("fetch deleted", "nobody", 1, "ClusterRole fleetprof-profile-reader grants it"),
        ("fetch deleted -n vault", "tenant", 1, "profilerequests.fleetprof.dev in the namespace v"),
        ("profile deploy/web -n shop", "reader", 1, "get deployments.apps web in the namespace"),
        ("profile deploy/web -n shop", "viewer", 1, "ClusterRole fleetprof-tenant-edit grants it"),
        ("profile deploy/wbe -n shop", None, 2, "Did you mean web?"),
        ("profile deploy/idle -n shop", None, 1, "zero targets"),
        ("profile deploy/web -n shop -c sever", None, 2, "It has: server"),
        ("profile web", None, 2, "Write deploy/NAME"),
        ("profile deploy/web --hz 0", None, 2, "--hz: must be"),
        ("profile deploy/web --duration 2h", None, 2, "from 1s to 1h"),
        ("profile deploy/web --off-cpu --hz 9", None, 2, "leave out --hz"),
    ],
    ids=str,
)
def test_what_cannot_be_had_is_said_before_any_policy_is_made(
    run, node, words, user, code, message
):
    before = set(node.specs)
    outcome = run(words, user)
    assert (outcome[0], message in outcome[2]) == (code, True), outcome
    assert set(node.specs) == before


@pytest.mark.parametrize(
    ("target", "user", "filters"),
    [
        ("sts/web", None, ("StatefulSet/web", "")),
        ("daemonset.apps/web", "tenant", ("DaemonSet/web", "")),
        ("job/web", None, ("", "")),
        ("pod/bare", "tenant", ("", "bare")),
    ],
    ids=str,
)
def test_a_capture_asks_only_its_pods_nodes_and_leaves_nothing(
    site, run, node, target, user, filters
):
    site[1][1].script = lambda policy: obedient(policy, state="NoTargets", targets=0)
    code, out, said = run(f"profile {target} -n shop --hz 199 --duration 1s --format folded", user)
    assert (code, out) == (0, "shop;main;price 100\n"), said
    order = node.orders[-1]
    assert (order.namespace, order.workload, order.pod) == ("shop", *filters)
    spec = node.specs[order.policy.removeprefix("shop/")]
    assert spec["sampling"]["frequencyHz"] == (97 if user else 199)
    assert spec["target"]["pods"]["namespaces"] == ["shop"]
    assert ("selector" in spec["target"]["pods"]) == (target != "pod/bare")
    assert ("Capped: " in said) == order.policy.startswith("shop/") == bool(user)
    assert re.search(
        r"Tax: at most [0-9.]+% of a node, from this capture. Dropped: 0 of 100 samples", said
    )
    assert captures(site[0]) == []


def test_a_capture_that_no_agent_finds_a_target_for_fails_without_waiting(
    site, run, node, monkeypatch
):
    monkeypatch.setattr(capturing, "_SETTLING_S", 0)
    for each in site[1]:
        each.script = lambda policy: obedient(policy, state="NoTargets", targets=0)
    code, _, said = run("profile deploy/web -n shop --duration 1h")
    assert (code, "zero targets" in said, captures(site[0])) == (1, True, []), said


def test_a_capture_over_its_budget_is_written_and_flagged(run, node, tmp_path):
    code, _, said = run("profile deploy/web -n shop --hz 997 --budget 1% --duration 1s -o f.html")
    assert (code, "went over its budget" in said) == (3, True), said
    assert "price" in (tmp_path / "f.html").read_text()


def test_a_capture_says_why_its_profile_is_empty_or_unnamed(run, node, monkeypatch):
    figures = measurement()
    figures.quality.samples = figures.quality.frames = 190
    figures.quality.culprits.add(binary="/app", reason="NoSymbols", samples=95, message="Stripped.")
    cut = "Cut at sampling.stackDepth."
    figures.quality.culprits.add(binary="web", reason="Truncated", samples=95, message=cut)
    node.script = lambda policy: obedient(policy, measurement=figures)
    monkeypatch.setattr(node, "samples", 0)
    code, _, said = run("profile pod/web-1 -n shop --duration 1s")
    assert (code, "/app: Stripped." in said, "--off-cpu shows" in said) == (0, True, True), said
    assert "web: Cut at --depth." in said


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("fetch deleted -o saved.pb.gz", "Raise sampling.stackDepth,"),
        ("profile pod/web-1 -n shop --duration 1s", "Raise --depth,"),
    ],
)
def test_a_profile_that_is_mostly_cut_short_says_so_once(run, monkeypatch, words, remedy):
    content = content_of(interval(0, {in_pod("web-1", PRICE, TRUNCATED): 190}))
    monkeypatch.setattr(sys.modules[__name__], "one_pod", lambda *_: content)
    code, _, said = run(words)
    assert (code, said.count("100% of stacks are cut short"), remedy in said) == (0, 1, True), said


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_an_interrupted_capture_removes_its_policy_and_says_how_to_fetch(site, run, ending):
    cluster = site[0]
    argv = cluster.command([*FLEETPROF, "profile", "deploy/web", "-n", "shop", "--duration=1h"])
    ours, theirs = pty.openpty()
    environment = os.environ | cluster.environment | {"TERM": "xterm"}
    with subprocess.Popen(argv, env=environment, stderr=theirs) as process:
        os.close(theirs)
        said = ""
        try:
            while " of 3600 s" not in said:
                said += os.read(ours, 1 << 12).decode()
            [name] = captures(cluster)
            assert cluster.get("pp", name.partition("/")[2])["spec"]["duration"] == "3630s"
            process.send_signal(ending)
            while "Removed" not in said:
                said += os.read(ours, 1 << 12).decode()
            process.wait()
        finally:
            process.kill()
            os.close(ours)
    assert (process.returncode, captures(cluster)) == (1, [])
    assert re.search(r"\r\x1b\[K\d+ of 3600 s", said)
    assert run(re.search(r"fleetprof (fetch .*Z)", said)[1])[0] == 0


def test_a_killed_capture_s_policy_is_removed_by_the_next_once_it_has_expired(site, run, node):
    cluster, left = site[0], []
    for name, duration in (("killed", "1s"), ("going", "1h")):
        left.append(manifest(name, {"target": {"all": True}, "duration": duration}))
        left[-1]["metadata"]["labels"] = {LABEL: "true"}
    for each in site[1]:
        each.script = lambda p: obedient(p, state="Expired" if p.name == "killed" else "Profiling")
    apply(cluster, *left)
    try:
        wait_for_status(cluster, "killed", Ready="True/Expired")
        assert run("profile pod/web-1 -n shop --duration 1s")[0] == 0
        assert [name.partition("/")[2] for name in captures(cluster)] == ["going"]
    finally:
        cluster.kubectl("delete", "pp", "-l", LABEL)
