"""The last release's own image and chart: upgraded to this checkout, rolled back, upgraded.

In each phase a pod runs on each node and is then deleted, so its samples can never change. What
the phase's own command fetched of them is what every later fetch must give, stack for stack.
"""

import json
import os
import re
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from fleetprof.api.policy import Sampling
from fleetprof.profiles.model import FrameKind
from fleetprof.profiles.pprof import read_profile
from tests.support.cli import FLEETPROF
from tests.support.condition_history import ConditionHistory, assert_only_measurements_lapsed
from tests.support.kubeconfigs import with_certificate, with_token
from tests.support.shop import (
    MARKS,
    NODES,
    VALUES,
    Shop,
    container,
    name_of,
    namespace,
    pod,
    policy,
)
from tests.support.waiting import wait_for
from tools import host
from tools.images.containerfile import build_image
from tools.last_release import release_source
from tools.localcluster import release
from tools.localcluster.kubelets import KubeletCluster
from tools.localcluster.pods import container_cgroup, own_pods

pytestmark = MARKS
# What the release's manual told some clusters to set.
OLD_VALUES = ("--set=ipv6=true", "--set=agent.extraCapabilities={SYS_ADMIN}")
# The agents stay as they are, as the last ones do for a long time in a large fleet.
HOLD_AGENTS = ("--post-renderer=sed", "--post-renderer-args=s/type: RollingUpdate/type: OnDelete/")
FETCHES = [
    ("admin", "pp/cpu"),
    ("admin", "pp/stream", "--timestamps"),
    ("admin", "pp/waits", "--off-cpu"),
    ("admin", "ppp/shop/own"),
    ("tenant", "pp/cpu"),
    ("tenant", "ppp/own"),
]
SOURCE_ROOTS = ("common", "cli", "operator", "node_agent")


def policies():
    target = {"pods": {"selector": {"matchLabels": {"app": "checkout"}}}}
    cpu, stream, waits, paused = (policy(n, target) for n in ("cpu", "stream", "waits", "paused"))
    stream["spec"]["collection"] = {"mode": "Stream", "interval": "5m"}
    waits["spec"]["profiles"] = ["OffCPU"]
    del waits["spec"]["sampling"]
    paused["spec"]["suspend"] = True
    own = policy("own", target) | {"kind": "PodProfilingPolicy"}
    own["metadata"]["namespace"] = "shop"
    own["spec"] |= {"sampling": {"frequencyHz": 97}, "collection": {"interval": "5s"}}
    return cpu, stream, waits, paused, own


class Installation:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        self.shop = Shop(cluster, build_image())
        self.old_source = release_source()
        self.since = datetime.now(UTC).isoformat()
        self.taken = {}
        """For each phase, and each of FETCHES, the samples of its pods."""

    def install_the_release(self):
        chart = self.old_source / "charts" / "fleetprof"
        image = build_image(self.old_source)
        self.cluster.load(image)
        named = f"--set-string=image.repository={image.repository},image.tag={image.tag}"
        command = ("install", release.RELEASE, chart, "--create-namespace")
        release.helm(self.cluster, *command, named, *VALUES, *OLD_VALUES)
        self.shop.apply(namespace("shop"))
        with_certificate(self.cluster, self.folder, "admin")
        with_token(self.cluster, self.folder, "tenant", "shop")
        grant = ("create", "rolebinding", "profiles", "--clusterrole=fleetprof-profile-reader")
        self.cluster.kubectl("-n", release.NAMESPACE, *grant, "--user=admin")
        self.cluster.kubectl("-n", "shop", *grant, "--group=system:serviceaccounts:shop")
        release.wait_for_rollout(self.cluster)
        self.shop.wait_for_account("shop")
        self.shop.apply(pod("steady", "checkout"), *policies())

    def upgrade(self, *options, major=3):
        self.cluster.load(self.shop.image)
        command = ("upgrade", release.RELEASE, release.CHART, "--reset-then-reuse-values")
        options += (release.image_values(self.shop.image),)
        release.helm(self.cluster, *command, *options, major=major)

    def images(self, component):
        pods = own_pods(self.cluster, component)
        return {each["spec"]["containers"][0]["image"] for each in pods}

    def stored_policies(self):
        found = json.loads(self.cluster.kubectl("get", "pp,ppp", "-A", "-ojson").stdout)["items"]
        return {each["metadata"]["uid"]: each for each in found}

    def depths(self):
        return {p["spec"]["sampling"]["stackDepth"] for p in self.stored_policies().values()}

    def run_script(self, script):
        path = f"{self.cluster.binaries.kubectl.parent}{os.pathsep}{os.environ['PATH']}"
        settings = [f"{name}={value}" for name, value in self.cluster.environment.items()]
        host.run(self.cluster.command(["env", *settings, f"PATH={path}", "sh", "-ec", script]))

    def wait_for_targets(self, count):
        def reached():
            running = [p for p in self.stored_policies().values() if name_of(p) != "paused"]
            summaries = [each["status"].get("summary", {}) for each in running]
            return all(each.get("targets") == count for each in summaries)

        wait_for(reached, 120, f"every policy to have {count} targets")

    def run_pods(self, phase):
        busy = container("checkout", args=["checkout", "30"])
        pods = [pod(f"{phase}-{node}", "checkout", busy, node=node) for node in NODES]
        self.wait_for_targets(1)
        self.shop.apply(*pods)
        names = [f"pod/{name_of(each)}" for each in pods]
        self.cluster.kubectl("wait", "--for=condition=Ready", "-nshop", *names, "--timeout=120s")
        self.wait_for_targets(1 + len(pods))
        cgroups = [container_cgroup(self.cluster, self.shop.get("pod", name_of(p))) for p in pods]
        before = [cpu_s(each) for each in cgroups]
        wait_for(
            lambda: all(cpu_s(c) > s + 0.4 for c, s in zip(cgroups, before, strict=True)),
            60,
            "the pods to run a while",
        )
        self.cluster.kubectl("delete", "-nshop", *names, "--timeout=120s")

    def fetch(self, asked, old):
        """The samples by pod and stack. The span has restarts in it, so it may be partial."""
        user, *arguments = asked
        output = self.folder / f"{FETCHES.index(asked)}.pb.gz"
        output.unlink(missing_ok=True)
        argv = ["env", f"KUBECONFIG={self.folder / user}", *FLEETPROF]
        if old:
            path = os.pathsep.join(str(self.old_source / root) for root in SOURCE_ROOTS)
            argv[2:] = [f"PYTHONPATH={path}", sys.executable, "-m", "fleetprof_cli"]
        argv += ["fetch", *arguments, "--from", self.since, "--allow-lossy", "-o", output]
        result = host.run(self.cluster.command(argv), check=False, timeout_s=180)
        assert result.returncode in (0, 3) and output.exists(), (asked, result.stderr)
        # The release deletes, at its first merge, a file that it finds damaged.
        assert not {"corrupt", "damaged"} & set(result.stderr.lower().split()), result.stderr
        samples = Counter()
        for interval in read_profile(output).intervals:
            for stack, count in interval.counts.items():
                samples[stack.pod, stack.frames] += count
        return samples

    def fetch_all(self, old):
        with ThreadPoolExecutor(2) as pool:
            return dict(zip(FETCHES, pool.map(lambda a: self.fetch(a, old), FETCHES), strict=True))

    def sample_and_check(self, phase, kept, old=False):
        """Takes this phase's profiles, and finds those of the phases `kept` unchanged."""
        self.run_pods(phase)
        found = self.fetch_all(old)
        self.taken[phase] = {asked: of_phase(phase, found[asked]) for asked in FETCHES}
        for asked in FETCHES:
            pods = {labels.name for labels, _ in self.taken[phase][asked]}
            assert pods == {f"{phase}-{node}" for node in NODES}, (phase, asked)
            for earlier in kept:
                wanted = self.taken[earlier][asked]
                again = by_name(of_phase(earlier, found[asked]), wanted)
                assert again == by_name(wanted, wanted), (phase, earlier, asked)


