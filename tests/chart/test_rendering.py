"""What Helm makes of the chart, with no cluster."""

import json
import re

import pytest
import yaml

from fleetprof import __version__
from tests.support.chart import CHART, EVERYTHING, container, documents, helm, pod, render, template
from tests.support.crio import seccomp_profile
from tools import host
from tools.crds import definitions
from tools.last_release import release_source

VALUES = (CHART / "values.yaml").read_text()
UNLISTED = {"global", "ipv6"}
"""Accepted, and of no effect."""


@pytest.fixture(scope="module")
def objects():
    return render(EVERYTHING)


def test_helm_3_and_4_lint_it_and_render_the_same_every_time():
    texts = {major: {template(EVERYTHING, major=major).stdout for _ in "ab"} for major in (3, 4)}
    [[three], [four]] = texts.values()
    assert documents(three) == documents(four) != []
    for major in texts:
        host.run([helm(major), "lint", "--strict", "--kube-version=1.30.0", CHART])


def test_no_template_asks_the_cluster_the_clock_or_chance():
    unstable = r"\b(lookup|now|rand\w+|uuidv4|gen[A-Z]\w+|Capabilities|Revision|IsInstall)\b"
    for path in (CHART / "templates").iterdir():
        actions = re.findall(r"(?s)\{\{(?!-? ?/\*)(.*?)\}\}", path.read_text())
        assert actions
        assert not re.findall(unstable, " ".join(actions)), path


def test_the_versions_are_the_packages(objects):
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__
    assert container(objects, "agent")["image"] == f"fleetprof:{__version__}"
    assert "kubeVersion" in template(kubernetes="1.29.9").stderr
    assert template(kubernetes="1.30.2-eks-1552ad0").returncode == 0


def test_every_value_has_a_comment_and_a_place_in_the_schema():
    lines = VALUES.splitlines()

    def check(node, schema):
        assert schema["additionalProperties"] is False
        assert {key.value for key, _ in node.value} == schema["properties"].keys() - UNLISTED
        for key, value in node.value:
            assert lines[key.start_mark.line - 1].lstrip().startswith("#"), key.value
            if "properties" in (inner := schema["properties"][key.value]):
                check(value, inner)

    check(yaml.compose(VALUES), json.loads((CHART / "values.schema.json").read_text()))


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"excludeNamespaces": ["vault"]}, "excludeNamespaces"),
        ({"excludedNamespaces": "vault"}, "excludedNamespaces"),
        ({"excludedNamespaces": ["vault,shop"]}, "excludedNamespaces"),
        ({"agent": {"priviledged": True}}, "priviledged"),
        ({"agent": {"privileged": "false"}}, "privileged"),
        ({"agent": {"maxNodeTax": 5}}, "maxNodeTax"),
        ({"agent": {"maxMapMemory": "64MB"}}, "maxMapMemory"),
        ({"agent": {"extraCapabilities": ["CAP_SYS_ADMIN"]}}, "extraCapabilities"),
        ({"agent": {"stateDir": "/var/lib"}}, "stateDir"),
        ({"agent": {"stateDir": "/var/lib/fleetprof/.."}}, "stateDir"),
        ({"agent": {"maxUnavailable": "0%"}}, "maxUnavailable"),
        ({"image": {"tag": 1.10}}, "tag"),
        ({"tenants": {"rates": []}}, "rates"),
        ({"tenants": {"maxCPUTax": "0%"}}, "maxCPUTax"),
        ({"prometheusRule": {"enabled": True, "disabledAlerts": ["Nope"]}}, "Nope"),
    ],
)
def test_a_bad_value_is_refused_by_name(values, named):
    run = template(values)
    assert (run.returncode, named in run.stderr) == (1, True)


@pytest.mark.parametrize("major", [3, 4])
def test_a_whole_copy_of_the_last_releases_values_still_renders(major):
    values = yaml.safe_load((release_source() / "charts/fleetprof/values.yaml").read_text())
    run = template(values | {"ipv6": True}, major=major)
    assert (run.returncode, run.stderr) == (0, "")
    assert "system:authenticated" not in run.stdout
    assert "--reader-bindings=" in run.stdout


def test_the_crds_are_the_models_and_are_marked_to_stay(objects):
    for crd in definitions():
        rendered = objects[f"CustomResourceDefinition/{crd['metadata']['name']}"]
        assert rendered["spec"] == crd["spec"]
        assert rendered["metadata"]["annotations"]["helm.sh/resource-policy"] == "keep"
    assert not [name for name in render({"crds": {"enabled": False}}) if name.startswith("Custom")]


def test_long_releases_that_differ_at_the_end_share_no_name():
    values = EVERYTHING | {"crds": {"enabled": False}}
    first, second = (render(values, release="r" * 52 + end) for end in "ab")
    # Like the CRDs, these are one to a cluster: clients find the operator by them.
    assert first.keys() & second.keys() == {
        f"ValidatingAdmissionPolicy{part}/profilerequests.fleetprof.dev" for part in ("", "Binding")
    }
    assert max(len(each["metadata"]["name"]) for each in first.values()) <= 63


