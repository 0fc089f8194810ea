"""The shapes that kubelets and runtimes give their cgroups, as plain folders."""

import contextlib
import os
from types import SimpleNamespace

import pytest

from fleetprof.api.policy import parse_spec
from fleetprof.profiles.labels import Pod
from fleetprof_agent.system.cgroups import CgroupTree
from fleetprof_agent.targets import tracker
from fleetprof_agent.targets.pods import names
from fleetprof_agent.targets.pods.feed import Pods
from fleetprof_agent.targets.pods.recent import RecentPods
from fleetprof_agent.targets.pods.record import record_of
from fleetprof_agent.targets.pods.selection import CLUSTER
from fleetprof_agent.targets.resolver import Resolver
from fleetprof_agent.targets.tracker import Request, TargetTracker
from fleetprof_agent.targets.watch import Inotify

UID, OTHER_UID = "0b6c1f0e-52a7-4c0d-9d5e-7f3a1c2b4d6e", "99999999-52a7-4c0d-9d5e-7f3a1c2b4d6e"
UNIT = UID.replace("-", "_")
ID, OTHER_ID, HASH = "ab" * 32, "cd" * 32, "5e" * 16
EVERY_POD = {"pods": {"all": True}}
ALL_BUT_VAULT = {"all": True, "exclude": {"namespaces": ["vault"]}}
KIND = "kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-besteffort.slice"
LAYOUTS = {
    "cgroupfs, Guaranteed": (f"kubepods/pod{UID}", ID),
    "cgroupfs, Burstable": (f"kubepods/burstable/pod{UID}", ID),
    "cgroupfs, BestEffort, CRI-O": (f"kubepods/besteffort/pod{UID}", f"crio-{ID}"),
    "cgroupfs, kind": (f"kubelet/kubepods/burstable/pod{UID}", ID),
    "systemd, Guaranteed, k3s": (
        f"kubepods.slice/kubepods-pod{UNIT}.slice",
        f"cri-containerd-{ID}.scope",
    ),
    "systemd, Burstable, CRI-O": (
        f"kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UNIT}.slice",
        f"crio-{ID}.scope",
    ),
    "systemd, BestEffort, Docker": (
        f"kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod{UNIT}.slice",
        f"docker-{ID}.scope",
    ),
    "systemd, kind": (
        f"{KIND}/kubelet-kubepods-besteffort-pod{UNIT}.slice",
        f"cri-containerd-{ID}.scope",
    ),
}


def pod(uid=UID, container_id=ID, namespace="shop", **metadata):
    status = {"name": "main", "containerID": f"cri-o://{container_id}", "state": {"running": {}}}
    return {
        "metadata": {"uid": uid, "namespace": namespace, "name": "web", **metadata},
        "spec": {"containers": [{"name": "main", "image": "web:1"}]},
        "status": {"containerStatuses": [status] if container_id else []},
    }


class Node:
    def __init__(self, folder):
        self._folder, self._feed = folder, SimpleNamespace(pods=Pods(), recent=RecentPods())
        resolver = Resolver("/", speaks_for_node=True)
        resolver.tree = CgroupTree(folder)
        self.tracker = TargetTracker(resolver, self._feed, ())
        self.pod_of = self.tracker.pods.names.pod_of

    def cgroup(self, path):
        (self._folder / path).mkdir(parents=True, exist_ok=True)
        return os.stat(self._folder / path).st_ino

    def remove(self, path):
        (self._folder / path).rmdir()

    def has(self, *pods):
        self._feed.pods = Pods({each.uid: each for each in map(record_of, pods)}, were_listed=True)

    def find(self, target):
        return self.tracker.resolve_all(
            {"p": Request(parse_spec({"target": target}).target, {}, CLUSTER)}
        )["p"]


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(names, "STATUS_WAIT_S", 0)
    made = Node(tmp_path)
    with contextlib.closing(made.tracker):
        yield made


