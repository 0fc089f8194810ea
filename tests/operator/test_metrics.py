"""The operator's metrics for each policy, and the example alert rules under the real promtool."""

from pathlib import Path

import pytest
import yaml
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from fleetprof_operator.metrics import Metrics
from fleetprof_operator.status.policy_metrics import MAX_POLICIES, PolicyMetrics
from fleetprof_operator.status.policy_status import policy_status
from tests.support.overviews import slowed, stepped_down
from tests.support.scripted_agent import breach, measurement
from tests.support.simulated_fleet import SimulatedFleet
from tools import host
from tools.promtool import find_promtool

ALERTS = Path(__file__).parents[2] / "examples" / "alerts"


class AllMetrics(Metrics):
    def __init__(self):
        super().__init__()
        self.by_policy = PolicyMetrics(self.registry)


def scrape(simulated, metrics=None):
    """After one sweep: each policy's series by name, then by the values of its other labels."""
    metrics, fleet, now = metrics or AllMetrics(), simulated.fleet, simulated.now
    metrics.by_policy.choose(fleet)
    for uid, policy in fleet.policies.items():
        metrics.by_policy.observe(fleet, policy, policy_status(fleet, uid, now), now.s)
    found = {}
    for family in text_string_to_metric_families(generate_latest(metrics.registry).decode()):
        for name, labels, value, *_ in family.samples:
            key = name.removeprefix("fleetprof_operator_").removeprefix("policy_")
            series = found.setdefault(labels.pop("policy", None), {})
            series[" ".join([key, *(labels[label] for label in sorted(labels)[::-1])])] = value
    return found


def test_a_policy_s_series_have_the_worst_of_its_nodes():
    fleet = SimulatedFleet("a", "b", "c", "d", "silent")
    fleet.apply(sampling={"frequencyHz": 997}, budget={"maxDropRate": "2%"})
    fleet.report("a", tax=0.03)
    fleet.report("b", measurement=measurement(recorded=75, map_full=25))
    fleet.report("c", "d", **stepped_down(397))
    series = scrape(fleet)["p"]
    conditions = {key for key in series if key.startswith("status_condition")}
    assert {key.split(maxsplit=1)[1] for key in conditions if series[key]} == {
        *("Ready False", "Reconciling True", "Stalled False", "AliasingRisk False"),
        *("OverBudget True", "SamplesDropped True", "Throttled True"),
    }
    assert {key: series[key] for key in series.keys() - conditions} == {
        "worst_cpu_tax_ratio": 0.03,
        "worst_target_slowdown_ratio": 0.01,
        "worst_drop_ratio": 0.25,
        "budget_ratio cpu_tax": 0.01,
        "budget_ratio target_slowdown": 0.05,
        "budget_ratio drop_rate": 0.02,
        "requested_frequency_hertz": 997,
        "targets": 4,
        "matched_nodes": 5,
        "profiling_nodes": 4,
        "unmeasured_nodes": 1,
        "over_budget_nodes": 1,
        "dropping_nodes": 1,
        "throttled_nodes": 2,
        "last_breach_timestamp_seconds CPUTax": pytest.approx(
            fleet.now.wall.timestamp() - 5, abs=1
        ),
    }


def test_more_nodes_make_no_more_series_and_hide_no_slowdown():
    def series_of(count):
        nodes = [f"n{number}" for number in range(count)]
        fleet = SimulatedFleet(*nodes)
        fleet.apply()
        fleet.report(*nodes, measurement=slowed(0.001, tax=0.005))
        fleet.report(nodes[-1], measurement=slowed(0.04, tax=0.0001))
        return scrape(fleet)["p"]

    small, large = series_of(2), series_of(100)
    assert small.keys() == large.keys()
    assert large["worst_target_slowdown_ratio"] == 0.04


@pytest.mark.parametrize("cause", [lambda fleet: fleet.wait(31), lambda fleet: fleet.apply()])
def test_a_figure_that_is_stale_or_of_an_old_generation_has_no_series(cause):
    fleet, metrics = SimulatedFleet("a"), AllMetrics()
    fleet.apply()
    fleet.report("a", measurement=slowed(0.001))
    assert sum(key.startswith("worst_") for key in scrape(fleet, metrics)["p"]) == 3
    cause(fleet)
    series = scrape(fleet, metrics)["p"]
    assert not [key for key in series if key.startswith("worst_")]
    assert series["status_condition OverBudget Unknown"] == 1


def test_an_agent_cannot_make_up_label_values():
    fleet = SimulatedFleet("a")
    fleet.apply()
    fleet.report("a", last_breach=breach(reason="MadeUp123"))
    assert "last_breach_timestamp_seconds Other" in scrape(fleet)["p"]


def test_only_the_oldest_policies_have_series_and_a_deleted_one_makes_room():
    fleet, metrics = SimulatedFleet(), AllMetrics()
    names = [f"{'p' * 240}-{999 - number}" for number in range(MAX_POLICIES)]
    for name in (*names, "next", "last"):
        fleet.apply(name)
    found = scrape(fleet, metrics)
    assert found.pop(None)["policies_without_metrics"] == 2
    assert [len(label) for label in found] == [63] * MAX_POLICIES

    fleet.fleet.remove_policy(names[0])
    after = scrape(fleet, metrics)
    assert after.pop(None)["policies_without_metrics"] == 1
    assert (len(after), after.keys() - found.keys()) == (MAX_POLICIES, {"next"})


@pytest.mark.promtool
@pytest.mark.parametrize(("verb", "file"), [("check", "rules.yaml"), ("test", "rules_test.yaml")])
def test_promtool_accepts_the_rules(verb, file):
    run = host.run([find_promtool(), verb, "rules", ALERTS / file], check=False)
    assert (run.returncode, "FAILED" in run.stdout + run.stderr) == (0, False), run


def test_each_alert_is_documented_and_tested_both_firing_and_quiet():
    groups = yaml.safe_load((ALERTS / "rules.yaml").read_text())["groups"]
    names = [rule["alert"] for group in groups for rule in group["rules"]]
    tests = yaml.safe_load((ALERTS / "rules_test.yaml").read_text())["tests"]
    cases = {(c["alertname"], bool(c["exp_alerts"])) for t in tests for c in t["alert_rule_test"]}
    assert cases == {(name, fires) for name in names for fires in (True, False)}
    manual = (ALERTS.parents[1] / "docs/reference/metrics.md").read_text()
    assert [name for name in names if f"| `{name}` |" not in manual] == []
