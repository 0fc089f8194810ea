"""Verdicts, order and exit codes, from the status that the operator's own functions write."""

import copy

import pytest

from fleetprof.api.agent_pb2 import Export, Notice
from tests.support.overviews import ViewedFleet, slowed, stepped_down
from tests.support.scripted_agent import budget_suspended, measurement

FAILED = {"state": "Failed", "notices": [Notice(reason="NoBTF", message="No BTF.")]}
NO_TARGETS = {"state": "NoTargets", "targets": 0}


def exporting(reason, failed=False):
    return {"export": Export(reason=reason, failed=failed, message="has news of export.")}


def outcome(overview):
    return [view.verdict for view in overview.policies], overview.exit_code


@pytest.fixture
def fleet():
    made = ViewedFleet("a", "b")
    made.apply()
    made.report("a", "b")
    return made


@pytest.mark.parametrize(
    ("fields", "verdict", "code"),
    [
        ({}, "OK", 0),
        ({"tax": 0.01}, "OK", 0),
        (exporting("Exporting"), "OK", 0),
        (exporting("OptedOut"), "OK", 0),
        (exporting("Retrying"), "Unknown", 1),
        (exporting("NotYetAccepted"), "Unknown", 1),
        (exporting("Unreachable", failed=True), "ExportFailed", 3),
        (stepped_down(7), "Throttled", 0),
        ({"tax": 0.0101}, "OverBudget", 3),
        ({"measurement": slowed(0.08)}, "OverBudget", 3),
        ({"measurement": measurement(recorded=10**6, missed=1)}, "Dropping", 3),
        (stepped_down(2, tax=0.02), "OverBudget", 3),
        (budget_suspended(), "OverBudget", 3),
        ({"measurement": measurement(tax=None)}, "Unknown", 1),
        ({"measurement": measurement(age_s=31)}, "Unknown", 1),
        (FAILED, "Stalled", 1),
    ],
)
def test_one_node_decides_the_verdict_and_the_exit_code(fleet, fields, verdict, code):
    fleet.report("b", **fields)
    overview = fleet.overview()
    assert outcome(overview) == ([verdict], code)
    by_node = {each.node: each.verdict for each in overview.policies[0].placements}
    assert (
        by_node == {node.name: node.verdict for node in overview.nodes} == {"a": "OK", "b": verdict}
    )


def test_flagged_beats_unjudged_and_only_the_named_policy_counts(fleet):
    fleet.apply("costly")
    fleet.apply("broken")
    fleet.report("a")
    fleet.report_on("b", costly={"tax": 0.02}, broken=FAILED)
    assert outcome(fleet.overview()) == (["OverBudget", "Stalled", "OK"], 3)
    assert [fleet.overview(only).exit_code for only in ("p", "broken", "costly")] == [0, 1, 3]


@pytest.mark.parametrize(("later_s", "code"), [(595, 0), (605, 1), (-605, 1)])
def test_a_status_is_believed_for_two_heartbeats(fleet, later_s, code):
    overview = fleet.overview(later_s=later_s)
    [view] = overview.policies
    assert overview.exit_code == code
    assert (view.summary is None) == (view.placements[0].figures.cpu_tax is None) == bool(code)


def test_a_verdict_on_an_earlier_generation_says_nothing_of_this_one(fleet):
    objects = copy.deepcopy(fleet.objects())
    objects[0][0]["metadata"]["generation"] += 1
    overview = fleet.overview(objects=objects)
    assert outcome(overview) == (["Unknown"], 1)
    assert {each.verdict for each in overview.policies[0].placements} == {"Unknown"}
    assert "generation 2" in overview.policies[0].notes[0].message


@pytest.mark.parametrize("status", [None, {"observedGeneration": 1}, {"conditions": "fine"}])
def test_a_missing_or_unreadable_status_is_unknown(fleet, status):
    [policy], nodes = fleet.objects()
    assert outcome(fleet.overview(objects=([policy | {"status": status}], nodes))) == (
        ["Unknown"],
        1,
    )


def test_a_node_s_entry_for_a_deleted_policy_of_the_same_name_is_not_shown_as_this_one_s(fleet):
    [policy], nodes = copy.deepcopy(fleet.objects())
    policy["metadata"]["creationTimestamp"] = "2026-01-05T10:02:00Z"
    [view] = fleet.overview(objects=([policy], nodes), later_s=121).policies
    assert {each.verdict for each in view.placements} == {"Unknown"}


