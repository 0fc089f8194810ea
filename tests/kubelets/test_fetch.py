"""From a kubeconfig to a flame graph, through the chart's roles, operator and agents.

A busy host can make the kernel withhold ticks, so drops are allowed here. A partial profile is not.
"""

import json
import os
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest

from fleetprof.profiles.model import FrameKind
from fleetprof.profiles.pprof import read_profile
from tests.support.kubeconfigs import binding, with_certificate, with_token
from tests.support.shop import MARKS, NODES, container, deployment, functions, name_of, pod, policy
from tests.support.waiting import wait_for
from tools.images.programs import APP_IMAGES
from tools.localcluster.pods import container_cgroup, container_pid

pytestmark = MARKS
TENANT = "system:serviceaccount:shop:developer"
LENIENT = ("--allow-lossy", "--budget=50%", "--max-slowdown=50%")


class Users:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        for name in ("responder", "bystander"):
            with_certificate(cluster, folder, name)
        with_token(cluster, folder, "developer", "shop")

    def run(self, user, *arguments):
        """As a plugin of kubectl, with nothing but the kubeconfig."""
        environment = os.environ | self.cluster.environment
        environment["KUBECONFIG"] = str(self.folder / user)
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        argv = self.cluster.command([self.cluster.binaries.kubectl, "fleetprof", *arguments])
        result = subprocess.run(
            argv, env=environment, cwd=self.folder, capture_output=True, text=True, check=False
        )
        assert "Traceback" not in result.stderr, result.stderr
        return result

    def succeed(self, user, *arguments):
        result = self.run(user, *arguments)
        assert result.returncode == 0 and "is partial" not in result.stderr, result.stderr
        return result

    def samples(self, name):
        return {
            stack for each in read_profile(self.folder / name).intervals for stack in each.counts
        }


@pytest.fixture(scope="module")
def users(installed, tmp_path_factory):
    bindings = [
        binding("responder", "fleetprof-profile-reader", "fleetprof"),
        binding(TENANT, "fleetprof-profile-reader", "shop"),
        binding(TENANT, "edit", "shop"),
        # Whoever may do anything to a policy still may not read its profiles.
        *(binding(u, r) for u in ("responder", "bystander") for r in ("fleetprof-admin", "view")),
    ]
    installed.apply(*bindings)
    installed.wait_until_healthy()
    yield Users(installed.cluster, tmp_path_factory.mktemp("users"))
    installed.delete(*bindings)
    installed.kubectl("delete", "serviceaccount", "developer", "--namespace=shop")


@pytest.fixture(scope="module", autouse=True)
def captures(installed, users):
    """What each printed on stderr. They mostly wait, so they run beside the first tests."""
    # On a busy host, a node may take longer than a capture to read a binary that is new to it.
    for node in NODES:
        wait_for(
            lambda node=node: "price_basket" in functions(installed.samples("checkout", node)),
            300,
            f"{node} to name the shop's functions",
        )
    first, second = (f"pod/{name_of(each)}" for each in installed.pods("checkout"))
    commands = {
        "responder.html": ("responder", first, "-n", "shop", "--hz=997", "--duration=4s"),
        "developer.html": ("developer", second, "--hz=997", "--duration=8s"),
        "waits.pb.gz": ("responder", "deploy/search", "-n", "shop", "--off-cpu", "--duration=4s"),
    }

    def capture(output):
        user, *arguments = commands[output]
        return users.succeed(user, "profile", *arguments, *LENIENT, "-o", output).stderr

    with ThreadPoolExecutor(len(commands)) as pool:
        yield {output: pool.submit(capture, output) for output in commands}


def now():
    return datetime.now(UTC).isoformat()


@pytest.mark.parametrize(
    ("user", "arguments", "namespace"),
    [
        ("bystander", ["profile", "deploy/checkout", "-n", "shop"], "shop"),
        ("developer", ["fetch", "everything", "-n", "fleetprof"], "fleetprof"),
    ],
    ids=["no-role", "another-namespace"],
)
def test_a_user_without_the_role_there_is_refused(shop, users, user, arguments, namespace):
    result = users.run(user, *arguments, "-o", "refused.html")
    assert result.returncode == 1
    assert f"create profilerequests.fleetprof.dev in the namespace {namespace}" in result.stderr
    assert "fleetprof-profile-reader" in result.stderr
    assert not (users.folder / "refused.html").exists()


def test_a_tenant_gets_only_its_namespace_from_a_policy_that_covers_all(shop, users):
    since = now()
    shop.samples_from_now("everything")
    users.succeed("developer", "fetch", "everything", "--from", since, "--allow-lossy", "-oown")
    samples = users.samples("own")
    assert {stack.pod and stack.pod.namespace for stack in samples} == {"shop"}
    assert FrameKind.KERNEL not in {frame.kind for stack in samples for frame in stack.frames}


