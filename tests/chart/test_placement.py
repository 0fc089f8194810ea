"""Which nodes get a pod, as the operator reads it from the workloads. tests/kubelets runs it."""

import pytest

from fleetprof_operator.state.placement import Fit, Placement
from tests.support.chart import pod, render

ARCH = "kubernetes.io/arch"
NODES = {
    "intel": {ARCH: "amd64"},
    "intel-gpu": {ARCH: "amd64", "pool": "gpu"},
    "arm": {ARCH: "arm64"},
    "arm-gpu": {ARCH: "arm64", "pool": "gpu"},
}


def required(*terms):
    selector = {"nodeSelectorTerms": terms}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}


def term(key, *values, field="matchExpressions"):
    return {field: [{"key": key, "operator": "In", "values": values}]}


def chosen(objects, component, nodes=NODES):
    placement = Placement.of({"spec": {"template": pod(objects, component)}})
    linux = {"kubernetes.io/os": "linux"}
    return {name for name in nodes if placement.fit(name, nodes[name] | linux, ()) is Fit.RUNS}


BY_NAME = [term("metadata.name", name, field="matchFields") for name in ("arm", "intel")]


@pytest.mark.parametrize(
    ("image", "own", "wanted"),
    [
        ({}, {}, {"intel", "intel-gpu"}),
        ({"architectures": ["arm64"]}, {}, {"arm", "arm-gpu"}),
        ({"architectures": []}, {}, set(NODES)),
        ({}, {"nodeSelector": {"pool": "gpu"}}, {"intel-gpu"}),
        ({}, {"affinity": required(term("pool", "gpu"), {})}, {"intel-gpu"}),
        ({}, {"affinity": required(*BY_NAME)}, {"intel"}),
        ({}, {"nodeSelector": {ARCH: "arm64"}}, {"arm", "arm-gpu"}),
        ({}, {"affinity": required(term(ARCH, "arm64"))}, {"arm", "arm-gpu"}),
    ],
)
def test_pods_keep_to_the_images_architectures_unless_told_otherwise(image, own, wanted):
    objects = render({"image": image, "agent": own, "operator": own})
    assert chosen(objects, "agent") == chosen(objects, "operator") == wanted


def test_the_rest_of_an_affinity_is_kept():
    liked = [
        {"weight": 1, "preference": {"matchExpressions": [{"key": "a", "operator": "Exists"}]}}
    ]
    own = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": liked}}
    own["podAntiAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": []}
    objects = render({"operator": {"affinity": own}})
    affinity = pod(objects, "operator")["spec"]["affinity"]
    assert chosen(objects, "operator") == {"intel", "intel-gpu"}
    del affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert affinity == own


def test_virtual_nodes_get_no_agent():
    labels = {"type": "virtual-kubelet", "eks.amazonaws.com/compute-type": "fargate", "a": "b"}
    nodes = {key: {ARCH: "amd64", key: value} for key, value in labels.items()}
    assert chosen(render(), "agent", nodes) == {"a"}


def test_a_priority_class_of_the_users_replaces_the_charts():
    objects = render({"agent": {"priorityClassName": "mine"}})
    assert pod(objects, "agent")["spec"]["priorityClassName"] == "mine"
    assert not [name for name in objects if name.startswith("PriorityClass/")]
