"""Budgets hold at once and for good, and only a policy's own cost decides. On the real kernel."""

import os
import re
import shutil
import time

import pytest

from benchmarks.bench import family, process_cpu_ns
from fleetprof.api.policy import parse_spec
from fleetprof.api.units import format_percent
from fleetprof.verdict.cost import over_budget
from fleetprof.verdict.figures import cpu_tax
from fleetprof_agent.collectors.oncpu import collector
from tests.support import not_emulated
from tests.support.engine import LiveEngine, spec

pytestmark = [pytest.mark.bpf, not_emulated.TICK_COST]


def budgeted(action, tax, hz=9973, interval="5m", **target):
    budget = {"action": action, "maxCPUTax": tax, "maxTargetSlowdown": "100%"}
    return spec(hz=hz, collection={"interval": interval}, more={"budget": budget}, **target)


def seconds_at(engine, name, rate_hz):
    intervals = engine.profiles[name].intervals
    return sum(each.duration_ns for each in intervals if each.frequency_hz == rate_hz) / 1e9


@pytest.mark.parametrize(
    ("action", "ceiling", "cause"),
    [("Throttle", 1, "CPUTax"), ("Suspend", 1, "CPUTax"), ("Flag", 0.01, "NodeCeiling")],
)
def test_a_long_interval_delays_no_restraint(workloads, action, ceiling, cause):
    workloads.start("app", "deep", 30)
    with LiveEngine(workloads.root, max_node_tax=ceiling) as engine:
        engine.apply(p=budgeted(action, "0.5%", all=True))
        engine.wait(lambda: engine.report("p").restraint.cause == cause)
    assert 0 < seconds_at(engine, "p", 9973) <= 5


def test_nor_does_a_node_that_is_too_busy_to_calibrate(engine, workloads, monkeypatch):
    """Injected fault: no reading is clean."""
    monkeypatch.setattr(collector, "read_tick_costs_ns", lambda *_: [])
    workloads.start("app", "deep", 30)
    engine.apply(p=budgeted("Throttle", "0.1%", all=True))
    engine.wait(lambda: engine.report("p").HasField("restraint"))
    engine.stop()
    assert 0 < seconds_at(engine, "p", 9973) <= 5


def test_nor_does_it_after_an_edit_or_when_the_target_comes_late(engine, workloads):
    workloads.start("app", "deep", 30)
    engine.apply(edited=budgeted("Throttle", "0.5%", hz=19, all=True))
    engine.apply(edited=budgeted("Throttle", "0.5%", all=True))
    engine.apply(late=budgeted("Throttle", "0.5%", cgroups=[workloads.path("late")]))
    engine.wait(lambda: engine.report("edited").HasField("restraint"))
    engine.wait(lambda: engine.report("late").HasField("measurement"), "a verdict long before 5m")
    workloads.start("late", "deep", 30)
    engine.wait(lambda: engine.report("late").HasField("restraint"))
    engine.stop()
    assert 0 < seconds_at(engine, "edited", 9973) <= 5
    assert 0 < seconds_at(engine, "late", 9973) <= 5


def test_following_the_advice_clears_the_flag_and_keeps_it_clear(engine, workloads):
    def settled(hz, tax):
        policy = budgeted("Flag", tax, hz, "1s", all=True)
        engine.apply(p=policy)
        engine.wait(lambda: engine.report("p").measurement.window_ns > 2.5e9)
        return over_budget("node", parse_spec(policy), engine.report("p"))

    for cpu in os.sched_getaffinity(0):
        workloads.start("app", "many", 10, cpu=cpu)
    settled(4999, "100%")
    budget = format_percent(cpu_tax(engine.report("p").measurement) / 5)
    flagged = settled(4999, budget)
    assert flagged.status == "True"

    advised_hz = int(re.search(r"(\d+) would fit", flagged.message)[1])
    engine.apply(p=budgeted("Flag", budget, advised_hz, "1s", all=True))
    engine.wait(lambda: engine.report("p").measurement.window_ns > 5.5e9)
    assert engine.report("p").last_breach.generation < engine.report("p").generation


def test_two_hundred_neighbours_change_no_verdict_and_cost_only_the_node(workloads):
    """Injected fault: the test's thread burns CPU as they come, as parsing them would."""
    workloads.start("app", "split")
    with LiveEngine(workloads.root, max_node_tax=0.05) as engine:
        engine.apply(p=budgeted("Throttle", "0.5%", 19, "1s", all=True))
        idle = budgeted("Flag", "1%", 19, "1s", cgroups=[workloads.path("none")])
        for batch in range(10):
            engine.apply(**{f"idle-{batch}-{n}": idle for n in range(20)})
            until_s = time.thread_time() + 0.1
            while time.thread_time() < until_s:
                pass
        engine.wait(lambda: engine.report("idle-9-19").measurement.window_ns > 2.5e9)
        report = engine.snapshot.report

    mine, *neighbours = report.policies
    assert not mine.HasField("restraint")
    assert not mine.HasField("last_breach")
    assert {cpu_tax(each.measurement) for each in neighbours} == {0}
    assert report.total.cost.agent_fixed_ns > 1e9


def test_new_binaries_are_in_the_tax_and_are_read_at_the_pace_of_the_ceiling(workloads, tmp_path):
    cpus, ceiling = os.cpu_count(), 0.05 / os.cpu_count()
    earlier = set(family(os.getpid()))
    with LiveEngine(workloads.root, max_node_tax=ceiling, preparation_pace=None) as engine:
        engine.apply(p=budgeted("Flag", "1%", 19, "1s", all=True))
        for number in range(25):
            binary = shutil.copy("/usr/bin/python3", tmp_path / f"python-{number}")
            workload = workloads.hold("ci", binary, "-c", "while 1: pass").go()
            time.sleep(0.3)
            workload.kill()
        worker_s = sum(map(process_cpu_ns, set(family(os.getpid())) - earlier)) / 1e9
        since_s = time.monotonic()
        engine.wait(lambda: engine.snapshot.taken_at_s > since_s + 1)
        report, total = engine.report("p"), engine.snapshot.report.total
        engine.stop(symbol_wait_s=0)

    minute_s = 60 * cpus
    assert 0.3 < worker_s < ceiling * minute_s
    assert cpu_tax(total) * minute_s > worker_s
    assert max(each.node_tax or 0 for each in engine.profiles["p"].intervals) * minute_s > worker_s
    assert report.measurement.cost.preparation_ns > 0
    assert not report.HasField("last_breach")
