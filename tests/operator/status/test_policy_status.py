import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.api.agent_pb2 import Notice
from tests.support.scripted_agent import breach, measurement
from tests.support.simulated_fleet import GRACE_S, SimulatedFleet


def running(*nodes, **spec):
    sim = SimulatedFleet(*nodes)
    sim.apply(**spec)
    sim.report(*nodes)
    assert (sim.verdict("Ready"), sim.verdict("OverBudget")) == (
        "True/Profiling",
        "False/WithinBudget",
    )
    sim.events.clear()
    sim.writes.clear()
    return sim


def test_an_edit_is_in_progress_until_every_node_has_it():
    sim = running("a", "b")
    sim.apply(sampling={"frequencyHz": 97})
    sim.report("a")
    assert sim.verdict("Ready") == "False/Progressing"
    assert sim.verdict("Reconciling") == "True/Progressing"
    assert "in force on 1 of 2 nodes. Waiting for the agent on b." in sim.message("Ready")
    assert sim.verdict("OverBudget") == "Unknown/NotMeasured"
    sim.report("b")
    assert sim.message("Ready") == (
        "Profiling cgroup /app on 2 nodes at 97 Hz, up to 64 user frames, with kernel stacks."
    )


@pytest.mark.parametrize("state", ["NoTargets", "Suspended", "Expired", "OfALaterRelease"])
def test_an_idle_policy_stays_ready_with_its_own_reason(state):
    sim = running("a")
    sim.report("a", state=state)
    assert sim.verdict("Ready") == f"True/{state}"
    assert sim.status().summary.profiling_nodes == 0


def test_zero_nodes_is_ready_but_not_within_budget():
    sim = SimulatedFleet("a")
    sim.apply(nodeSelector={"matchLabels": {"pool": "web"}})
    assert (sim.verdict("Ready"), sim.verdict("OverBudget")) == ("True/NoNodes", "Unknown/NoNodes")
    assert "pool=web" in sim.message("Ready")
    sim.node("a", {"pool": "web"})
    assert sim.verdict("Ready") == "True/NodesJoining"


def test_ready_carries_the_agents_notices():
    sim = running("a", "b", "c")
    sim.report("a", "b", notices=[Notice(reason="RateLimited", message="the kernel allows 10 Hz")])
    sim.report("c", state="NoTargets", targets=0)
    assert sim.message("Ready").endswith(
        "Zero targets on c. On a and 1 more: the kernel allows 10 Hz."
    )


def test_true_beats_unknown_beats_false_and_the_worst_come_first():
    sim = running("cheap", "costly", "costlier", "quiet")
    sim.wait(31)
    sim.report("cheap", "costly", "costlier")
    assert sim.verdict("OverBudget") == "Unknown/MeasurementStale"
    sim.report("costly", tax=0.02)
    sim.report("costlier", tax=0.03)
    assert sim.verdict("OverBudget") == "True/CPUTax"
    assert sim.verdict("SamplesDropped") == "Unknown/MeasurementStale"
    assert sim.verdict("Ready") == "True/Profiling"
    message = sim.message("OverBudget")
    assert message.startswith("Over budget on 2 of 4 nodes. CPU tax on costlier is 3%")
    assert message.endswith("Also over: costly (2%).")
    assert [entry.name for entry in sim.status().nodes] == ["costlier", "costly", "quiet", "cheap"]


def test_a_killed_agent_is_unknown_after_three_intervals_and_missing_after_the_grace():
    sim = running("a")
    sim.disconnect("a")
    sim.wait(29)
    assert sim.verdict("OverBudget") == "False/WithinBudget"
    sim.wait(2)
    assert sim.verdict("OverBudget") == "Unknown/MeasurementStale"
    sim.wait(88)
    assert sim.verdict("Ready") == "True/Profiling"
    sim.wait(2)
    assert sim.verdict("Stalled") == "True/AgentMissing"
    assert sim.status().summary.profiling_nodes == 0
    sim.report("a", state="Starting", measurement=None)
    assert sim.verdict("Reconciling") == "True/Progressing"


def test_autoscaling_flaps_nothing():
    sim = running("a")
    sim.node("new")
    for _ in range(11):
        sim.wait(10)
        sim.report("a")
        assert "new" in sim.message("Ready")
    sim.report("new", measurement=None)
    sim.status()
    sim.wait(10)
    sim.report("a", "new")
    assert sim.status().summary.unmeasured_nodes == 0
    sim.disconnect("new")
    sim.node("new", ready="Unknown")
    sim.wait(3 * GRACE_S)
    sim.report("a")
    assert sim.status().summary.matched_nodes == 1
    assert "verdict" not in sim.writes


def test_a_node_that_joins_without_an_agent_stalls_the_policy_after_the_grace():
    sim = running("a")
    sim.node("new")
    sim.wait(GRACE_S + 1)
    sim.report("a")
    assert sim.verdict("Stalled") == "True/AgentMissing"
    assert "from new." in sim.message("Stalled")
    assert sim.verdict("OverBudget") == "Unknown/NotMeasured"