def test_a_pod_that_was_killed_and_deleted_is_fetched_up_to_its_last_second(shop, users):
    doomed = pod(
        "doomed", "doomed", container("proxy", args=["proxy", "40"]), restartPolicy="Never"
    )
    watching = policy("last-words", {"pods": {"selector": {"matchLabels": {"app": "doomed"}}}})
    watching["spec"]["collection"] = {"mode": "Stream", "interval": "5m"}
    since = now()
    shop.apply(doomed, watching)
    try:
        shop.kubectl("wait", "--for=condition=Ready", "pod/doomed", "-nshop", "--timeout=90s")
        target = "--for=jsonpath={.status.summary.targets}=1"
        shop.kubectl("wait", target, "pp/last-words", "--timeout=90s")
        running = shop.get("pod", "doomed")
        pid, usage = container_pid(shop.cluster, running), container_cgroup(shop.cluster, running)

        def cpu_s():
            return int((usage / "cpu.stat").read_text().split()[1]) / 1e6

        last_ns, before_s = time.time_ns(), cpu_s()
        wait_for(lambda: cpu_s() > before_s + 0.3, 60, "the pod to run a little longer")
        ran_s = cpu_s() - before_s
        os.kill(pid, signal.SIGKILL)
        shop.kubectl("delete", "pod/doomed", "--namespace=shop", "--timeout=90s")
    finally:
        shop.delete(doomed, watching)

    asked = ("last-words", "--from", since, "--pod=doomed", "--timestamps", "--allow-lossy")
    users.succeed("responder", "fetch", *asked, "-o", "doomed")
    last = [
        stack
        for each in read_profile(users.folder / "doomed").intervals
        for stack, moments in each.timeline.items()
        for time_ns, _ in moments
        if time_ns > last_ns
    ]
    assert len(last) > 0.7 * ran_s * watching["spec"]["sampling"]["frequencyHz"]
    assert "forward_request" in functions(last)


def test_two_revisions_of_a_deployment_are_compared(shop, users):
    since, versions = now(), [deployment("pricing", image) for image in APP_IMAGES]
    seen = set()
    try:
        for replicas, version in zip((2, 1), versions, strict=True):
            version["spec"] |= {"replicas": replicas, "strategy": {"type": "Recreate"}}
            version["spec"]["template"]["spec"]["containers"][0]["args"] = ["checkout", "20"]
            shop.apply(version)
            shop.kubectl("rollout", "status", "deploy/pricing", "-nshop", "--timeout=120s")
            fresh = set(map(name_of, shop.pods("pricing"))) - seen
            shop.wait_for_samples("everything", *fresh)
            seen |= fresh
        asked = ("everything", "--from", since, "--workload=deploy/pricing", "--allow-lossy")
        users.succeed("developer", "fetch", *asked, "--revision=1", "-o", "old")
        table = users.succeed("developer", "fetch", *asked, "--revision=2", "--diff=old", "--json")
    finally:
        shop.delete(versions[0])

    rows = {row["name"]: row for row in json.loads(table.stdout)["functions"]}
    old, new = rows["price_basket"], rows["price_basket_with_coupons"]
    assert old["selfShare"] == new["baseSelfShare"] == 0
    assert min(old["baseSelfShare"], new["selfShare"]) > 0
    assert len({stack.pod.name for stack in users.samples("old")}) == 2


@pytest.mark.parametrize(
    ("output", "node", "rate_hz", "kind"),
    [("responder.html", NODES[0], 997, "pp"), ("developer.html", NODES[1], 97, "ppp")],
)
def test_a_user_with_the_role_gets_a_pod_s_flame_graph_in_one_command(
    shop, users, captures, output, node, rate_hz, kind
):
    said, page = captures[output].result(), (users.folder / output).read_text()
    assert stat.S_IMODE((users.folder / output).stat().st_mode) == 0o600
    assert '["price_basket","native"' in page and "rank_results" not in page
    assert f"<dt>Node</dt><dd>{node}</dd>" in page
    assert f"{rate_hz} Hz" in page.partition("<dt>Rate</dt>")[2].partition("</dd>")[0]
    assert f"Removed {kind}/" in said and "Tax: " in said
    assert ("frequencyHz is 97, not 997" in said) == (kind == "ppp")
    name = said.partition("Removed ")[2].partition(".\n")[0].rpartition("/")[2]
    assert name not in shop.kubectl("get", kind, "--all-namespaces").stdout


def test_the_chart_s_agent_takes_an_off_cpu_capture(shop, users, captures):
    captures["waits.pb.gz"].result()
    asleep = {stack for stack in users.samples("waits.pb.gz") if stack.state == "sleeping"}
    assert {stack.pod.name for stack in asleep} >= set(map(name_of, shop.pods("search")))
    assert {stack.pod.workload for stack in asleep} == {"search"}
    assert "serve" in functions(asleep)
    assert any("nanosleep" in name for name in functions(asleep))
