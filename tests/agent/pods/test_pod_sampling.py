"""The real engine and API server, with cgroups of a kubelet's shape under the test's own root."""

import secrets

import pytest

from fleetprof.profiles.model import FrameKind, Pod
from fleetprof_agent.targets.pods import feed, names
from fleetprof_agent.targets.pods.selection import Scope
from tests.support.rig import Rig, by_pid, spec, tally

pytestmark = [pytest.mark.bpf, pytest.mark.shares]

CHECKOUT = {"matchLabels": {"app": "checkout"}}
OWNED = {
    "labels": {"app": "checkout", "pod-template-hash": "5d8f"},
    "ownerReferences": [
        {
            "apiVersion": "apps/v1",
            "kind": "ReplicaSet",
            "name": "checkout-5d8f",
            "uid": "1",
            "controller": True,
        }
    ],
}


def run(node, yard, namespace, name, containers=("main",), **metadata):
    """The pod, and a process for each container."""
    pod = node.create(namespace, name, containers, **metadata)
    processes = [yard.start(pod.cgroup_of(each), "bursts") for each in containers]
    node.report_running(pod)
    return pod, *processes


def pids(rig, policy):
    return set(by_pid(rig.counts(policy)))


def pods_of(rig, policy, process):
    return {
        pod
        for pid, pod in tally(rig.counts(policy), lambda s: (s.pid, s.pod))
        if pid == process.pid
    }


def wait_until_sampled(rig, policy, *processes):
    rig.wait(lambda: {each.pid for each in processes} <= pids(rig, policy), f"samples in {policy}")


def reasons(rig, policy):
    return [notice.reason for notice in rig.report(policy).notices]


def labels(node, namespace, *rest):
    return Pod(namespace, *rest)._replace(namespace_uid=node.namespace_uid(namespace))


def test_each_policy_gets_its_own_pods_and_every_sample_says_whose_it_is(node, yard):
    shop, server, proxy = run(node, yard, "shop", "checkout-5d8f-x", ("server", "proxy"), **OWNED)
    other, neighbour = run(node, yard, "bank", "ledger", labels={"app": "checkout"})
    host = yard.start("system.slice", "bursts")
    monitor = yard.start(f"{shop.cgroup}/crio-conmon-{shop.ids['server']}", "bursts")
    # A cluster inside a container, with a cgroup named like the other pod's.
    inner = yard.start(f"{shop.cgroup_of('server')}/{other.cgroup_of('main')}", "bursts")
    in_shop = {server.pid, proxy.pid, inner.pid}
    with Rig(yard.root, pod_feed=node.feed()) as rig:
        rig.scopes = {
            "selected": Scope(selected_namespaces=frozenset({"bank"})),
            "tenant": Scope("shop"),
        }
        rig.apply(
            everything=spec(all=True),
            labels=spec(pods={"selector": CHECKOUT}),
            shop=spec(pods={"namespaces": ["shop"]}),
            server=spec(pods={"containers": ["server", "sever"]}),
            selected=spec(pods={"namespaceSelector": CHECKOUT}),
            nobody=spec(pods={"namespaceSelector": CHECKOUT}),
            tenant=spec(pods={"all": True}, cgroups=[yard.root], pids=[host.pid]),
        )
        wait_until_sampled(rig, "everything", server, proxy, neighbour, host, monitor, inner)
        rig.wait(lambda: pids(rig, "labels") >= {*in_shop, monitor.pid, neighbour.pid})
        reports = rig.stop()

    assert pids(rig, "labels") == {*in_shop, monitor.pid, neighbour.pid}
    assert pids(rig, "shop") == {*in_shop, monitor.pid}
    assert pids(rig, "server") == {server.pid, inner.pid}
    assert pids(rig, "selected") == {neighbour.pid}
    assert pids(rig, "shop/tenant") == in_shop
    counts = {name: report.targets for name, report in reports.items()}
    assert counts == dict.fromkeys(counts, 1) | {"labels": 2, "nobody": 0}
    assert reports["server"].notices[0].message == "In none of the selected pods: container sever."

    named = labels(
        node, "shop", "checkout-5d8f-x", "server", "server:1", "Deployment", "checkout", "5d8f"
    )
    for policy in ("everything", "server", "shop/tenant"):
        assert pods_of(rig, policy, server) == pods_of(rig, policy, inner) == {named}
    assert pods_of(rig, "everything", neighbour) == {
        labels(node, "bank", "ledger", "main", "main:1")
    }
    assert pods_of(rig, "everything", monitor) == {named._replace(container="", image="")}
    assert pods_of(rig, "everything", host) == {None}


