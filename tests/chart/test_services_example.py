"""examples/services/, built by the kustomize in kubectl. tests/kubelets runs it."""

import json

from tests.support.chart import documents
from tests.support.cli import fleetprof
from tools import host

SERVICES = host.CHECKOUT / "examples" / "services"


def test_it_builds_valid_objects_whose_pods_find_their_sources(cluster):
    built = documents(cluster.kubectl("kustomize", SERVICES).stdout)
    (sources,) = (each for each in built if each["kind"] == "ConfigMap")
    pods = [each["spec"]["template"]["spec"] for each in built if each["kind"] == "Deployment"]
    assert {pod["volumes"][0]["configMap"]["name"] for pod in pods} == {sources["metadata"]["name"]}
    arguments = [pod["containers"][0]["command"][1:] for pod in pods]
    assert sorted(arguments) == [[f"/app/{name}"] for name in sorted(sources["data"])]

    # A dry run does not make the example's namespace.
    text = json.dumps({"apiVersion": "v1", "kind": "List", "items": built})
    text = text.replace('"namespace": "services"', '"namespace": "default"')
    cluster.kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", input=text)
    assert fleetprof("validate", SERVICES / "policy.yaml").returncode == 0
