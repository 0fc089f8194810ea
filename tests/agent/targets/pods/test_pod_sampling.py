"""The real engine and API server, with cgroups of a kubelet's shape under the test's own root."""

import secrets

import pytest

from fleetprof.profiles.labels import Pod
from fleetprof.profiles.model import FrameKind
from fleetprof_agent.targets.pods import feed, names
from fleetprof_agent.targets.pods.selection import Scope
from tests.support.engine import LiveEngine, by_pid, counts_of, spec, tally
from tests.support.sleepers import blocked_ns, hang, hung_program, off_cpu_spec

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


def run(node, workloads, namespace, name, containers=("main",), **metadata):
    """The pod, and a process for each container."""
    pod = node.create(namespace, name, containers, **metadata)
    processes = [workloads.start(pod.cgroup_of(each), "bursts") for each in containers]
    node.report_running(pod)
    return pod, *processes


def pids(engine, policy):
    return set(by_pid(engine.counts(policy)))


def pods_of(engine, policy, process):
    return {
        pod
        for pid, pod in tally(engine.counts(policy), lambda s: (s.pid, s.pod))
        if pid == process.pid
    }


def wait_until_sampled(engine, policy, *processes):
    engine.wait(
        lambda: {each.pid for each in processes} <= pids(engine, policy), f"samples in {policy}"
    )


def reasons(engine, policy):
    return [notice.reason for notice in engine.report(policy).notices]


def labels(node, namespace, *rest):
    return Pod(namespace, *rest)._replace(namespace_uid=node.namespace_uid(namespace))


def test_each_policy_gets_its_own_pods_and_every_sample_says_whose_it_is(node, workloads):
    shop, server, proxy = run(
        node, workloads, "shop", "checkout-5d8f-x", ("server", "proxy"), **OWNED
    )
    other, neighbour = run(node, workloads, "bank", "ledger", labels={"app": "checkout"})
    host = workloads.start("system.slice", "bursts")
    monitor = workloads.start(f"{shop.cgroup}/crio-conmon-{shop.ids['server']}", "bursts")
    # A cluster inside a container, with a cgroup named like the other pod's.
    inner = workloads.start(f"{shop.cgroup_of('server')}/{other.cgroup_of('main')}", "bursts")
    in_shop = {server.pid, proxy.pid, inner.pid}
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.scopes = {
            "selected": Scope(selected_namespaces=frozenset({"bank"})),
            "tenant": Scope("shop"),
        }
        engine.apply(
            everything=spec(all=True),
            labels=spec(pods={"selector": CHECKOUT}),
            shop=spec(pods={"namespaces": ["shop"]}),
            server=spec(pods={"containers": ["server", "sever"]}),
            selected=spec(pods={"namespaceSelector": CHECKOUT}),
            nobody=spec(pods={"namespaceSelector": CHECKOUT}),
            tenant=spec(pods={"all": True}, cgroups=[workloads.root], pids=[host.pid]),
        )
        wait_until_sampled(engine, "everything", server, proxy, neighbour, host, monitor, inner)
        engine.wait(lambda: pids(engine, "labels") >= {*in_shop, monitor.pid, neighbour.pid})
        reports = engine.stop()

    assert pids(engine, "labels") == {*in_shop, monitor.pid, neighbour.pid}
    assert pids(engine, "shop") == {*in_shop, monitor.pid}
    assert pids(engine, "server") == {server.pid, inner.pid}
    assert pids(engine, "selected") == {neighbour.pid}
    assert pids(engine, "shop/tenant") == in_shop
    counts = {name: report.targets for name, report in reports.items()}
    assert counts == dict.fromkeys(counts, 1) | {"labels": 2, "nobody": 0}
    assert reports["server"].notices[0].message == "In none of the selected pods: container sever."

    named = labels(
        node, "shop", "checkout-5d8f-x", "server", "server:1", "Deployment", "checkout", "5d8f"
    )
    for policy in ("everything", "server", "shop/tenant"):
        assert pods_of(engine, policy, server) == pods_of(engine, policy, inner) == {named}
    assert pods_of(engine, "everything", neighbour) == {
        labels(node, "bank", "ledger", "main", "main:1")
    }
    assert pods_of(engine, "everything", monitor) == {named._replace(container="", image="")}
    assert pods_of(engine, "everything", host) == {None}


