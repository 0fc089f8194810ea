"""Pods come, change and go under a policy that stays as it is."""

import json
import os
import signal
import time

import pytest

from tests.support.policies import wait_for_status
from tests.support.shop import (
    ENOUGH,
    MARKS,
    NODES,
    by,
    container,
    functions,
    namespace,
    of_pod,
    pod,
    pod_name,
    policy,
)
from tests.support.waiting import wait_for
from tools.localcluster.pods import container_pid, metric, own_pods

pytestmark = MARKS


@pytest.fixture
def apply(shop):
    """Applies objects that are deleted after the test."""
    applied = []

    def run(*objects):
        applied.extend(objects)
        shop.apply(*objects)

    yield run
    shop.delete(*applied)


def wait_for_targets(shop, count):
    """Until the first node's agent follows that many of checkout's pods."""
    agent = own_pods(shop.cluster, "agent")[0]

    def targets():
        return metric(shop.cluster, agent, "fleetprof_agent_targets", policy="checkout")

    wait_for(lambda: targets() == count, 60, f"{count} targets")


def test_pods_of_every_qos_class_and_a_static_one_are_followed(shop, apply):
    amounts = {"cpu": "200m", "memory": "32Mi"}
    classes = {
        "Guaranteed": {"limits": amounts},
        "Burstable": {"requests": amounts},
        "BestEffort": {},
    }
    for name, resources in classes.items():
        apply(pod(name.lower(), "checkout", container("checkout", resources=resources)))
    manifest = shop.cluster.nodes[1].folder / "manifests" / "static.json"
    static = pod("static", "checkout")
    del static["spec"]["nodeName"]
    manifest.write_text(json.dumps(static))
    try:
        names = [*map(str.lower, classes), f"static-{NODES[1]}"]
        samples = shop.wait_for_samples("checkout", *names)
    finally:
        manifest.unlink()
    for name in names:
        assert "price_basket" in functions(of_pod(name, samples))
    assert [shop.get("pod", name.lower())["status"]["qosClass"] for name in classes] == [*classes]


def test_init_sidecar_and_main_containers_are_told_apart(shop, apply):
    sidecar = container("proxy", "sidecar", restartPolicy="Always")
    apply(
        policy("sidecars", {"pods": {"namespaces": ["shop"], "containers": ["sidecar"]}}),
        pod("layered", "checkout", initContainers=[container("migrate", "init"), sidecar]),
    )

    def seen(name, policy="checkout"):
        """The functions of one container, once it has enough samples."""
        samples = of_pod("layered", shop.samples(policy))
        own = {stack: count for stack, count in samples.items() if stack.pod.container == name}
        return sum(own.values()) >= ENOUGH and functions(own)

    assert "migrate_schema" in wait_for(lambda: seen("init"), 90)
    first = shop.get("pod", "layered")
    first["status"]["containerStatuses"] = first["status"]["initContainerStatuses"]
    os.kill(container_pid(shop.cluster, first), signal.SIGTERM)

    marks = {"migrate_schema", "forward_request", "price_basket"}
    assert wait_for(lambda: seen("sidecar"), 90) & marks == {"forward_request"}
    assert wait_for(lambda: seen("server"), 90) & marks == {"price_basket"}
    wait_for(lambda: seen("sidecar", "sidecars"), 90)
    assert functions(shop.samples("sidecars")) & marks == {"forward_request"}


def test_a_pod_is_followed_as_it_is_restarted_relabelled_and_deleted(shop, apply):
    wait_for_targets(shop, 1)
    apply(pod("changing", "checkout"))
    first = of_pod("changing", shop.wait_for_samples("checkout", "changing"))
    wait_for_targets(shop, 2)

    os.kill(container_pid(shop.cluster, shop.get("pod", "changing")), signal.SIGKILL)

    def after_restart():
        samples = of_pod("changing", shop.samples("checkout"))
        known = {stack.pid for stack in first}
        new = {stack: count for stack, count in samples.items() if stack.pid not in known}
        return sum(count for stack, count in new.items() if stack.pod.container) >= ENOUGH and new

    assert "price_basket" in functions(wait_for(after_restart, 90, "the new container's samples"))
    assert shop.get("pod", "changing")["status"]["containerStatuses"][0]["restartCount"] == 1

    relabel = ["label", "--namespace=shop", "--overwrite", "pod/changing"]
    shop.kubectl(*relabel, "app=quarantined")
    wait_for_targets(shop, 1)
    since_ns = time.time_ns()
    shop.wait_for_samples("everything", "changing", since_ns=since_ns)
    samples = shop.samples("checkout", NODES[0], since_ns)
    assert samples
    assert "changing" not in by(pod_name, samples)

    shop.kubectl(*relabel, "app=checkout")
    shop.wait_for_samples("checkout", "changing", since_ns=since_ns)

    shop.kubectl("delete", "--namespace=shop", "pod/changing", "--wait=false")
    wait_for_targets(shop, 1)


def test_a_namespace_is_followed_by_its_labels(shop, apply):
    apply(
        namespace("billing"),
        policy("by-team", {"pods": {"namespaceSelector": {"matchLabels": {"team": "payments"}}}}),
    )
    shop.wait_for_account("billing")
    apply(pod("invoices", "search", namespace="billing"))
    wait_for_status(shop.cluster, "by-team", Ready="True/NoTargets")

    shop.kubectl("label", "namespace/billing", "team=payments")
    samples = shop.wait_for_samples("by-team", "invoices")
    assert {stack.pod.namespace for stack in samples} == {"billing"}

    shop.kubectl("label", "namespace/billing", "team-")
    wait_for_status(shop.cluster, "by-team", Ready="True/NoTargets")
