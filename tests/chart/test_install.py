"""The chart on a real API server. No pod runs here: tests/kubelets does that."""

import json
import shutil

import pytest

from tests.support.chart import CHART, helm, pod, render
from tests.support.policies import apply_policy
from tools import host
from tools.localcluster.cluster import Cluster

pytestmark = pytest.mark.cluster
BUILT_IN = {"networkPolicy": {"enabled": True}, "dashboard": {"enabled": True}}
POLICIES = "profilingpolicies.fleetprof.dev"


@pytest.fixture(scope="module")
def own():
    """The shared cluster's CRDs must not be changed."""
    with Cluster.temporary() as cluster:
        yield cluster


def run_helm(cluster, major, *arguments, values=None, namespace="profiling"):
    environment = [f"{name}={value}" for name, value in cluster.environment.items()]
    argv = ["env", *environment, helm(major), f"--namespace={namespace}", *arguments]
    return host.run(cluster.command(argv), input=json.dumps(values or {})).stdout


def submit(cluster, objects, *options):
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
    return cluster.kubectl("create", *options, "-f", "-", input=text, check=False)


def as_pod(objects, component, namespace):
    template = pod(objects, component)
    metadata = template["metadata"] | {"name": component, "namespace": namespace}
    return template | {"apiVersion": "v1", "kind": "Pod", "metadata": metadata}


@pytest.mark.parametrize("major", [3, 4])
def test_an_upgrade_changes_the_crds_and_policies_outlive_a_reinstall(own, tmp_path, major):
    def install(*options):
        arguments = ("install", "fleetprof", CHART, "--create-namespace", "--values=-", *options)
        return run_helm(own, major, *arguments, values=BUILT_IN)

    def columns():
        [version] = own.get("crd", POLICIES)["spec"]["versions"]
        return [column["name"] for column in version["additionalPrinterColumns"]]

    uid = apply_policy(own, "kept")["metadata"]["uid"]
    # The CRDs are there already, applied by kubectl.
    notes = install("--take-ownership")
    example = notes.partition("<<END\n")[2].partition("\nEND")[0]
    own.kubectl("create", "--dry-run=server", "-f", "-", input=example)

    ca = ("--namespace=profiling", "secret/fleetprof-ca", "configmap/fleetprof-ca")
    own.kubectl("patch", *ca, "--patch", '{"data": {"ca.crt": "Y2E="}}')
    changed = shutil.copytree(CHART, tmp_path / "chart")
    crd = changed / "files/crds/profilingpolicies.yaml"
    crd.write_text(crd.read_text().replace("- name: Hz\n", "- name: Rate\n"))
    run_helm(own, major, "upgrade", "fleetprof", changed, "--reset-then-reuse-values")
    assert "Rate" in columns()
    kept = own.kubectl("get", *ca, r"--output=jsonpath={.items[*].data.ca\.crt}").stdout
    assert kept == "Y2E= Y2E="

    run_helm(own, major, "uninstall", "fleetprof")
    kinds = "daemonsets,deployments,secrets,clusterroles,clusterrolebindings"
    assert not own.kubectl("get", kinds, "-A", "-l", "app.kubernetes.io/name=fleetprof").stdout
    install()
    assert ("Rate" in columns(), own.get("pp", "kept")["metadata"]["uid"]) == (False, uid)
    run_helm(own, major, "uninstall", "fleetprof")


@pytest.mark.parametrize(
    ("release", "namespace", "values"),
    [
        ("r" * 53, "n" * 63, {"agent": {"privileged": True}, "tls": {"secretName": "007"}}),
        ("1.5", "123", {"agent": {"extraCapabilities": ["SYS_ADMIN"]}, "ipv6": True}),
        ("true", "null", {"agent": {"purge": True}, "image": {"digest": "sha256:" + "0" * 64}}),
    ],
    ids=["long", "numbers", "keywords"],
)
def test_any_release_and_namespace_is_accepted(own, release, namespace, values):
    values = BUILT_IN | values | {"crds": {"enabled": False}}
    objects = render(values, release=release, namespace=namespace)
    own.kubectl("create", "namespace", namespace)
    run = submit(own, objects.values(), "--dry-run=server", "--validate=strict")
    assert (run.returncode, run.stderr) == (0, "")
    assert len(run.stdout.splitlines()) == len(objects)