def test_pods_are_followed_with_no_interval_ending_and_named_after_they_have_gone(node, workloads):
    workloads.cgroup("kubepods/burstable")
    rarely = {"interval": "5m"}
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.apply(
            whole=spec(pods={"selector": CHECKOUT}, collection=rarely),
            main=spec(pods={"selector": CHECKOUT, "containers": ["main"]}, collection=rarely),
        )

        def wait_for_targets(whole, main):
            engine.wait(
                lambda: [engine.report(p).targets for p in ("whole", "main")] == [whole, main]
            )

        engine.wait(lambda: engine.report("whole").state == "NoTargets")
        pod = node.create("shop", "brief", labels={"app": "checkout"})
        workloads.cgroup(pod.cgroup_of("main"))
        wait_for_targets(1, 0)
        first = workloads.start(pod.cgroup_of("main"), "split", 0, 0.1)
        first.finish()
        node.report_running(pod)
        wait_for_targets(1, 1)

        workloads.tree.dissolve(workloads.path(pod.cgroup_of("main")))
        wait_for_targets(1, 0)
        pod.ids["main"] = secrets.token_hex(32)
        workloads.cgroup(pod.cgroup_of("main"))
        node.report_running(pod)
        wait_for_targets(1, 1)
        restarted = workloads.start(pod.cgroup_of("main"), "split", 0, 0.1)
        restarted.finish()

        node.change(pod, labels={"app": "other"})
        wait_for_targets(0, 0)
        workloads.start(pod.cgroup_of("main"), "split", 0, 0.1).finish()
        node.change(pod, labels={"app": "checkout"})
        wait_for_targets(1, 1)
        node.delete(pod)
        wait_for_targets(0, 0)
        workloads.tree.dissolve(workloads.path(pod.cgroup))

    assert pids(engine, "whole") == {first.pid, restarted.pid}
    assert pids(engine, "main") == {restarted.pid}
    assert {stack.pod for stack in engine.counts("whole")} == {
        labels(node, "shop", "brief", "main", "main:1")
    }


def test_a_profile_waits_for_a_status_that_comes_after_the_samples(node, workloads, monkeypatch):
    monkeypatch.setattr(names, "STATUS_WAIT_S", 100)
    workloads.cgroup("kubepods/burstable")
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.apply(p=spec(all=True))
        pod = node.create("shop", "late")
        process = workloads.start(pod.cgroup_of("main"), "bursts")
        engine.wait(lambda: sum(cpu.recorded for cpu in engine.report("p").measurement.cpus))
        node.report_running(pod)
        wait_until_sampled(engine, "p", process)
    assert {stack.pod for stack in engine.counts("p")} == {
        labels(node, "shop", "late", "main", "main:1")
    }


def test_no_policy_gets_one_sample_of_an_excluded_or_unidentified_pod(node, workloads):
    _, allowed = run(node, workloads, "shop", "open")
    old, secret = run(node, workloads, "vault", "old")
    host = workloads.start("system.slice", "bursts")
    witness = spec(all=True, hz=97)
    with (
        LiveEngine(
            workloads.root, pod_feed=node.feed(), excluded_namespaces=frozenset({"vault"})
        ) as engine,
        LiveEngine(workloads.root) as unconfined,
    ):
        unconfined.apply(witness=witness)
        engine.scopes = {"tenant": Scope("vault")}
        engine.apply(
            everything=spec(all=True),
            cgroups=spec(cgroups=[workloads.path("kubepods"), workloads.path(old.cgroup)]),
            pids=spec(pids=[allowed.pid, secret.pid]),
            pods=spec(pods={"all": True}),
            tenant=spec(pods={"namespaces": ["vault"]}),
            own=spec(all=True, exclude={"namespaces": ["shop"]}),
        )
        wait_until_sampled(engine, "everything", allowed, host)
        _, new_secret = run(node, workloads, "vault", "new")
        unknown = workloads.start(f"kubepods/besteffort/pod{secrets.token_hex(16)}/x", "bursts")
        _, new_allowed = run(node, workloads, "shop", "new")
        wait_until_sampled(unconfined, "witness", secret, new_secret, unknown)
        for policy in ("everything", "cgroups", "pods"):
            wait_until_sampled(engine, policy, new_allowed)
        reports = engine.stop()

    assert pids(engine, "everything") == {allowed.pid, new_allowed.pid, host.pid}
    assert pids(engine, "cgroups") == pids(engine, "pods") == {allowed.pid, new_allowed.pid}
    assert pids(engine, "pids") == {allowed.pid}
    assert pids(engine, "own") == {host.pid}
    assert reports["pids"].notices[0].message == f"Excluded: PID {secret.pid}."
    assert reports["tenant"].state == "NoTargets"
    assert reports["tenant"].notices[0].message == "Excluded: namespace vault."


