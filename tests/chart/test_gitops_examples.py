"""examples/gitops/, built by the kustomize in kubectl."""

import shutil

import pytest

from tests.support.chart import container, documents, render
from tests.support.cli import fleetprof
from tools import host

GITOPS = host.CHECKOUT / "examples" / "gitops"


@pytest.mark.parametrize(
    ("environment", "frequency_hz", "budget", "excluded"),
    [
        ("base", 97, {"maxCPUTax": "1%", "action": "Flag"}, None),
        ("staging", 997, {"maxCPUTax": "3%", "action": "Flag"}, None),
        (
            "production",
            97,
            {"maxCPUTax": "0.5%", "maxTargetSlowdown": "2%", "action": "Throttle"},
            {"namespaces": ["vault"]},
        ),
    ],
)
def test_each_environment_builds_valid_policies(
    cluster, tmp_path, environment, frequency_hz, budget, excluded
):
    built = tmp_path / "policies.yaml"
    cluster.kubectl("kustomize", GITOPS / "policies" / environment, "--output", built)
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f", built)
    assert fleetprof("validate", built).returncode == 0

    specs = {each["metadata"]["name"]: each["spec"] for each in documents(built.read_text())}
    checkout = specs["checkout"]
    assert specs.keys() == {"all-pods", "checkout"}
    assert (checkout["sampling"]["frequencyHz"], checkout["budget"]) == (frequency_hz, budget)
    assert checkout["target"]["pods"]["namespaces"] == ["shop"]
    assert [spec["target"].get("exclude") for spec in specs.values()] == [excluded] * 2


@pytest.mark.parametrize("variant", ["health", "health-strict"])
def test_a_health_component_adds_its_script_to_argos_settings(cluster, tmp_path, variant):
    shutil.copytree(GITOPS / "argocd" / variant, tmp_path / variant)
    settings = "{apiVersion: v1, kind: ConfigMap, metadata: {name: argocd-cm}, data: {url: kept}}"
    (tmp_path / "settings.yaml").write_text(settings)
    listed = f"resources: [settings.yaml]\ncomponents: [{variant}]\n"
    (tmp_path / "kustomization.yaml").write_text(listed)

    [built] = documents(cluster.kubectl("kustomize", tmp_path).stdout)
    key = "resource.customizations.health.fleetprof.dev_{}ProfilingPolicy"
    script = (tmp_path / variant / "health.lua").read_text()
    assert built["metadata"]["name"] == "argocd-cm"
    assert built["data"] == {"url": "kept", key.format(""): script, key.format("Pod"): script}


def test_the_releases_name_real_folders_and_values():
    _, _, release, policies = documents((GITOPS / "flux/fleetprof.yaml").read_text())
    applications = documents((GITOPS / "argocd/applications.yaml").read_text())
    sources = [application["spec"]["source"] for application in applications]
    for path in (release["spec"]["chart"]["spec"]["chart"], sources[0]["path"]):
        assert (host.CHECKOUT / path / "Chart.yaml").exists()
    for path in (policies["spec"]["path"], sources[1]["path"]):
        assert (host.CHECKOUT / path / "kustomization.yaml").exists()
    for values in (release["spec"]["values"], sources[0]["helm"]["valuesObject"]):
        assert "--excluded-namespace=vault" in container(render(values), "agent")["args"]
