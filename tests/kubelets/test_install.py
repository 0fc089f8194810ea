"""What one `helm install` and one `kubectl apply` give."""

import sys
from pathlib import Path

import pytest
import yaml

from tests.support.cli import fleetprof
from tests.support.policies import profiling_node
from tests.support.shop import (
    MARKS,
    NODES,
    by,
    functions,
    name_of,
    namespace,
    of_pod,
    pod,
    pod_name,
)
from tools import host
from tools.images.programs import APP_IMAGES
from tools.localcluster import release
from tools.localcluster.pods import container_pid, own_pods

pytestmark = MARKS

# From capabilities(7).
CAPABILITIES = {
    "DAC_READ_SEARCH": 2,
    "KILL": 5,
    "SETGID": 6,
    "SETUID": 7,
    "IPC_LOCK": 14,
    "SYS_PTRACE": 19,
    "SYS_ADMIN": 21,
    "SYSLOG": 34,
    "PERFMON": 38,
    "BPF": 39,
    "CHECKPOINT_RESTORE": 40,
}


def process_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {key: value.split() for key, _, value in (line.partition(":") for line in lines)}


@pytest.fixture(scope="module")
def recent(installed):
    """Samples of the policy `checkout`, with enough of each of its present pods."""
    return installed.samples_from_now("checkout")


def test_the_policy_is_measured_on_both_nodes(shop):
    status = shop.wait_until_healthy()
    assert sorted(node["name"] for node in status["nodes"]) == NODES
    assert (status["summary"]["matchedNodes"], status["summary"]["profilingNodes"]) == (2, 2)
    for node in NODES:
        report = profiling_node(shop.cluster, node)["status"]
        assert report["agentConnected"]
        assert {"BTF", "CgroupV2", "Pods"} <= set(report["features"])
        # The tax is known, so it has readings. Whether they agree is up to the host's other guests.
        assert {each["reason"] for each in report.get("problems") or ()} <= {"NoisyCalibration"}


def test_a_selected_pods_functions_are_named_from_its_own_image(shop, recent):
    assert not Path("/usr/bin/app").exists()
    for selected in shop.pods("checkout"):
        own = of_pod(name_of(selected), recent)
        assert {"main", "handle_checkout", "sign_payment"} <= functions(own)
        frames = [frame for stack in own for frame in stack.frames]
        assert {frame.binary for frame in frames if frame.name == "main"} == {"/usr/bin/app"}

    folders = [release.profiles_folder(node) / "checkout" for node in shop.cluster.nodes]
    report = fleetprof("report", "--format=top", "--allow-lossy", *folders)
    assert "price_basket" in report.stdout, report.stderr


def test_the_unselected_neighbour_has_no_samples(shop):
    neighbours = [name_of(each) for each in shop.pods("search")]
    assert "rank_results" in functions(shop.wait_for_samples("everything", *neighbours))
    shop.samples_from_now("checkout")
    samples = shop.samples("checkout")
    assert not {*neighbours, None} & set(by(pod_name, samples))


def test_samples_say_which_pod_image_workload_and_revision_they_are_of(shop, recent):
    for selected in shop.pods("checkout"):
        [labels] = {stack.pod for stack in of_pod(name_of(selected), recent)}
        assert labels._asdict() == {
            "namespace": "shop",
            "namespace_uid": shop.get("namespace", "shop")["metadata"]["uid"],
            "name": name_of(selected),
            "container": "server",
            "image": selected["spec"]["containers"][0]["image"],
            "workload_kind": "Deployment",
            "workload": "checkout",
            "revision": selected["metadata"]["labels"]["pod-template-hash"],
        }
        assert labels.image in APP_IMAGES


def test_each_node_reports_only_its_own_pods_and_processes(shop):
    shop.samples_from_now("everything")
    everyone = shop.pods("checkout") + shop.pods("search") + own_pods(shop.cluster, "agent")
    for node in NODES:
        assert {profile.node for profile in shop.profiles("everything", node)} == {node}
        samples = shop.samples("everything", node)
        elsewhere = {name_of(each) for each in everyone if each["spec"]["nodeName"] != node}
        assert len(elsewhere) == 3
        assert not elsewhere & set(by(pod_name, samples))
        # The other node's workloads would be here without a pod's name.
        assert not [stack for stack in samples if stack.process == "app" and not stack.pod]
        # The control plane is busy on the same kernel, outside both nodes.
        processes = {stack.process for stack in samples}
        assert "kubelet" in processes
        assert not processes & {"kube-apiserver", "etcd", "kubectl", "helm"}


