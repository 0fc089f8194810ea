"""examples/services on a real kubelet, under the agent as the chart installs it."""

from pathlib import Path

import pytest

from tests.support.chart import documents
from tests.support.shop import MARKS, NODES, functions
from tests.support.waiting import wait_for
from tools import host
from tools.images.programs import APP_IMAGES
from tools.shops.builds import Build
from tools.shops.quality import quality_of, where, worst

pytestmark = [*MARKS, pytest.mark.slow]
_LENT = [*filter(Path.exists, map(Path, ("/usr", "/lib", "/lib64"))), *Path("/etc").glob("java-*")]


def lend_the_runtime(pod, build):
    """The nodes can't pull images, so the pod gets this machine's files in place of its own."""
    (server,) = pod["containers"]
    server["image"], server["command"][0] = APP_IMAGES[0], str(build.program)
    pod["nodeName"] = NODES[0]
    for path in map(str, _LENT):
        name = path.strip("/").replace("/", "-")
        pod["volumes"].append({"name": name, "hostPath": {"path": path}})
        server["volumeMounts"].append({"name": name, "mountPath": path, "readOnly": True})


@pytest.mark.parametrize(
    ("name", "build", "culprit", "caller"),
    [
        ("catalog", Build("node"), "findProduct", "listProducts"),
        ("orders", Build("java"), "Orders.isTaxed", "Orders.total"),
    ],
    ids=["node", "java"],
)
def test_the_example_shows_what_its_comment_promises(shop, name, build, culprit, caller):
    built = documents(shop.kubectl("kustomize", host.CHECKOUT / "examples/services").stdout)
    objects = [it for it in built if it["kind"] != "Deployment" or it["metadata"]["name"] == name]
    for each in objects:
        if each["kind"] == "Deployment":
            lend_the_runtime(each["spec"]["template"]["spec"], build)
        elif each["kind"] == "ProfilingPolicy":
            each["spec"]["collection"] = {"interval": "1s"}

    def in_the_culprit():
        samples = where(shop.samples("services"), lambda stack: culprit in functions([stack]))
        return samples.total() >= 10 and samples

    shop.apply(*objects, options=["--validate=strict"])
    try:
        samples = wait_for(in_the_culprit, 240, f"samples in {culprit}")
    finally:
        shop.delete(*(it for it in objects if it["kind"] != "Namespace"))
    right = where(samples, lambda stack: caller in functions([stack]))
    assert right.total() >= 0.8 * samples.total(), worst(samples, bool)
    assert quality_of(right, build.kind).named >= 0.9, worst(right, bool)
