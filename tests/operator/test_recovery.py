"""The real operator and API server, through restarts and faults."""

import contextlib
import json
import threading
from datetime import UTC, datetime
from functools import partial

import pytest

from tests.support.faulty_api import FaultyApi
from tests.support.operator import Operator
from tests.support.policies import apply_policy, conditions, events, profiling_node, wait_for_status
from tests.support.scripted_agent import obedient
from tests.support.waiting import wait_for

SLOW = {"interval": "30s"}


@pytest.fixture
def api(empty, tmp_path):
    with FaultyApi(empty, tmp_path) as proxy:
        yield proxy


def sweep(operator, times):
    count = operator.metric("evaluation_seconds_count")
    wait_for(lambda: operator.metric("evaluation_seconds_count") >= count + times)


def test_a_restart_flaps_nothing_and_keeps_the_deadline(empty, connect):
    for name in ("cheap", "costly", "gone"):
        empty.add_node(name)
    apply_policy(empty, "p", duration="1h", collection=SLOW, nodeNames=["cheap", "costly"])
    apply_policy(empty, "doomed")
    with Operator(empty, "--heartbeat=2s") as operator:
        cheap = connect(operator, "cheap")
        costly = connect(operator, "costly", partial(obedient, tax=0.05))
        wait_for_status(empty, "p", Ready="True", OverBudget="True", SamplesDropped="False")
        wait_for(lambda: len(events(empty, "p")) == 3 and profiling_node(empty, "gone"))
        wait_for(lambda: (profiling_node(empty, "costly") or {}).get("status", {}).get("cpuTax"))

        costly.away = True
        operator.kill()
        empty.kubectl("delete", "pp/doomed", "node/gone")
        before, node_before = empty.get("pp", "p")["status"], empty.get("pn", "costly")
        told = len(cheap.assignments)
        operator.start()

        wait_for(lambda: len(cheap.assignments) > told and not profiling_node(empty, "gone"))
        sweep(operator, 3)
        assert empty.get("pp", "p")["status"] == before
        assert empty.get("pn", "costly") == node_before
        [assignment] = cheap.assignments[told:]
        [policy] = assignment.policies
        left = datetime.fromisoformat(before["expiresAt"]) - datetime.now(UTC)
        assert left.total_seconds() < policy.remaining_s < 3600

        costly.away = False
        after = wait_for_status(empty, "p", lambda s: s["measuredAt"] > before["measuredAt"])
        assert after["conditions"] == before["conditions"]
        assert after["expiresAt"] == before["expiresAt"]
        assert len(events(empty, "p")) == 3


def test_it_outlasts_a_restart_of_the_api_server(empty, connect):
    empty.add_node("n")
    apply_policy(empty, "old", collection=SLOW)
    with Operator(empty, "--resync=2s") as operator:
        agent = connect(operator, "n")
        wait_for_status(empty, "old", Ready="True", OverBudget="False")
        pid = operator.pid

        agent.script = partial(obedient, tax=0.05)
        empty.restart_api_server()
        wait_for_status(empty, "old", OverBudget="True")
        apply_policy(empty, "new")
        empty.kubectl("delete", "pp", "old")
        wait_for_status(empty, "new", Ready="True")
        wait_for(lambda: list(agent.policies) == ["new"])
        assert (operator.pid, operator.probe("/healthz")[0]) == (pid, 200)
        assert all(assignment.policies for assignment in agent.assignments)


def test_nothing_is_assigned_before_the_first_lists_are_complete(empty, api, connect):
    empty.add_node("n")
    apply_policy(empty, "p")
    api.lists_allowed.clear()
    operator = Operator(empty, kubeconfig=api.kubeconfig)
    starting = threading.Thread(target=operator.start)
    with contextlib.ExitStack() as stack:
        stack.push(operator)
        starting.start()
        stack.callback(starting.join)
        stack.callback(api.lists_allowed.set)
        agent = connect(operator, "n")
        wait_for(lambda: operator.metric("reports_total") >= 3, timeout_s=60)
        assert operator.probe("/readyz") == (503, "the first lists are not complete\n")
        assert agent.assignments == []

        api.lists_allowed.set()
        [policy] = wait_for(lambda: agent.assignments)[0].policies
        assert policy.name == "p"


