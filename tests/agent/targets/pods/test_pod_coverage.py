"""Whose loss it is, by the real engine and API server."""

import asyncio
from datetime import UTC, datetime

import pytest

from fleetprof_agent.control.coverage import CoverageObserver
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.queries import Queries
from tests.support.engine import LiveEngine, spec
from tests.support.store import ask, fetch_of
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
NAMESPACES = ("", "shop", "bank", "batch", "empty")
SPECS = {
    "everyone": spec(pods={"all": True}),
    "shop": spec(pods={"namespaces": ["shop"]}),
    "batch": spec(pods={"namespaces": ["batch"]}),
    "nobody": spec(pods={"namespaces": ["empty"]}),
}


class Agent:
    """The daemon's parts, joined as it joins them."""

    def __init__(self, node, workloads, folder):
        self.store = store = ProfileStore(folder / "profiles", "node", 64 << 20)
        self.observer = CoverageObserver(store)
        self.engine = LiveEngine(
            workloads.root, store.add, pod_feed=node.feed(), on_turn=self.observer.on_turn
        )
        inner, assign = self.engine._engine, self.engine._engine.assign
        inner.assign = lambda orders: (self.observer.assign(orders, None, False), assign(orders))
        self.engine._generations = iter(lambda: 1, None)

    def __enter__(self):
        self.engine.apply(**SPECS)
        self.engine.wait(
            lambda: all(self.engine.report(name).state != "Starting" for name in SPECS)
        )
        return self

    def __exit__(self, *_):
        self.engine.stop(1)
        asyncio.run(self.observer.close())

    def told_of(self, policy, reason):
        """The namespaces whose answer has that loss. The empty one is for the whole node."""

        def has_it(namespace):
            queries = Queries(self.store, self.engine._engine.flush, lambda *_: None)
            answer = asyncio.run(ask(queries, fetch_of(policy, confined_to=namespace)))
            return reason in [each[2] for each in answer.losses]

        return set(filter(has_it, NAMESPACES))


def run(node, workloads, namespace):
    pod = node.create(namespace, "app")
    workloads.hold(pod.cgroup_of("main"), "sleep", 1000).go()
    node.report_running(pod)


def test_a_stop_and_unknown_pods_are_a_loss_only_to_whoever_may_have_had_a_target(
    node, workloads, tmp_path
):
    for namespace in ("shop", "bank"):
        run(node, workloads, namespace)
    with Agent(node, workloads, tmp_path / "state"):
        pass
    job, now = node.create("batch", "job"), f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    done = {"name": "main", "state": {"terminated": {"exitCode": 0, "finishedAt": now}}}
    status = {"phase": "Succeeded", "containerStatuses": [done]}
    node._call("PATCH", f"{job.url}/status", {"status": status})

    with Agent(node, workloads, tmp_path / "state") as agent:
        assert {policy: agent.told_of(policy, "AgentStopped") for policy in SPECS} == {
            "everyone": {"", "shop", "bank", "batch"},
            "shop": {"", "shop"},
            "batch": {"", "batch"},
            "nobody": set(),
        }
        node.relay.cut()
        agent.engine.wait(lambda: "PodsNotFollowed" in agent.engine.notices("nobody"))
        assert agent.told_of("nobody", "PodsUnknown") == set()
        run(node, workloads, "empty")
        wait_for(lambda: agent.told_of("nobody", "PodsUnknown") == {"", "empty"})