def test_a_field_of_a_later_release_does_no_harm(fleet):
    [policy], nodes = copy.deepcopy(fleet.objects())
    policy["spec"]["budget"] = {"maxCPUTax": "2%", "maxMemory": "1Gi", "action": "Page"}
    overview = fleet.overview(objects=([policy], nodes))
    assert (overview.exit_code, overview.policies[0].policy.budget.max_cpu_tax) == (0, "2%")


def test_idle_policies_fail_a_gate_only_when_nothing_else_is_measured(fleet):
    assert ViewedFleet("a").overview().exit_code == 1
    fleet.apply("paused", suspend=True)
    fleet.report("a", "b")
    assert outcome(fleet.overview()) == (["OK", "Idle"], 0)
    assert fleet.overview("paused").exit_code == 1


def test_a_node_without_targets_is_idle_beside_one_that_has_some(fleet):
    fleet.report("b", **NO_TARGETS)
    overview = fleet.overview()
    assert outcome(overview) == (["OK"], 0)
    assert {node.name: node.verdict for node in overview.nodes} == {"a": "OK", "b": "Idle"}


@pytest.mark.parametrize("spec", [{}, {"nodeNames": ["absent"]}], ids=["no process", "no node"])
def test_a_policy_that_matches_nothing_fails_a_gate_beside_a_sound_one(fleet, spec):
    fleet.apply("misspelt", **spec)
    for node in "ab":
        fleet.report_on(node, misspelt=NO_TARGETS)
    overview = fleet.overview()
    assert outcome(overview) == (["NoTargets", "OK"], 1)
    assert [note.type for note in overview.policies[0].notes] == ["Ready"]
    assert fleet.overview("misspelt").exit_code == 1


def test_an_export_that_is_not_known_to_work_is_named_as_the_cause(fleet):
    fleet.report("b", **exporting("Retrying"))
    [view] = fleet.overview().policies
    assert [note.kind for note in view.notes] == [("ExportFailed", "False", "Retrying")]


@pytest.mark.parametrize(("tax", "said"), [("5%", []), ("5.3%", ["OverCeiling"])])
def test_a_node_over_its_ceiling_says_so_and_fails_no_gate(fleet, tax, said):
    policies, nodes = fleet.objects()
    nodes[0]["status"] |= {"cpuTax": tax, "maxCPUTax": "5%"}
    overview = fleet.overview(objects=(policies, nodes))
    assert [note.reason for node in overview.nodes for note in node.notes] == said
    assert overview.exit_code == 0


def test_a_node_that_is_not_ready_is_shown_but_fails_no_gate(fleet):
    fleet.node("b", ready="False")
    fleet.wait(200)
    fleet.report("a")
    overview = fleet.overview()
    assert outcome(overview) == (["OK"], 0)
    assert [(node.name, node.verdict) for node in overview.nodes] == [("b", "Stalled"), ("a", "OK")]


def test_every_node_is_there_worst_first():
    fleet = ViewedFleet(*(f"n{number:02}" for number in range(30)))
    fleet.apply()
    for number in range(30):
        fleet.report(f"n{number:02}", tax=number / 10_000)
    fleet.report("n03", measurement=measurement(map_full=5))
    fleet.report("n04", measurement=measurement(map_full=50))
    fleet.report("n05", tax=0.02)
    fleet.report("n06", measurement=slowed(0.15))
    fleet.report("n07", **FAILED)
    fleet.report("n08", **stepped_down(7))
    order = [each.node for each in fleet.overview().policies[0].placements]
    assert order[:8] == ["n06", "n05", "n04", "n03", "n07", "n08", "n29", "n28"]
    assert len(order) == 30


def test_a_node_without_a_profiling_node_comes_from_the_policy(fleet):
    fleet.report("b", tax=0.02)
    policies, [a, _] = fleet.objects()
    [view] = fleet.overview(objects=(policies, [a])).policies
    assert [(each.node, each.figures.cpu_tax) for each in view.placements] == [
        ("b", "2%"),
        ("a", "0.038%"),
    ]
