"""The real engine and API server: which namespace a sample is of, and whose a drop may be."""

import pytest

from fleetprof.api import pod_digest
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.store.filtering import QueryFilter
from fleetprof_agent.store.jobs import Query
from fleetprof_agent.targets.pods import feed
from fleetprof_agent.targets.pods.record import GONE
from tests.agent.targets.pods.test_pod_sampling import pods_of, run, wait_until_sampled
from tests.support.engine import LiveEngine, spec
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


def narrowed(engine, policy, **asked):
    narrowing = QueryFilter(Query(policy, ProfileKind.ON_CPU, (0, 1), **asked), 0)
    return [narrowing.apply(each) for each in engine.profiles[policy].intervals], narrowing.doubts


def test_a_pod_that_outlives_its_namespace_is_never_its_successor_s(node, workloads):
    _, first = run(node, workloads, "reused", "first")
    old_uid = node.namespace_uid("reused")
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.apply(p=spec(all=True))
        wait_until_sampled(engine, "p", first)
        node.remove_namespace("reused")
        _, second = run(node, workloads, "reused", "second")
        wait_until_sampled(engine, "p", second)
    new_uid = node.namespace_uid("reused")
    assert {pod.namespace_uid for pod in pods_of(engine, "p", first)} == {old_uid} != {new_uid}
    assert {pod.namespace_uid for pod in pods_of(engine, "p", second)} == {new_uid}

    restarted = node.feed()
    restarted.start(lambda: None)
    try:
        records = wait_for(lambda: restarted.pods.by_uid).values()
    finally:
        restarted.stop()
    assert {each.name: each.namespace_uid for each in records} == {"first": GONE, "second": new_uid}


def test_samples_taken_while_the_api_was_away_go_to_their_namespace(node, workloads, monkeypatch):
    monkeypatch.setattr(feed, "_LONGEST_BACKOFF_S", 0.25)
    _, process = run(node, workloads, "shop", "early")
    node.relay.cut()
    with LiveEngine(workloads.root, pod_feed=(pods := node.feed())) as engine:
        engine.apply(p=spec(all=True))
        wait_until_sampled(engine, "p", process)
        assert not engine.snapshot.report.HasField("pods")
        assert list(narrowed(engine, "p", namespace="shop")[1]) == ["Unidentified"]
        node.relay.refusing = False
        engine.wait(lambda: engine.snapshot.report.pods == pod_digest.row_of("shop", "early", ""))
    parts, doubts = narrowed(engine, "p", namespace="shop", known_pods=pods.recent.known())
    assert not doubts
    assert sum(each.counts.total() for each in parts) == engine.counts("p").total()


def test_a_policy_s_drops_reach_only_the_namespaces_that_it_targets(node, workloads):
    noisy = node.create("noisy", "many")
    run(node, workloads, "quiet", "beside")
    workloads.cgroup(noisy.cgroup_of("main"))
    node.report_running(noisy)
    small = {"maxStacks": 10, "autoGrow": False}
    with LiveEngine(workloads.root, pod_feed=node.feed()) as engine:
        engine.apply(
            one=spec(pods={"namespaces": ["noisy"]}, collection=small),
            every=spec(all=True, collection=small),
        )
        engine.wait(lambda: engine.report("one").targets)
        workloads.start(noisy.cgroup_of("main"), "many", 20, 0.5).finish()

    def told(policy):
        namespaces = ("noisy", "quiet", "empty")
        parts = {name: narrowed(engine, policy, confined_to=name)[0] for name in namespaces}
        return {name for name in namespaces if any(each.ledger.dropped for each in parts[name])}

    assert (told("one"), told("every")) == ({"noisy"}, {"noisy", "quiet"})