def test_a_restart_of_the_agent_flaps_nothing_but_does_not_renew_its_measurement():
    sim = running("a")
    sim.disconnect("a")
    sim.wait(10)
    sim.send("a", [])
    sim.status()
    sim.wait(10)
    sim.report("a", measurement=None)
    sim.status()
    assert "verdict" not in sim.writes
    sim.wait(11)
    sim.report("a", measurement=None)
    assert sim.verdict("OverBudget") == "Unknown/MeasurementStale"


def test_an_agent_that_never_applies_the_generation_is_stuck():
    sim = running("a")
    sim.apply(suspend=True)
    sim.wait(GRACE_S + 1)
    sim.report("a", generation=1)
    assert sim.verdict("Stalled") == "True/AgentStuck"


def test_a_restarted_operator_neither_renews_nor_outlasts_a_healthy_status():
    sim = running("a")
    sim.wait(290)
    sim.restart_operator()
    sim.wait(GRACE_S - 1)
    sim.status()
    assert sim.writes == []
    sim.wait(2)
    assert sim.verdict("OverBudget") == "Unknown/NotMeasured"
    assert sim.verdict("Ready") == "False/AgentMissing"


def test_a_restarted_operator_tells_a_new_breach_at_once_and_keeps_an_old_one():
    sim = running("a", "b")
    sim.report("b", tax=0.05)
    sim.status()
    sim.restart_operator()
    sim.report("a", measurement=measurement(missed=3))
    assert sim.verdict("SamplesDropped") == "True/Missed"
    assert sim.verdict("OverBudget") == "True/CPUTax"
    assert sim.verdict("Ready") == "True/Profiling"


def test_status_is_written_for_a_moved_figure_or_the_heartbeat_and_not_for_noise():
    sim = running("a")
    for tax in (0.004, 0.0044, 0.0036, 0.0049, 0.0051):
        sim.report("a", tax=tax)
        sim.status()
    assert sim.writes == ["figure", "figure"]
    for _ in range(31):
        sim.wait(10)
        sim.report("a", tax=0.0051)
        sim.status()
    assert sim.writes == ["figure", "figure", "heartbeat"]
    assert sim.events == []


@pytest.mark.parametrize("words", ["x", "<", "\U0001f525"])
def test_status_stays_under_32_kb_at_5000_nodes_with_the_longest_names(words):
    names = [f"{number:04}".rjust(253, "n") for number in range(5000)]
    sim = SimulatedFleet(*names)
    sim.apply(target={"cgroups": [f"/{letter * 250}" for letter in "abcd"]})
    lossy = measurement(0.5, recorded=10**9, map_full=10**9, buffer_full=10**8, missed=10**7)
    notices = [Notice(reason="R" * 64, message=f"{n}{words * 1000}") for n in range(10)]
    sim.report(*names[:100], measurement=lossy, notices=notices, state="Failed")
    held = {"restraint": {"cause": "NodeCeiling"}, "last_breach": breach()}
    sim.report(*names[100:4000], measurement=lossy, **held)
    sim.wait(1)
    status = sim.status()
    as_go_writes_it = json.dumps(status.to_api(), separators=(",", ":")).replace("<", "\\u003c")
    assert len(as_go_writes_it) < 32_000
    assert len(status.nodes) >= (20 if words == "x" else 15)
    assert status.last_breach.node in names
    assert (status.summary.matched_nodes, status.summary.over_budget_nodes) == (5000, 4000)


STEPS = st.tuples(
    st.sampled_from(
        ["cheap", "costly", "old", "starting", "failed", "kill", "edit", "down", "up", "restart"]
    ),
    st.sampled_from("ab"),
    st.sampled_from([0, 1, 20, 50, 130]),
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(STEPS, max_size=25))
def test_whatever_happens_no_write_is_healthy_without_a_fresh_measurement(steps):
    sim = SimulatedFleet("a", "b")
    sim.apply()
    cheap_s = float("-inf")
    for action, node, pause_s in steps:
        match action:
            case "cheap":
                sim.report(node)
                cheap_s = sim.now_s
            case "costly":
                sim.report(node, tax=0.05)
            case "old":
                sim.report(node, generation=0)
            case "starting" | "failed":
                sim.report(node, state=action.title(), measurement=None)
            case "kill":
                sim.report(node, state="Starting", measurement=None)
                sim.disconnect(node)
            case "edit" | "restart":
                sim.apply() if action == "edit" else sim.restart_operator()
                cheap_s = float("-inf")
            case _:
                sim.node(node, ready=str(action == "up"))
        sim.wait(pause_s)
        before = len(sim.writes)
        verdicts = {condition.type: condition.status for condition in sim.status().conditions}
        after = len(sim.writes)
        assert [verdicts[type] for type in ("Ready", "Reconciling", "Stalled")].count("True") == 1
        if after > before and verdicts["OverBudget"] == "False":
            assert sim.now_s - cheap_s <= 30
        sim.status()
        assert len(sim.writes) == after, "a write led to another"