def test_what_was_deleted_before_a_410_is_noticed_with_a_rotated_token(empty, api, connect):
    for name in ("n", "gone"):
        empty.add_node(name)
    for name in ("kept", "doomed"):
        apply_policy(empty, name, collection=SLOW)
    with Operator(empty, "--resync=5m", kubeconfig=api.kubeconfig) as operator:
        agent = connect(operator, "n")
        wait_for(lambda: len(api.watches) == 4 and len(agent.policies or ()) == 2)

        api.stall_watches()
        empty.kubectl("delete", "pp/doomed", "node/gone")
        api.rotate_token("second")
        api.expire_watches()
        wait_for(lambda: list(agent.policies) == ["kept"])
        wait_for_status(empty, "kept", lambda s: s["summary"]["matchedNodes"] == 1, Ready="True")

        apply_policy(empty, "later")
        wait_for(lambda: "later" in agent.policies, what="the new watch to deliver")
        assert operator.metric("watch_restarts_total") == 0


def test_a_stalled_watch_is_restarted_and_a_dead_one_fails_liveness(empty, api, connect):
    empty.add_node("n")
    rates = iter(range(20, 1000))

    def edit():
        policy = apply_policy(empty, "p", sampling={"frequencyHz": next(rates)}, collection=SLOW)
        generation = policy["metadata"]["generation"]
        wait_for(lambda: agent.policies and agent.policies["p"].generation == generation)

    with Operator(empty, "--resync=1s", kubeconfig=api.kubeconfig) as operator:
        agent = connect(operator, "n")
        wait_for(lambda: len(api.watches) == 4)
        api.stall_new_watches = True
        api.stall_watches()

        def dead():
            edit()
            return operator.probe("/healthz")[0] == 503

        wait_for(dead, timeout_s=120)
        assert "profilingpolicies is dead" in operator.probe("/healthz")[1]
        assert operator.metric("watch_restarts_total") >= 2

        api.stall_new_watches = False
        wait_for(lambda: not dead(), timeout_s=120)


def test_an_unreadable_spec_leaves_what_is_running_across_a_restart(empty, connect):
    """The CRD is given a field that the operator doesn't know, as a newer release's would be."""
    crd = "crd/profilingpolicies.fleetprof.dev"
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/future"

    def patch(**operation):
        empty.kubectl("patch", crd, "--type=json", "-p", json.dumps([{"path": field, **operation}]))

    def edit():
        change = ("--type=merge", "-p", '{"spec": {"future": true}}')
        empty.kubectl("patch", "pp", "p", *change)
        return empty.get("pp", "p")["metadata"]["generation"] == 2

    empty.add_node("n")
    apply_policy(empty, "p", collection=SLOW)
    patch(op="add", value={"type": "boolean"})
    try:
        with Operator(empty) as operator:
            agent = connect(operator, "n")
            wait_for_status(empty, "p", Ready="True")
            wait_for(edit)
            status = wait_for_status(empty, "p", Ready="False/InvalidSpec", Stalled="True")
            assert "future" in conditions(status)["Ready"]["message"]
            assert "Generation 1 stays in force" in conditions(status)["Ready"]["message"]
            assert len(agent.assignments) == 1

            operator.stop()
            operator.start()
            wait_for(lambda: len(agent.assignments) == 2)
            assert (agent.policies["p"].generation, agent.policies["p"].spec_json) == (1, "")

            empty.kubectl("patch", "pp", "p", "--type=merge", "-p", '{"spec": {"future": null}}')
            wait_for_status(empty, "p", Ready="True")
            assert agent.policies["p"].generation == 3
    finally:
        patch(op="remove")
