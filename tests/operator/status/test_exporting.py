"""ExportFailed, across nodes and over time."""

from fleetprof.api import agent_pb2
from tests.support.scripted_agent import measurement
from tests.support.simulated_fleet import SimulatedFleet


def saying(reason, message="exports to otel.", failed=False):
    export = agent_pb2.Export(failed=failed, reason=reason, message=message)
    return {"measurement": measurement(), "export": export}


FINE = saying("Exporting")
LOST = saying("Unreachable", "gave up 3 profiles for the destination otel.", failed=True)


def running(*nodes):
    sim = SimulatedFleet(*nodes)
    sim.apply()
    sim.report(*nodes, **FINE)
    assert sim.verdict("ExportFailed") == "False/Exporting"
    sim.events.clear()
    return sim


def types(holder):
    return [condition.type for condition in holder.conditions]


def test_there_is_no_condition_once_no_agent_has_a_destination():
    sim = running("a")
    sim.report("a", measurement=measurement())

    assert "ExportFailed" not in types(sim.status()) + types(sim.status().nodes[0])


def test_one_failing_node_is_named_listed_first_and_told_of_once():
    sim = running("a", "b", "c")
    sim.report("a", **saying("Retrying"))
    assert sim.verdict("ExportFailed") == "False/Retrying"
    for _ in range(3):
        sim.report("c", **LOST)
        assert sim.verdict("ExportFailed") == "True/Unreachable"
    assert sim.message("ExportFailed").startswith("Export failed on 1 of 3 nodes. c gave up 3 ")
    assert sim.status().nodes[0].name == "c"
    assert sim.verdict("Ready") == "True/Profiling"

    sim.report("a", "c", **FINE)
    assert sim.verdict("ExportFailed") == "False/Exporting"
    assert sim.events == ["ExportFailed", "ExportRecovered"]


def test_a_silent_node_or_an_edit_makes_it_unknown():
    sim = running("a", "b")
    sim.wait(100)
    sim.report("a", **FINE)
    assert sim.verdict("ExportFailed") == "Unknown/MeasurementStale"
    sim.apply(priority=1)
    assert sim.verdict("ExportFailed") == "Unknown/NotMeasured"


def test_a_restarted_operator_keeps_a_failure_until_that_node_is_back():
    sim = running("a", "b")
    sim.report("b", **LOST)
    sim.status()
    sim.restart_operator()
    sim.report("a", **FINE)
    assert sim.verdict("ExportFailed") == "True/Unreachable"


def test_an_agents_words_are_bounded():
    sim = running("a")
    sim.report("a", **saying("not a reason", "\x1b[2J" + "x" * 9000, failed=True))

    assert sim.verdict("ExportFailed") == "True/Unspecified"
    assert len(sim.message("ExportFailed")) < 500
    assert sim.message("ExportFailed").isprintable()
