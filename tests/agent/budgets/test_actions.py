"""Budget actions on the real kernel. Each budget is set from what this machine is found to cost."""

import pytest

from fleetprof.api.units import format_percent
from fleetprof.verdict.figures import cpu_tax, target_slowdown
from fleetprof_agent.budgets.ladder import LADDER_HZ
from tests.support import not_emulated
from tests.support.rig import Rig, descriptors, spec

pytestmark = pytest.mark.bpf


def budgeted(action, hz=9973, tax="100%", slowdown="100%", priority=0):
    budget = {"action": action, "maxCPUTax": tax, "maxTargetSlowdown": slowdown}
    return spec(hz=hz, all=True, more={"budget": budget, "priority": priority})


def measured(rig, name):
    def ready():
        report = rig.report(name)
        return report.measurement.frequency_hz == report.frequency_hz and report

    return rig.wait(ready, f"a measurement of {name}")


def cost_at_full_rate(rig, yard):
    target = yard.start("app", "split")
    rig.apply(p=budgeted("Flag"))
    report = measured(rig, "p")
    assert not report.HasField("restraint")
    target.kill()
    rig.apply(p=None)
    return report.measurement


@not_emulated.TICK_COST
def test_throttle_steps_down_within_two_intervals_and_keeps_the_weights(rig, yard):
    third = format_percent(cpu_tax(cost_at_full_rate(rig, yard)) / 3)
    rig.apply(t=budgeted("Throttle", tax=third))
    target = yard.start("app", "split", 0, 4)
    rig.wait(lambda: rig.report("t").HasField("restraint"))
    report = measured(rig, "t")
    assert report.frequency_hz in LADDER_HZ[:-1]
    assert (report.restraint.cause, report.last_breach.reason) == ("CPUTax", "CPUTax")
    cpu_s = target.finish()
    rig.stop()

    intervals = rig.profiles["t"].intervals
    assert sum(each.duration_ns for each in intervals if each.frequency_hz == 9973) <= 2e9
    sampled_s = sum(each.ledger.recorded / each.frequency_hz for each in intervals)
    assert sampled_s == cpu_s.seconds(rel=0.05)


@not_emulated.TICK_COST
def test_a_slowdown_budget_throttles_and_the_rate_climbs_back_when_there_is_room(rig, yard):
    slowdown = target_slowdown(cost_at_full_rate(rig, yard))
    target = yard.start("app", "split")
    rig.apply(t=budgeted("Throttle", slowdown=format_percent(slowdown / 3)))
    rig.wait(lambda: rig.report("t").restraint.cause == "TargetSlowdown")
    assert rig.report("t").frequency_hz < 9973 / 2

    target.kill()
    rig.wait(lambda: not rig.report("t").HasField("restraint"), "the climb")
    assert rig.report("t").frequency_hz == 9973


def test_where_no_rate_fits_that_is_said(rig, yard):
    yard.start("app", "split")
    rig.apply(p=budgeted("Throttle", tax="0.0001%"))
    rig.wait(lambda: rig.report("p").restraint.no_rate_fits)
    assert rig.report("p").frequency_hz == 2


def test_suspend_closes_the_timer_until_the_spec_changes(rig, yard):
    yard.start("app", "split")
    rig.apply(p=budgeted("Suspend", tax="0.01%"))
    rig.wait(lambda: rig.report("p").state == "BudgetSuspended")
    assert descriptors(kind="perf_event") == 0
    assert cpu_tax(rig.report("p").restraint.suspended_for.measurement) > 0.0001

    rig.apply(neighbour=budgeted("Flag", hz=19))
    assert rig.report("p").state == "BudgetSuspended"
    rig.apply(p=budgeted("Suspend", hz=97))
    rig.wait_for_samples("p", 100)
    assert rig.report("p").last_breach.budget == "0.01%"


@not_emulated.TICK_COST
def test_the_nodes_ceiling_throttles_the_lowest_priority_whatever_its_action(yard):
    with Rig(yard.root) as rig:
        full_tax = cpu_tax(cost_at_full_rate(rig, yard))

    yard.start("app", "split")
    with Rig(yard.root, max_node_tax=0.7 * full_tax) as rig:
        rig.apply(
            low=budgeted("Flag", priority=-1),
            rider=budgeted("Suspend", priority=-1),
            high=budgeted("Flag", hz=997, priority=1),
        )
        rig.wait(lambda: rig.report("low").restraint.cause == "NodeCeiling")
        rates = {each.uid: each.frequency_hz for each in rig.snapshot.report.policies}
        assert rates["low"] == rates["rider"] < 0.7 * 9973
        assert rates["high"] == 997
