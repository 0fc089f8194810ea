"""Throttled, suspension, lastBreach and idle targets, across nodes and over time."""

import math
from datetime import timedelta

import pytest

from fleetprof.api import agent_pb2
from fleetprof_operator.channel.bounds import bounded
from fleetprof_operator.state.last_breach import last_breach
from fleetprof_operator.state.resources import Moment
from fleetprof_operator.status.changes import node_change
from fleetprof_operator.status.node_status import node_digest
from tests.support.scripted_agent import breach, budget_suspended, measurement, throttled
from tests.support.simulated_fleet import EPOCH, SimulatedFleet

IDLE = {"measurement": measurement(recorded=0)}
BUSY = {"measurement": measurement()}


def running(*nodes):
    sim = SimulatedFleet(*nodes)
    sim.apply(sampling={"frequencyHz": 997})
    sim.report(*nodes, **BUSY)
    assert sim.verdict("Throttled") == "False/NotThrottled"
    sim.events.clear()
    sim.writes.clear()
    return sim


def slowed(share):
    measured = measurement()
    measured.frequency_hz, measured.target_cpu_ns = 997, 10**8
    measured.cost.on_targets_ns = round(share * 10**8)
    return {"measurement": measured}


def test_throttling_is_told_once_when_it_starts_and_once_when_it_ends():
    sim = running("a", "b", "c")
    for rate in (499, 397, 499):
        sim.report("a", **throttled(rate))
        sim.report("b", **throttled(443))
        assert (sim.verdict("Ready"), sim.verdict("Throttled")) == ("True/Throttled", "True/CPUTax")
    message = sim.message("Throttled")
    assert message.startswith("Throttled on 2 of 3 nodes. b samples at 443 Hz instead of 997 Hz")
    assert message.endswith("Also on a (499 Hz).")
    assert sim.status().summary.throttled_nodes == 2
    assert sim.status().summary.frequency_hz == 443
    sim.report("a", "b", **BUSY)
    assert sim.status().summary.frequency_hz == 997
    assert sim.verdict("Ready") == "True/Profiling"
    assert sim.events == ["Throttled", "ThrottleLifted"]


def test_a_suspension_holds_the_breach_until_an_edit():
    sim = running("a", "b")
    sim.report("a", **budget_suspended())
    assert (sim.verdict("Ready"), sim.verdict("OverBudget")) == ("True/Throttled", "True/CPUTax")
    sim.report("b", **budget_suspended(0.09))
    assert sim.verdict("Ready") == sim.verdict("Throttled") == "True/BudgetSuspended"
    assert sim.status().summary.frequency_hz == 0
    assert "on b was 9% at 997 Hz" in sim.message("OverBudget")
    assert sim.message("OverBudget").endswith("Also over: a (5%).")
    summary = sim.status().summary
    assert (summary.profiling_nodes, summary.over_budget_nodes, summary.throttled_nodes) == (
        0,
        2,
        2,
    )
    assert sim.events == ["OverBudget", "BudgetSuspended"]
    sim.apply()
    assert sim.verdict("OverBudget") == "Unknown/NotMeasured"
    sim.report("a", "b")
    assert sim.verdict("Throttled") == "False/NotThrottled"


@pytest.mark.parametrize("held", [throttled(499), budget_suspended()], ids=["slowed", "stopped"])
def test_a_restart_of_the_agent_or_the_operator_flaps_no_throttling(held):
    sim = running("a", "b")
    sim.report("a", **held)
    sim.status()
    sim.writes.clear()
    sim.disconnect("a")
    for step in (
        lambda: sim.send("a", []),
        lambda: sim.report("a", state="Starting", measurement=None, frequency_hz=0),
        lambda: sim.report("a", **held | {"measurement": None}),
        sim.restart_operator,
        lambda: sim.report("b", **BUSY),
        lambda: sim.report("a", **held),
    ):
        step()
        sim.wait(3)
        assert sim.verdict("Throttled").startswith("True")
    assert "verdict" not in sim.writes


def test_a_tax_comes_before_a_slowdown_and_each_is_named_for_what_it_is():
    sim = running("a", "b")
    sim.report("a", **slowed(0.2))
    assert sim.verdict("OverBudget") == "True/TargetSlowdown"
    assert sim.status().nodes[0].target_slowdown == "20%"
    sim.report("b", tax=0.02)
    assert sim.verdict("OverBudget") == "True/CPUTax"
    assert sim.message("OverBudget").endswith("Also over: a (slowdown 20%).")


def test_the_last_breach_is_the_latest_and_outlasts_edits_restarts_and_its_node():
    sim = running("a", "b")
    sim.wait(1000)
    sim.report("a", last_breach=breach("DropRate", age_s=100, map_full=10), **BUSY)
    sim.report("b", last_breach=breach(age_s=200), **BUSY)
    sim.disconnect("a")
    sim.remove_node("a")
    kept = sim.status().last_breach
    assert (kept.time, kept.node) == (EPOCH + timedelta(seconds=900), "a")
    assert kept.message == "Drop rate on a was 5% at 997 Hz, over the budget of 0% (generation 1)."
    for step in (
        sim.apply,
        sim.restart_operator,
        lambda: sim.apply(unreadable=1),
        sim.restart_operator,
    ):
        step()
        sim.wait(400)
        older = breach(age_s=sim.now_s - 800)
        sim.send("b", [agent_pb2.PolicyReport(uid="p", generation=1, last_breach=older)])
        assert sim.status().last_breach == kept