@pytest.fixture(scope="module")
def installed(own):
    """In a namespace that enforces the strictest level of Pod Security."""
    values = {"crds": {"enabled": False}, "tenants": {"aggregateToDefaultRoles": True}}
    objects = render(values | {"fullnameOverride": "fp"}, namespace="strict")
    own.kubectl("create", "namespace", "strict")
    own.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")
    assert submit(own, objects.values()).returncode == 0
    return objects


def test_restricted_pod_security_admits_the_operator_and_not_the_agent(own, installed):
    operator, agent = (
        submit(own, [as_pod(installed, component, "strict")], "--dry-run=server")
        for component in ("operator", "agent")
    )
    assert (operator.returncode, operator.stderr) == (0, "")
    assert 'violates PodSecurity "restricted' in agent.stderr


def allowed(cluster, user, questions):
    """Of questions such as "get secrets strict/fp-ca", those that the API server grants."""
    reviews = []
    for question in questions:
        verb, resource, where = [*question.split(), ""][:3]
        resource, _, subresource = resource.partition("/")
        resource, _, group = resource.partition(".")
        namespace, _, name = where.partition("/")
        attributes = {"verb": verb, "group": group, "resource": resource}
        attributes |= {"subresource": subresource, "namespace": namespace, "name": name}
        spec = {"user": user, "resourceAttributes": attributes}
        kind = {"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview"}
        reviews.append(kind | {"spec": spec})
    answers = submit(cluster, reviews, "--validate=false", "-o", "jsonpath={.status.allowed} ")
    pairs = zip(questions, answers.stdout.split(), strict=True)
    return [question for question, answer in pairs if answer == "true"]


@pytest.mark.parametrize(
    ("user", "granted", "refused"),
    [
        (
            "system:serviceaccount:strict:fp-operator",
            ["update secrets strict/fp-ca", f"patch {POLICIES}/status"],
            ["get secrets strict/other", "list secrets strict", "create secrets strict"],
        ),
        (
            "system:serviceaccount:strict:fp-agent",
            ["list pods", "get configmaps strict/fp-ca"],
            ["get secrets strict/fp-ca", "update configmaps strict/fp-ca", f"list {POLICIES}"],
        ),
    ],
    ids=["operator", "agent"],
)
def test_the_daemons_get_their_own_objects_and_no_more(own, installed, user, granted, refused):
    never = [f"patch {POLICIES}", "create pods strict", "patch nodes", "get nodes/proxy"]
    assert allowed(own, user, [*granted, *refused, *never]) == granted


def test_a_tenant_writes_its_own_namespaces_policies_and_no_status(own, installed):
    binding = ("--clusterrole=fp-tenant-edit", "--user=team", "--namespace=default")
    own.kubectl("create", "rolebinding", "team", *binding)
    granted = [f"{verb} pod{POLICIES} default" for verb in ("create", "watch", "delete")]
    refused = [f"create pod{POLICIES} strict", f"patch pod{POLICIES}/status default"]
    refused += [f"create {POLICIES}", "list profilingnodes.fleetprof.dev"]
    assert allowed(own, "team", granted + refused) == granted


def test_only_the_tenants_roles_join_view_and_edit_and_only_on_request(own, installed):
    def gathered_by(role, objects):
        [selector] = own.get("clusterrole", role)["aggregationRule"]["clusterRoleSelectors"]
        wanted = selector["matchLabels"].items()
        return [name for name, o in objects.items() if wanted <= o["metadata"]["labels"].items()]

    for role in ("view", "edit"):
        assert gathered_by(role, installed) == [f"ClusterRole/fp-tenant-{role}"]
        assert gathered_by(role, render()) == []