@pytest.mark.parametrize(("pod_path", "container"), LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_resolves(node, pod_path, container):
    container_id, pod_id = node.cgroup(f"{pod_path}/{container}"), node.cgroup(pod_path)
    for monitor in (f"crio-conmon-{ID}.scope", f"crio-conmon-{ID}"):
        node.cgroup(f"{pod_path}/{monitor}")
    node.has(pod())

    assert node.find(EVERY_POD).pods == {frozenset({pod_id})}
    assert node.find({"pods": {"containers": ["main"]}}).pods == {frozenset({container_id})}
    assert node.find(ALL_BUT_VAULT).released == {pod_id}
    assert node.pod_of(container_id) == Pod("shop", "web", "main", "web:1")
    assert node.pod_of(pod_id) == Pod("shop", "web")


def test_init_sidecar_ephemeral_and_earlier_containers_have_names(node):
    ids = {name: name[0].encode().hex() * 32 for name in ("init", "sidecar", "debug", "old")}
    written = pod()
    written["spec"]["initContainers"] = [{"name": "init"}, {"name": "sidecar"}]
    written["spec"]["ephemeralContainers"] = [{"name": "debug"}]
    *starters, debug, old = ({"name": n, "containerID": f"x://{each}"} for n, each in ids.items())
    written["status"] |= {"initContainerStatuses": starters, "ephemeralContainerStatuses": [debug]}
    written["status"]["containerStatuses"][0]["lastState"] = {"terminated": old}
    cgroups = [node.cgroup(f"kubepods/pod{UID}/{each}") for each in ids.values()]
    node.has(written)

    assert node.find({"pods": {"containers": ["sidecar"]}}).pods == {frozenset({cgroups[1]})}
    assert [node.pod_of(each).container for each in cgroups] == ["init", "sidecar", "debug", "main"]


def test_a_static_pod_is_found_by_its_mirror_but_not_by_a_forged_one(node):
    static, container = node.cgroup(f"kubepods/pod{HASH}"), node.cgroup(f"kubepods/pod{HASH}/{ID}")
    claim = {"annotations": {"kubernetes.io/config.mirror": HASH}}
    forged = pod(OTHER_UID, None, "intruder", **claim)
    node.has(forged)
    assert not node.find(EVERY_POD).pods
    assert not node.find(ALL_BUT_VAULT).released
    assert node.pod_of(container) == Pod(name=f"[pod {HASH}]", container=ID)

    node.has(forged, pod(namespace="kube-system", **claim))
    assert node.find({"pods": {"namespaces": ["kube-system"]}}).pods == {frozenset({static})}
    assert not node.find({"pods": {"namespaces": ["intruder"]}}).pods
    assert node.pod_of(container).namespace == "kube-system"


def test_a_cgroup_that_is_only_named_like_a_pod_is_not_taken_for_it(node):
    real, root = node.cgroup(f"kubelet/kubepods/pod{UID}"), node.cgroup("kubelet/kubepods")
    inside = f"kubelet/kubepods/pod{UID}/{ID}"
    for fake in (
        f"{inside}/kubepods",
        inside,
        "system.slice/docker.scope/kubepods",
        "system.slice",
    ):
        node.cgroup(f"{fake}/pod{OTHER_UID}/{OTHER_ID}")
    node.cgroup("kubepods/burstable")  # Left by an earlier configuration.
    node.has(pod(), pod(OTHER_UID, OTHER_ID))

    assert node.find(EVERY_POD).pods == {frozenset({real})}
    found = node.find(ALL_BUT_VAULT)
    assert (found.held, found.released) == ({root}, {real})


def test_exclusions_fail_closed_until_the_kubelets_root_appears(node):
    assert node.find(ALL_BUT_VAULT) is None
    node.has()
    assert node.find(EVERY_POD).count == 0
    assert node.find({"all": True}).everything
    assert node.find(ALL_BUT_VAULT).reason == "PodCgroupsNotFound"

    root = node.cgroup("kubelet.slice/kubelet-kubepods.slice")
    assert node.tracker.cgroups_changed()
    assert node.find(ALL_BUT_VAULT).held == {root}


def test_containers_outside_their_pods_cgroups_are_a_problem(node):
    """As where the kubelet has the systemd driver and containerd has not."""
    node.cgroup(f"kubepods.slice/kubepods-pod{UNIT}.slice")
    node.cgroup(f"system.slice/containerd.service/kubepods-pod{UNIT}.slice:cri-containerd:{ID}")
    node.has(pod())
    for target in (EVERY_POD, ALL_BUT_VAULT):
        assert node.find(target).reason == "PodCgroupsNotFound"


def test_a_pod_that_no_policy_selects_causes_no_turn(node):
    node.cgroup(f"kubepods/pod{UID}/{ID}")
    node.has(pod())
    node.find({"pods": {"namespaces": ["shop"]}})

    node.cgroup(f"kubepods/pod{OTHER_UID}/{OTHER_ID}")
    node.has(pod(labels={"noise": "1"}), pod(OTHER_UID, OTHER_ID, "bank"))
    assert not node.tracker.finds_a_change()
    node.has(pod(OTHER_UID, OTHER_ID, "bank"))
    assert node.tracker.finds_a_change()


def test_without_inotify_cgroups_are_read_afresh_and_a_notice_says_so(node, monkeypatch):
    monkeypatch.setattr(Inotify, "add", lambda *_: None)
    node.has(pod(container_id=None))
    node.cgroup("kubepods")
    assert [notice.reason for notice in node.find(EVERY_POD).notices] == ["NoInotify"]
    node.cgroup(f"kubepods/pod{UID}")
    assert node.find(EVERY_POD).count == 1


def test_the_names_of_pods_that_have_gone_are_bounded(node, tmp_path, monkeypatch):
    monkeypatch.setattr(names, "_MAX_GONE", 2)
    ids = []
    for number in range(5):
        ids.append(node.cgroup(f"kubepods/pod{number}"))
        node.has(pod(str(number), None))
        node.find(EVERY_POD)
        # Unlike the cgroup hierarchy, this file system would use a freed inode number again.
        (tmp_path / f"kubepods/pod{number}").rename(tmp_path / f"gone{number}")
        node.cgroup(f"kubepods/wake{number}")
    assert [bool(node.pod_of(each)) for each in ids] == [False, False, True, True, True]


def test_pods_without_an_api_server_are_a_clear_failure():
    with contextlib.closing(TargetTracker(Resolver("/", False), None, ())) as tracker:
        for target in (EVERY_POD, ALL_BUT_VAULT):
            request = Request(parse_spec({"target": target}).target, {}, CLUSTER)
            assert tracker.resolve_all({"p": request})["p"].reason == "NoKubernetesAPI"


@pytest.mark.parametrize(
    ("kind", "owner", "labels", "workload"),
    [
        ("ReplicaSet", "a-b-5d8f", {"pod-template-hash": "5d8f"}, ("Deployment", "a-b", "5d8f")),
        ("ReplicaSet", "a-b", {}, ("ReplicaSet", "a-b", "")),
        ("StatefulSet", "db", {"controller-revision-hash": "db-7"}, ("StatefulSet", "db", "db-7")),
        ("DaemonSet", "logs", {"controller-revision-hash": "6c"}, ("DaemonSet", "logs", "6c")),
        ("Job", "backup-29459520", {}, ("CronJob", "backup", "")),
        ("Job", "migrate-20260105", {}, ("Job", "migrate-20260105", "")),
        ("Node", "worker-1", {}, ("", "", "")),
    ],
)
def test_the_workload_is_told_from_the_pod_alone(kind, owner, labels, workload):
    owners = [{"kind": "Other", "name": "x"}, {"kind": kind, "name": owner, "controller": True}]
    assert record_of(pod(labels=labels, ownerReferences=owners)).workload == workload


def test_pods_are_matched_again_only_after_a_change(node, monkeypatch):
    asked = []
    monkeypatch.setattr(tracker, "matches", lambda *each: not asked.append(each))
    main = {"pods": {"containers": ["main"]}}
    container = f"kubepods/pod{UID}/{ID}"
    first = node.cgroup(container)
    node.has(pod())
    for _ in range(3):
        assert node.find(main).pods == {frozenset({first})}
    assert len(asked) == 1

    second = node.cgroup(f"kubepods/pod{OTHER_UID}/{OTHER_ID}")
    node.has(pod(), pod(OTHER_UID, OTHER_ID))
    for _ in range(3):
        assert node.find(main).pods == {frozenset({first}), frozenset({second})}
    node.remove(container)
    assert node.find(main).pods == {frozenset({second})}


def test_a_pod_with_too_many_labels_to_match_is_named_in_a_notice(node):
    node.cgroup(f"kubepods/pod{UID}/{ID}")
    node.has(pod(labels={f"key{number}": "x" for number in range(257)}))
    selector = {"selector": {"matchLabels": {"key0": "x"}}}
    [notice] = node.find({"pods": selector}).notices
    assert notice.message == "With too many labels for a selector to be tried: pod shop/web."
    assert not node.find({"pods": selector | {"namespaces": ["other"]}}).notices