def test_a_process_is_known_by_the_pid_that_its_node_sees(shop, recent):
    for selected in shop.pods("checkout"):
        status = process_status(container_pid(shop.cluster, selected))
        *_, on_machine, on_node, in_pod = status["NSpid"]
        assert in_pod == "1"
        assert on_machine != on_node
        assert {stack.pid for stack in of_pod(name_of(selected), recent)} == {int(on_node)}


def test_a_new_pod_in_an_excluded_namespace_has_no_samples_under_all(shop):
    secrets = [
        pod("unsealer", "vault", namespace=space, node=node)
        for space, node in zip(("vault", "private"), NODES, strict=True)
    ]
    # The same program, started at the same time in a namespace that nobody has excluded.
    control = pod("control", "migrate", namespace="fresh")
    shop.apply(namespace("fresh"))
    shop.wait_for_account("fresh")
    shop.apply(*secrets, control)
    try:
        for space in ("vault", "private"):
            shop.kubectl("wait", "--for=condition=Ready", "pod/unsealer", f"--namespace={space}")
        assert "migrate_schema" in functions(shop.wait_for_samples("everything", "control"))
        shop.samples_from_now("everything")
    finally:
        shop.delete(*secrets, control)
    samples = shop.samples("everything")
    assert "unseal_secret" not in functions(samples)
    assert not {"vault", "private"} & {stack.pod.namespace for stack in samples if stack.pod}
    assert not [stack for stack in samples if stack.process == "app" and not stack.pod]


def test_the_agent_holds_only_the_charts_capabilities_and_the_operator_none(shop):
    wanted = yaml.safe_load((release.CHART / "values.yaml").read_text())["agent"]["capabilities"]
    for kind, user, names in (("agent", "0", wanted), ("operator", "65532", [])):
        for each in own_pods(shop.cluster, kind):
            pid = container_pid(shop.cluster, each)
            status = process_status(pid)
            assert int(status["CapBnd"][0], 16) == sum(1 << CAPABILITIES[name] for name in names)
            # Only Debian's kernels have a level at which CAP_PERFMON is not enough.
            is_needed = int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 2
            holds = int(status["CapPrm"][0], 16) >> CAPABILITIES["SYS_ADMIN"] & 1
            assert holds == (kind == "agent" and is_needed)
            assert (set(status["Uid"]), status["Seccomp"]) == ({user}, ["2"])
            with pytest.raises(OSError, match="Read-only"):
                Path(f"/proc/{pid}/root/opt/written").touch()
            assert each["status"]["containerStatuses"][0]["restartCount"] == 0


def test_the_image_has_bytecode_and_neither_tools_nor_this_machines_settings(shop):
    root = Path(f"/proc/{container_pid(shop.cluster, own_pods(shop.cluster, 'operator')[0])}/root")
    [packages] = root.glob("opt/fleetprof/lib/python3*/site-packages")
    installed = {path.name.partition("-")[0] for path in packages.glob("*.dist-info")}
    assert {"fleetprof", "kopf"} <= installed
    assert not installed & {"pip", "setuptools", "pytest", "mypy", "ruff"}
    sources = list(packages.glob("fleetprof*/**/*.py"))
    assert sources
    assert all(any(each.parent.glob(f"__pycache__/{each.stem}.*.pyc")) for each in sources)
    for lent in ("etc/pip.conf", "etc/pip.crt", "etc/apt/apt.conf.d/99host"):
        assert not (root / lent).exists() or (root / lent).read_bytes() == b""


def test_cluster_up_leaves_a_running_release_as_it_is_and_its_scripts_work(shop):
    folder, before = shop.cluster.folder, shop.own_pod_names()
    up = [sys.executable, "-m", "tools.localcluster", f"--folder={folder}", "up"]
    assert "node-1 and node-2" in host.run(up, cwd=host.CHECKOUT, timeout_s=600).stdout
    assert shop.own_pod_names() == before
    assert (
        "vault" in host.run([folder / "helm", "get", "values", "fleetprof", "-nfleetprof"]).stdout
    )
    assert "checkout" in host.run([folder / "run", "fleetprof", "status"], check=False).stdout
    example = ["apply", "--dry-run=server", "--validate=strict", "-f", "examples/shop/"]
    assert (
        "podprofilingpolicy" in host.run([folder / "kubectl", *example], cwd=host.CHECKOUT).stdout
    )
    refused = host.run([*up, "--cgroup-root=/other"], cwd=host.CHECKOUT, check=False)
    assert "make cluster-down" in refused.stderr