def test_pods_are_followed_with_no_interval_ending_and_named_after_they_have_gone(node, yard):
    yard.cgroup("kubepods/burstable")
    rarely = {"interval": "5m"}
    with Rig(yard.root, pod_feed=node.feed()) as rig:
        rig.apply(
            whole=spec(pods={"selector": CHECKOUT}, collection=rarely),
            main=spec(pods={"selector": CHECKOUT, "containers": ["main"]}, collection=rarely),
        )

        def wait_for_targets(whole, main):
            rig.wait(lambda: [rig.report(p).targets for p in ("whole", "main")] == [whole, main])

        rig.wait(lambda: rig.report("whole").state == "NoTargets")
        pod = node.create("shop", "brief", labels={"app": "checkout"})
        yard.cgroup(pod.cgroup_of("main"))
        wait_for_targets(1, 0)
        first = yard.start(pod.cgroup_of("main"), "split", 0, 0.1)
        first.finish()
        node.report_running(pod)
        wait_for_targets(1, 1)

        yard.tree.dissolve(yard.path(pod.cgroup_of("main")))
        wait_for_targets(1, 0)
        pod.ids["main"] = secrets.token_hex(32)
        yard.cgroup(pod.cgroup_of("main"))
        node.report_running(pod)
        wait_for_targets(1, 1)
        restarted = yard.start(pod.cgroup_of("main"), "split", 0, 0.1)
        restarted.finish()

        node.change(pod, labels={"app": "other"})
        wait_for_targets(0, 0)
        yard.start(pod.cgroup_of("main"), "split", 0, 0.1).finish()
        node.change(pod, labels={"app": "checkout"})
        wait_for_targets(1, 1)
        node.delete(pod)
        wait_for_targets(0, 0)
        yard.tree.dissolve(yard.path(pod.cgroup))

    assert pids(rig, "whole") == {first.pid, restarted.pid}
    assert pids(rig, "main") == {restarted.pid}
    assert {stack.pod for stack in rig.counts("whole")} == {
        labels(node, "shop", "brief", "main", "main:1")
    }


def test_a_profile_waits_for_a_status_that_comes_after_the_samples(node, yard, monkeypatch):
    monkeypatch.setattr(names, "STATUS_WAIT_S", 100)
    yard.cgroup("kubepods/burstable")
    with Rig(yard.root, pod_feed=node.feed()) as rig:
        rig.apply(p=spec(all=True))
        pod = node.create("shop", "late")
        process = yard.start(pod.cgroup_of("main"), "bursts")
        rig.wait(lambda: sum(cpu.recorded for cpu in rig.report("p").measurement.cpus))
        node.report_running(pod)
        wait_until_sampled(rig, "p", process)
    assert {stack.pod for stack in rig.counts("p")} == {
        labels(node, "shop", "late", "main", "main:1")
    }


