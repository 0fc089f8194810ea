"""The cluster of tests/kubelets: the release, a few workloads, and two policies that stay.

`checkout` selects the pods labelled app=checkout in the namespace shop. `everything` is
`all: true` less the namespace private. The chart excludes the namespace vault.
"""

import json
import time
from collections import Counter

import pytest

from fleetprof.profiles.pprof import read_profile
from tests.support.policies import manifest, wait_for_status
from tests.support.waiting import wait_for
from tools.images.programs import APP_IMAGES
from tools.localcluster import release
from tools.localcluster.pods import list_pods, own_pods

MARKS = [pytest.mark.kubelets, pytest.mark.timeout(1200)]
"""The first test's time includes the image's build."""
NODES = ["node-1", "node-2"]
VALUES = [
    "--set=excludedNamespaces={vault}",
    "--set=tenants.aggregateToDefaultRoles=true",
    # The nodes share two CPUs with all else that runs here, and no test is about throttling.
    "--set=agent.maxNodeTax=100%,tenants.maxCPUTax=50%,tenants.maxTargetSlowdown=50%",
]
HEALTHY = {"Ready": "True/Profiling", "OverBudget": "False", "SamplesDropped": "False"}
ENOUGH = 30
"""Samples of one pod. By then a neighbour that is as busy would have shown up too."""


def policy(name, target):
    spec = {
        "target": target,
        "sampling": {"frequencyHz": 199},
        "collection": {"interval": "1s"},
        "budget": {"maxCPUTax": "50%", "maxTargetSlowdown": "50%"},
    }
    return manifest(name, spec)


def namespace(name, **labels):
    return {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}


def container(service, name="server", **more):
    # Without a request, a pod on a busy node gets next to no time to be sampled in.
    defaults = {"image": APP_IMAGES[0], "resources": {"requests": {"cpu": "25m"}}}
    return {"name": name, "args": [service, "8"], **defaults, **more}


def pod(name, app, *containers, namespace="shop", node=NODES[0], **spec):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "namespace": namespace, "labels": {"app": app}},
        "spec": {"nodeName": node, "containers": containers or [container(app)], **spec},
    }


def deployment(app, image=APP_IMAGES[0]):
    """One pod on each node, through a rolling update too."""
    labels = {"app": app}
    spread = {
        "topologyKey": "kubernetes.io/hostname",
        "maxSkew": 1,
        "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": labels},
        "matchLabelKeys": ["pod-template-hash"],
    }
    spec = {"containers": [container(app, image=image)], "topologySpreadConstraints": [spread]}
    return {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": app, "namespace": "shop"},
        "spec": {
            "replicas": len(NODES),
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": spec},
        },
    }


def name_of(thing):
    return thing["metadata"]["name"]


def by(key, samples):
    """The samples' counts, summed by `key` of their stacks."""
    sums = Counter()
    for stack, count in samples.items():
        sums[key(stack)] += count
    return sums


def pod_name(stack):
    return stack.pod and stack.pod.name


def functions(samples):
    return {frame.name for stack in samples for frame in stack.frames}


def of_pod(name, samples):
    return Counter({stack: count for stack, count in samples.items() if pod_name(stack) == name})


class Shop:
    def __init__(self, cluster, image):
        self.cluster, self.image = cluster, image
        self.kubectl = cluster.kubectl
        self._profiles = {}

    def open(self):
        self.install()
        self.apply(*map(namespace, ("shop", "vault", "private")))
        self.apply(deployment("checkout"), deployment("search"))
        checkout = {"namespaces": ["shop"], "selector": {"matchLabels": {"app": "checkout"}}}
        self.apply(
            policy("checkout", {"pods": checkout}),
            policy("everything", {"all": True, "exclude": {"namespaces": ["private"]}}),
        )
        self.kubectl("wait", "--for=condition=Ready", "pp", "--all", "--timeout=120s")
        self.kubectl("rollout", "status", "deployment", "--namespace=shop", "--timeout=120s")

    def install(self, *options, **how):
        release.install(self.cluster, self.image, *VALUES, *options, **how)

    def apply(self, *objects, options=(), check=True):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return self.kubectl("apply", "--server-side", *options, "-f", "-", input=text, check=check)

    def delete(self, *objects):
        text = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        self.kubectl("delete", "--ignore-not-found", "--wait=false", "-f", "-", input=text)

    def wait_for_account(self, namespace):
        """A bare pod is refused until its namespace has the default ServiceAccount."""
        wait = ["wait", "--for=create", "serviceaccount/default", "--timeout=60s"]
        self.kubectl(*wait, f"--namespace={namespace}")

    def pods(self, app):
        """A Deployment's pods."""
        return list_pods(self.cluster, "shop", f"app={app},pod-template-hash")

    def get(self, kind, name, namespace="shop"):
        return self.cluster.get(kind, name, namespace)

    def wait_until_healthy(self, name="checkout"):
        return wait_for_status(self.cluster, name, **HEALTHY)

    def profiles(self, policy, node=None, since_ns=0):
        """What the agents have written for intervals that began after `since_ns`, oldest first."""
        found = []
        for each in self.cluster.nodes:
            if node in (None, each.name):
                folder = release.profiles_folder(each) / policy
                for path in sorted(folder.glob("*.oncpu.stacks")):
                    if path not in self._profiles:
                        self._profiles[path] = read_profile(path)
                    found.append(self._profiles[path])
        return [profile for profile in found if profile.intervals[0].start_ns >= since_ns]

    def samples(self, policy, node=None, since_ns=0):
        samples = Counter()
        for profile in self.profiles(policy, node, since_ns):
            samples.update(profile.intervals[0].counts)
        return samples

    def wait_for_samples(self, policy, *pods, since_ns=0, least=ENOUGH):
        """All of the policy's samples, once each of the named pods has enough."""
        counts = {}

        def enough():
            samples = self.samples(policy, since_ns=since_ns)
            counts.update(by(pod_name, samples))
            return all(counts.get(name, 0) >= least for name in pods) and samples

        try:
            return wait_for(enough, 90, f"{policy} to have samples of {pods}")
        except TimeoutError as error:
            error.add_note(f"it has {counts}")
            raise

    def samples_from_now(self, policy, app="checkout"):
        """The policy's samples from now until each pod of `app` has enough."""
        pods = [name_of(pod) for pod in self.pods(app)]
        assert len(pods) == len(NODES)
        return self.wait_for_samples(policy, *pods, since_ns=time.time_ns())

    def describe(self):
        parts = [self.kubectl("get", "pods,pp,ppp,pn", "-A", "-o", "wide", check=False).stdout]
        selector = "--selector=app.kubernetes.io/name=fleetprof"
        options = [f"--namespace={release.NAMESPACE}", selector, "--prefix", "--tail=25"]
        return "\n".join([*parts, self.kubectl("logs", *options, check=False).stdout])

    def own_pod_names(self):
        return {name_of(p) for kind in ("agent", "operator") for p in own_pods(self.cluster, kind)}