def documented_step(word):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (host.CHECKOUT / "docs" / "install.md").read_text())
    [script] = [block for block in blocks if word in block]
    return script


def cpu_s(cgroup):
    return int((cgroup / "cpu.stat").read_text().split()[1]) / 1e6


def of_phase(phase, samples):
    return {key: count for key, count in samples.items() if key[0].name.startswith(f"{phase}-")}


def by_name(samples, first_seen):
    """A frame that had no name goes by its exact place, since a later interval may name it."""
    frames = {frame for _, stack in first_seen for frame in stack}
    nameless = {
        (f.binary, f.offset) for f in frames if f.kind is FrameKind.NATIVE and not f.is_named
    }

    def name_of_frame(frame):
        return place if (place := (frame.binary, frame.offset)) in nameless else frame.name

    named = Counter()
    for (labels, stack), count in samples.items():
        named[labels, tuple(map(name_of_frame, stack))] += count
    return named


def specs(stored):
    """The release's CRDs leave this one default to the operator, and ours fill it in."""
    for each in stored.values():
        each["spec"]["sampling"].setdefault("unwind", "Auto")
    return {uid: (each["metadata"]["generation"], each["spec"]) for uid, each in stored.items()}


@pytest.fixture
def installation(tmp_path):
    with KubeletCluster.temporary() as cluster:
        installation = Installation(cluster, tmp_path)
        yield installation
        print(installation.shop.describe())


def test_every_policy_and_sample_outlives_an_upgrade_a_rollback_and_another_upgrade(installation):
    cluster, ours = installation.cluster, {installation.shop.image.name}
    installation.install_the_release()
    theirs = installation.images("agent")
    assert theirs != ours
    installation.sample_and_check("release", kept=[], old=True)
    applied = specs(installation.stored_policies())
    assert len(applied) == len(policies())

    installation.upgrade(*HOLD_AGENTS)
    wait_for(lambda: installation.images("operator") == ours, 180, "the operator to be replaced")
    installation.sample_and_check("mixed", kept=["release"])
    assert installation.images("agent") == theirs
    kinds, own = "rolebindings,clusterrolebindings", "--selector=app.kubernetes.io/name=fleetprof"
    bindings = cluster.kubectl("get", kinds, own, "--all-namespaces", "--output=yaml")
    assert "system:authenticated" not in bindings.stdout

    installation.upgrade()
    release.wait_for_rollout(cluster)
    assert installation.images("agent") == ours
    installation.sample_and_check("upgraded", kept=["release", "mixed"])
    assert specs(installation.stored_policies()) == applied

    release.helm(cluster, "rollback", release.RELEASE, "1")
    release.wait_for_rollout(cluster)
    wait_for(lambda: installation.images("operator") == theirs, 180, "the operator to be replaced")
    installation.sample_and_check("back", kept=[], old=True)
    assert specs(installation.stored_policies()) == applied

    installation.shop.wait_until_healthy("cpu")
    with ConditionHistory(cluster, "cpu") as history:
        installation.upgrade(major=4)
        release.wait_for_rollout(cluster)
        installation.sample_and_check("again", kept=["release", "mixed", "upgraded", "back"])
        installation.shop.wait_until_healthy("cpu")
    assert_only_measurements_lapsed(history)
    assert specs(installation.stored_policies()) == applied

    assert installation.depths() == {64}
    installation.run_script(documented_step("stackDepth"))
    assert installation.depths() == {Sampling().stack_depth}
