"""Budget actions on the real kernel. Each budget is set from what this machine is found to cost."""

import pytest

from fleetprof.api.units import format_percent
from fleetprof.verdict.figures import cpu_tax, target_slowdown
from fleetprof_agent.budgets.ladder import LADDER_HZ
from tests.support import not_emulated
from tests.support.engine import LiveEngine, descriptors, spec

pytestmark = pytest.mark.bpf


def budgeted(action, hz=9973, tax="100%", slowdown="100%", priority=0):
    budget = {"action": action, "maxCPUTax": tax, "maxTargetSlowdown": slowdown}
    return spec(hz=hz, all=True, more={"budget": budget, "priority": priority})


def measured(engine, name):
    def ready():
        report = engine.report(name)
        return report.measurement.frequency_hz == report.frequency_hz and report

    return engine.wait(ready, f"a measurement of {name}")


def cost_at_full_rate(engine, workloads):
    target = workloads.start("app", "split")
    engine.apply(p=budgeted("Flag"))
    report = measured(engine, "p")
    assert not report.HasField("restraint")
    target.kill()
    engine.apply(p=None)
    return report.measurement


@not_emulated.TICK_COST
def test_throttle_steps_down_within_two_intervals_and_keeps_the_weights(engine, workloads):
    third = format_percent(cpu_tax(cost_at_full_rate(engine, workloads)) / 3)
    engine.apply(t=budgeted("Throttle", tax=third))
    target = workloads.start("app", "split", 0, 4)
    engine.wait(lambda: engine.report("t").HasField("restraint"))
    report = measured(engine, "t")
    assert report.frequency_hz in LADDER_HZ[:-1]
    assert (report.restraint.cause, report.last_breach.reason) == ("CPUTax", "CPUTax")
    cpu_s = target.finish()
    engine.stop()

    intervals = engine.profiles["t"].intervals
    assert sum(each.duration_ns for each in intervals if each.frequency_hz == 9973) <= 2e9
    sampled_s = sum(each.ledger.recorded / each.frequency_hz for each in intervals)
    assert sampled_s == cpu_s.seconds(rel=0.05)


@not_emulated.TICK_COST
def test_a_slowdown_budget_throttles_and_the_rate_climbs_back_when_there_is_room(engine, workloads):
    slowdown = target_slowdown(cost_at_full_rate(engine, workloads))
    target = workloads.start("app", "split")
    engine.apply(t=budgeted("Throttle", slowdown=format_percent(slowdown / 3)))
    engine.wait(lambda: engine.report("t").restraint.cause == "TargetSlowdown")
    assert engine.report("t").frequency_hz < 9973 / 2

    target.kill()
    engine.wait(lambda: not engine.report("t").HasField("restraint"), "the climb")
    assert engine.report("t").frequency_hz == 9973


@pytest.mark.shares
def test_where_no_rate_fits_that_is_said(engine, workloads):
    workloads.start("app", "split")
    engine.apply(p=budgeted("Throttle", tax="0.0001%"))
    engine.wait(lambda: engine.report("p").restraint.no_rate_fits)
    assert engine.report("p").frequency_hz == 2


@pytest.mark.shares
def test_suspend_closes_the_timer_until_the_spec_changes(engine, workloads):
    workloads.start("app", "split")
    engine.apply(p=budgeted("Suspend", tax="0.01%"))
    engine.wait(lambda: engine.report("p").state == "BudgetSuspended")
    assert descriptors(kind="perf_event") == 0
    assert cpu_tax(engine.report("p").restraint.suspended_for.measurement) > 0.0001

    engine.apply(neighbour=budgeted("Flag", hz=19))
    assert engine.report("p").state == "BudgetSuspended"
    engine.apply(p=budgeted("Suspend", hz=97))
    engine.wait_for_samples("p", 100)
    assert engine.report("p").last_breach.budget == "0.01%"


@not_emulated.TICK_COST
def test_the_nodes_ceiling_throttles_the_lowest_priority_whatever_its_action(workloads):
    with LiveEngine(workloads.root) as engine:
        full_tax = cpu_tax(cost_at_full_rate(engine, workloads))

    workloads.start("app", "split")
    with LiveEngine(workloads.root, max_node_tax=0.7 * full_tax) as engine:
        engine.apply(
            low=budgeted("Flag", priority=-1),
            rider=budgeted("Suspend", priority=-1),
            high=budgeted("Flag", hz=997, priority=1),
        )
        engine.wait(lambda: engine.report("low").restraint.cause == "NodeCeiling")
        rates = {each.uid: each.frequency_hz for each in engine.snapshot.report.policies}
        assert rates["low"] == rates["rider"] < 0.7 * 9973
        assert rates["high"] == 997