def test_with_the_api_away_no_more_is_sampled_than_is_known(node, workloads, monkeypatch):
    monkeypatch.setattr(feed, "_LONGEST_BACKOFF_S", 0.25)
    _, known = run(node, workloads, "shop", "known")
    host = workloads.start("system.slice", "bursts")
    node.relay.cut()
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.apply(
            pods=spec(pods={"all": True}),
            rest=spec(all=True, exclude={"namespaces": ["vault"]}),
        )
        wait_until_sampled(engine, "rest", host)
        assert pids(engine, "rest") == {host.pid}
        assert (engine.report("pods").state, reasons(engine, "pods")) == (
            "Failed",
            ["PodsNotFollowed"],
        )

        node.relay.refusing = False
        wait_until_sampled(engine, "pods", known)
        node.relay.cut()
        engine.wait(lambda: "PodsNotFollowed" in reasons(engine, "pods"))
        assert "PodsNotFollowed" in [each.reason for each in engine.snapshot.report.host.problems]
        _, newcomer = run(node, workloads, "shop", "newcomer")
        engine.wait_for_samples("pods", 100)
        assert engine.report("pods").state == "Profiling"
        assert newcomer.pid not in pids(engine, "rest") | pids(engine, "pods")

        node.relay.refusing = False
        wait_until_sampled(engine, "rest", newcomer)
        assert "PodsNotFollowed" not in reasons(engine, "pods")


def test_a_tenant_gets_no_kernel_frame_and_hears_of_no_other_process(node, workloads):
    pod = node.create("shop", "caller")
    process = workloads.hold(pod.cgroup_of("main"), "dd", "if=/dev/zero", "of=/dev/null").go()
    node.report_running(pod)

    def keep_and_fail(name, interval):
        engine.keep(name, interval)
        raise OSError(f"no room for {name}")

    with LiveEngine(workloads.root, keep_and_fail, pod_feed=node.feed()) as engine:
        engine.scopes = {"tenant": Scope("shop"), "outside": Scope("shop")}
        both = spec(pods={"all": True}, kernel=True)
        engine.apply(cluster=both, tenant=both, outside=spec(all=True))
        wait_until_sampled(engine, "shop/tenant", process)
        engine.wait(lambda: "ProfileNotWritten" in reasons(engine, "cluster"))
        reports = engine.stop()

    def kinds(policy):
        return {frame.kind for stack in engine.counts(policy) for frame in stack.frames}

    assert FrameKind.KERNEL in kinds("cluster") - kinds("shop/tenant")
    assert not any("no room" in notice.message for notice in reports["tenant"].notices)
    assert reports["outside"].notices[0].reason == "OutsideNamespace"
    assert not engine.counts("shop/outside")


def test_a_hung_pod_shows_once_it_is_a_target_and_never_if_it_is_excluded(node, workloads):
    pods = [node.create(each, "stuck") for each in ("shop", "vault")]
    shop, _ = (hang(workloads, p.cgroup_of("main"), 3, hung_program(), "deadlock") for p in pods)
    for pod in pods:
        node.report_running(pod)
    options = {"pod_feed": node.feed(), "excluded_namespaces": frozenset({"vault"})}
    with LiveEngine(workloads.root, **options) as engine:
        engine.apply(
            everything=off_cpu_spec(all=True), labelled=off_cpu_spec(pods={"selector": CHECKOUT})
        )
        engine.wait(lambda: blocked_ns(engine.blocks["everything"], "left_first"))
        for pod in pods:
            node.change(pod, labels={"app": "checkout"})
        engine.wait(lambda: blocked_ns(engine.blocks["labelled"], "left_first"))

    profiles = [engine.blocks["labelled"], engine.blocks["everything"]]
    for profile in profiles:
        found = {(each.pid, each.pod.name, each.pod.container) for each in counts_of(profile)}
        assert found == {(shop.pid, "stuck", "main")}
    assert blocked_ns(profiles[0], "left_first") < blocked_ns(profiles[1], "left_first")