def test_each_selector_finds_its_own_pods_whatever_labels_are_added():
    labels = {"app.kubernetes.io/component": "mine", "team": "core"}
    objects = render(EVERYTHING | {"commonLabels": labels, "agent": {"podLabels": {"a": "b"}}})
    pods = {name: pod(objects, name)["metadata"]["labels"] for name in ("operator", "agent")}

    def found(name, field="selector"):
        selector = objects[name]["spec"][field]
        wanted = selector.get("matchLabels", selector).items()
        return [component for component, labels in pods.items() if wanted <= labels.items()]

    for kind in ("Deployment", "Service", "PodDisruptionBudget"):
        assert found(f"{kind}/fleetprof-operator") == ["operator"]
    assert found("DaemonSet/fleetprof-agent") == ["agent"]
    assert found("PodMonitor/fleetprof") == ["operator", "agent"]
    for component in pods:
        assert found(f"NetworkPolicy/fleetprof-{component}", "podSelector") == [component]
    assert {each["metadata"]["labels"]["team"] for each in objects.values()} == {"core"}
    assert (pods["agent"]["a"], "a" in pods["operator"]) == ("b", False)


def test_with_no_scraper_only_agents_are_let_in():
    objects = render(
        {"networkPolicy": {"enabled": True, "metricsFrom": []}, "fetch": {"enabled": False}}
    )
    assert "ingress" not in objects["NetworkPolicy/fleetprof-agent"]["spec"]
    [rule] = objects["NetworkPolicy/fleetprof-operator"]["spec"]["ingress"]
    agents = objects["DaemonSet/fleetprof-agent"]["spec"]["selector"]
    assert rule["from"] == [{"podSelector": agents}]


def test_cri_os_default_profile_lets_the_agent_sample(objects):
    granted = container(objects, "agent")["securityContext"]["capabilities"]["add"]
    rules = seccomp_profile(granted)["syscalls"]
    for call in ("bpf", "perf_event_open", "process_vm_readv", "seccomp", "capset"):
        assert {rule["action"] for rule in rules if call in rule["names"]} == {"SCMP_ACT_ALLOW"}


def test_the_agent_is_privileged_only_on_request(objects):
    context = container(objects, "agent")["securityContext"]
    assert context == {
        "readOnlyRootFilesystem": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"], "add": yaml.safe_load(VALUES)["agent"]["capabilities"]},
    }
    context = container(render({"agent": {"privileged": True}}), "agent")["securityContext"]
    assert context == {"readOnlyRootFilesystem": True, "privileged": True}


@pytest.mark.parametrize("major", [3, 4])
def test_null_takes_a_default_away(major):
    values = {"commonLabels": None, "excludedNamespaces": None}
    values["agent"] = dict.fromkeys(["podLabels", "tolerations", "seLinuxOptions", "resources"])
    values["operator"] = {"podSecurityContext": {"runAsUser": None}}
    objects = render(values, major=major)
    agent, operator = (pod(objects, name)["spec"] for name in ("agent", "operator"))
    assert not {"tolerations", "seLinuxOptions"} & {*agent, *agent["securityContext"]}
    assert {"runAsUser", "runAsNonRoot"} & set(operator["securityContext"]) == {"runAsNonRoot"}


def test_a_single_operator_blocks_no_drain():
    assert "PodDisruptionBudget/fleetprof-operator" not in render({"operator": {"replicas": 1}})


def test_the_purge_empties_the_folder_and_follows_no_link(tmp_path):
    purging = pod(render({"agent": {"purge": True}}), "agent")["spec"]
    [purge] = purging["initContainers"]
    [mount] = purge["volumeMounts"]
    state, other = tmp_path / "state", tmp_path / "other"
    for path in (state / "v1/profiles/a.pb.gz", state / ".hidden", other / "kept"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (state / "link").symlink_to(other)
    assert mount["mountPath"] in purge["command"]
    host.run([state if word == mount["mountPath"] else word for word in purge["command"]])
    assert (list(state.iterdir()), (other / "kept").exists()) == ([], True)


def test_the_alerts_are_the_examples_less_those_disabled(objects):
    example = yaml.safe_load((host.CHECKOUT / "examples/alerts/rules.yaml").read_text())
    assert objects["PrometheusRule/fleetprof"]["spec"] == example

    disabled = [rule["alert"] for rule in example["groups"].pop(1)["rules"]]
    disabled.append(example["groups"][0]["rules"].pop()["alert"])
    fewer = render({"prometheusRule": {"enabled": True, "disabledAlerts": disabled}})
    assert fewer["PrometheusRule/fleetprof"]["spec"] == example