def test_no_policy_gets_one_sample_of_an_excluded_or_unidentified_pod(node, yard):
    _, allowed = run(node, yard, "shop", "open")
    old, secret = run(node, yard, "vault", "old")
    host = yard.start("system.slice", "bursts")
    witness = spec(all=True, hz=97)
    with (
        Rig(yard.root, pod_feed=node.feed(), excluded_namespaces=frozenset({"vault"})) as rig,
        Rig(yard.root) as unconfined,
    ):
        unconfined.apply(witness=witness)
        rig.scopes = {"tenant": Scope("vault")}
        rig.apply(
            everything=spec(all=True),
            cgroups=spec(cgroups=[yard.path("kubepods"), yard.path(old.cgroup)]),
            pids=spec(pids=[allowed.pid, secret.pid]),
            pods=spec(pods={"all": True}),
            tenant=spec(pods={"namespaces": ["vault"]}),
            own=spec(all=True, exclude={"namespaces": ["shop"]}),
        )
        wait_until_sampled(rig, "everything", allowed, host)
        _, new_secret = run(node, yard, "vault", "new")
        unknown = yard.start(f"kubepods/besteffort/pod{secrets.token_hex(16)}/x", "bursts")
        _, new_allowed = run(node, yard, "shop", "new")
        wait_until_sampled(unconfined, "witness", secret, new_secret, unknown)
        for policy in ("everything", "cgroups", "pods"):
            wait_until_sampled(rig, policy, new_allowed)
        reports = rig.stop()

    assert pids(rig, "everything") == {allowed.pid, new_allowed.pid, host.pid}
    assert pids(rig, "cgroups") == pids(rig, "pods") == {allowed.pid, new_allowed.pid}
    assert pids(rig, "pids") == {allowed.pid}
    assert pids(rig, "own") == {host.pid}
    assert reports["pids"].notices[0].message == f"Excluded: PID {secret.pid}."
    assert reports["tenant"].state == "NoTargets"
    assert reports["tenant"].notices[0].message == "Excluded: namespace vault."


def test_with_the_api_away_no_more_is_sampled_than_is_known(node, yard, monkeypatch):
    monkeypatch.setattr(feed, "_LONGEST_BACKOFF_S", 0.25)
    _, known = run(node, yard, "shop", "known")
    host = yard.start("system.slice", "bursts")
    node.relay.cut()
    with Rig(yard.root, pod_feed=node.feed()) as rig:
        rig.apply(
            pods=spec(pods={"all": True}),
            rest=spec(all=True, exclude={"namespaces": ["vault"]}),
        )
        wait_until_sampled(rig, "rest", host)
        assert pids(rig, "rest") == {host.pid}
        assert (rig.report("pods").state, reasons(rig, "pods")) == ("Failed", ["PodsNotFollowed"])

        node.relay.refusing = False
        wait_until_sampled(rig, "pods", known)
        node.relay.cut()
        rig.wait(lambda: "PodsNotFollowed" in reasons(rig, "pods"))
        assert "PodsNotFollowed" in [each.reason for each in rig.snapshot.report.host.problems]
        _, newcomer = run(node, yard, "shop", "newcomer")
        rig.wait_for_samples("pods", 100)
        assert rig.report("pods").state == "Profiling"
        assert newcomer.pid not in pids(rig, "rest") | pids(rig, "pods")

        node.relay.refusing = False
        wait_until_sampled(rig, "rest", newcomer)
        assert "PodsNotFollowed" not in reasons(rig, "pods")


def test_a_tenant_gets_no_kernel_frame_and_hears_of_no_other_process(node, yard):
    pod = node.create("shop", "caller")
    process = yard.hold(pod.cgroup_of("main"), "dd", "if=/dev/zero", "of=/dev/null").go()
    node.report_running(pod)

    def keep_and_fail(name, interval):
        rig.keep(name, interval)
        raise OSError(f"no room for {name}")

    with Rig(yard.root, keep_and_fail, pod_feed=node.feed()) as rig:
        rig.scopes = {"tenant": Scope("shop"), "outside": Scope("shop")}
        both = spec(pods={"all": True}, kernel=True)
        rig.apply(cluster=both, tenant=both, outside=spec(all=True))
        wait_until_sampled(rig, "shop/tenant", process)
        rig.wait(lambda: "ProfileNotWritten" in reasons(rig, "cluster"))
        reports = rig.stop()

    def kinds(policy):
        return {frame.kind for stack in rig.counts(policy) for frame in stack.frames}

    assert FrameKind.KERNEL in kinds("cluster") - kinds("shop/tenant")
    assert not any("no room" in notice.message for notice in reports["tenant"].notices)
    assert reports["outside"].notices[0].reason == "OutsideNamespace"
    assert not rig.counts("shop/outside")
