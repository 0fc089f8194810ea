import json

import pytest

from fleetprof_operator.channel.assignment import assignment_for
from fleetprof_operator.state.fleet import Fleet
from tests.support.simulated_fleet import EPOCH, SimulatedFleet


def test_there_is_no_assignment_before_the_first_lists():
    assert assignment_for(Fleet(120), "a", EPOCH) is None


def test_the_oldest_policy_comes_first_even_after_an_edit():
    sim = SimulatedFleet("a")
    for name in ("z", "m", "b"):
        sim.apply(name)
    sim.apply("z", suspend=True)
    assert [policy.name for policy in sim.assigned("a")] == ["z", "m", "b"]
    spec = json.loads(sim.assigned("a")[0].spec_json)
    assert (spec["suspend"], spec["target"]["cgroups"]) == (True, ["/app"])
    assert spec["sampling"]["stackDepth"] == 512


def test_node_names_narrow_the_selector():
    sim = SimulatedFleet("named")
    sim.node("both", {"pool": "web"})
    sim.node("labelled", {"pool": "web"})
    sim.apply(nodeSelector={"matchLabels": {"pool": "web"}}, nodeNames=["both", "named"])
    assert [n for n in ("both", "labelled", "named", "unknown") if sim.assigned(n)] == ["both"]


@pytest.mark.parametrize(
    "node",
    [
        {"labels": {"kubernetes.io/os": "windows"}},
        {"status": {"nodeInfo": {"operatingSystem": "windows"}}},
        {"labels": {"type": "virtual-kubelet"}},
        {"labels": {"eks.amazonaws.com/compute-type": "fargate"}},
        {"spec": {"taints": [{"key": "virtual-kubelet.io/provider"}]}},
    ],
)
def test_a_node_that_cannot_run_the_agent_is_not_matched(node):
    sim = SimulatedFleet()
    sim.apply()
    sim.node("odd", **node)
    assert (sim.assigned("odd"), sim.status().summary.matched_nodes) == ([], 0)


def test_a_not_ready_node_keeps_sampling():
    sim = SimulatedFleet("a")
    sim.apply()
    sim.node("a", ready="False")
    assert (len(sim.assigned("a")), sim.status().summary.matched_nodes) == (1, 0)


def test_duration_counts_from_first_sight_across_restarts_and_afresh_after_an_edit():
    sim = SimulatedFleet("a")
    sim.apply(duration="15m")
    assert sim.status().to_api()["expiresAt"] == "2026-01-05T10:15:00Z"
    sim.wait(600)
    sim.restart_operator()
    assert sim.assigned("a")[0].remaining_s == pytest.approx(300, abs=1)
    sim.wait(600)
    [expired] = sim.assigned("a")
    assert expired.HasField("remaining_s")
    assert expired.remaining_s == 0
    sim.apply(duration="16m")
    sim.restart_operator()
    assert sim.assigned("a")[0].remaining_s == pytest.approx(960, abs=1)


def test_an_unreadable_new_policy_runs_nowhere_and_harms_no_other():
    sim = SimulatedFleet("a")
    sim.apply("good")
    sim.report("a")
    sim.apply(target={})
    assert [policy.name for policy in sim.assigned("a")] == ["good"]
    assert sim.verdict("Stalled") == "True/InvalidSpec"
    assert "spec.target" in sim.message("Stalled")


def test_a_policy_that_a_finalizer_holds_back_stops_at_once():
    sim = SimulatedFleet("a")
    sim.apply()
    sim.fleet.put_policy({"metadata": {"uid": "p", "deletionTimestamp": "x"}}, sim.now)
    assert sim.assigned("a") == []