@pytest.mark.parametrize("tax", [0.05, 0.009], ids=["shown by OverBudget", "too brief for that"])
def test_a_breach_that_goes_on_is_written_with_the_heartbeat_only(tax):
    sim = running("a", "b")
    for step in range(91):
        sim.report("a", "b", tax=tax, last_breach=breach(tax=0.05 + step / 10_000))
        sim.status()
        sim.wait(10)
    assert len(sim.writes) == 1 + 3
    assert sim.status().last_breach.time == EPOCH + timedelta(seconds=900)


def test_a_breach_that_no_condition_showed_is_written_at_once_and_not_again():
    sim = running("a")
    sim.report("a", last_breach=breach(age_s=500), **BUSY)
    sim.status()
    sim.report("a", last_breach=breach(tax=0.07, age_s=20), **BUSY)
    written = sim.status().last_breach
    assert ("7%" in written.message, sim.writes) == (True, ["figure", "figure"])
    sim.restart_operator()
    sim.wait(300)
    sim.report("a", last_breach=breach(tax=0.07, age_s=317), **BUSY)  # Three seconds on its way.
    assert (sim.status().last_breach, sim.writes[2:]) == (written, ["heartbeat"])


def test_a_slow_report_does_not_make_an_old_breach_the_latest():
    sim = running("a", "b")
    sim.report("a", last_breach=breach(age_s=20), **BUSY)
    sim.report("b", last_breach=breach(age_s=10), **BUSY)
    sim.wait(25)
    sim.report("a", last_breach=breach(age_s=21), **BUSY)
    assert sim.status().last_breach.node == "b"


def test_a_stored_breach_from_the_future_does_not_hide_real_ones():
    sim = running("a")
    sim.report("a", last_breach=breach(), **BUSY)
    status = sim.status()
    set_back = Moment(sim.now_s, sim.now.wall - timedelta(hours=1))
    assert last_breach(status, sim.fleet.breaches["p"], set_back).time == EPOCH - timedelta(hours=1)


def test_a_policy_is_called_idle_only_when_no_node_has_samples():
    sim = running("a", "b")
    sim.report("a", **IDLE)
    assert "No samples" not in sim.message("Ready")
    sim.report("b", **IDLE)
    assert "OffCPU" in sim.message("Ready")
    sim.report("b", measurement=measurement(recorded=0, buffer_full=5))
    assert "every sample was lost" in sim.message("Ready")
    assert sim.verdict("Ready") == "True/Profiling"


def test_a_target_that_idles_on_and_off_causes_no_stream_of_writes():
    sim = running("a")
    digest, node_writes = node_digest(sim.fleet, "a", sim.now_s), 0
    for step in range(120):
        sim.wait(10)
        sim.report("a", **(slowed(0.01) if step % 4 == 3 else IDLE))
        sim.status()
        if node_change(digest, now := node_digest(sim.fleet, "a", sim.now_s)):
            digest, node_writes = now, node_writes + 1
    assert (sim.writes, sim.events) == (["figure"] * 2 + ["heartbeat"] * 3, [])
    assert node_writes == 2
    sim.wait(601)
    sim.report("a", **IDLE)
    assert "OffCPU" in sim.message("Ready")


def test_a_round_rate_is_told_once_and_changes_no_other_verdict():
    sim = running("a")
    sim.apply(sampling={"frequencyHz": 100})
    sim.report("a")
    assert (sim.verdict("AliasingRisk"), sim.verdict("Ready")) == (
        "True/RoundFrequency",
        "True/Profiling",
    )
    assert sim.events == ["AliasingRisk"]


def test_the_words_and_ledgers_of_a_faulty_agent_are_bounded():
    ledgers = [{"recorded": 2**64 - 1, "map_full": 1}] * 5000
    bad = {"reason": "\x1b[2J", "budget": "<" * 10**5, "measurement": {"cpus": ledgers}}
    sim = running("a")
    sim.report("a", restraint={"cause": "x" * 10**5, "suspended_for": bad}, last_breach=bad)
    assert sim.kept_report("a").ByteSize() < 400
    assert sim.verdict("OverBudget") == "True/Unspecified"
    assert (
        sim.status().last_breach.message == "Unspecified on a was over its budget (generation 0)."
    )


@pytest.mark.parametrize("number", [math.nan, math.inf, -5, 1e300])
def test_an_impossible_age_or_ceiling_counts_as_not_given(number):
    parts = [{"last_breach": breach(age_s=number)}, {"last_breach": {"reason": "CPUTax"}}]
    report = bounded(agent_pb2.Report(host={"max_tax": number}, policies=parts))
    assert report.host.max_tax == 0
    assert not any(part.HasField("last_breach") for part in report.policies)
