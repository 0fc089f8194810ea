"""What the two real daemons serve, held against promtool, the alert rules and the manual."""

import json
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.agent import Agent
from tests.support.cli import fleetprof
from tests.support.engine import spec
from tests.support.exporting import config_file
from tests.support.manual import documented_metrics
from tests.support.operator import Operator
from tests.support.policies import apply_policy, wait_for_status
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads
from tools import host
from tools.promtool import find_promtool

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
ROOT = Path(__file__).parents[2]
NODE = "worker-1"
TENANTS_ONLY = {"policy_namespace"}
# Only a host that lacks something has a series of it.
MAY_BE_EMPTY = {"fleetprof_agent_problem"}


@pytest.fixture(scope="module")
def daemons(cluster, tmp_path_factory):
    """One policy is within its budget, and one has breached it and is throttled."""
    cluster.reset()
    cluster.add_node(NODE)
    state = tmp_path_factory.mktemp("agent")
    nobody = {"name": "otel", "protocol": "otlp-http", "endpoint": "http://127.0.0.1:4318"}
    flags = ("--export-config", config_file(state, nobody, flushTimeout="1s"))
    with (
        Workloads() as workloads,
        Operator(cluster) as operator,
        Agent(cluster, NODE, workloads.root, state, flags=flags) as agent,
    ):
        workloads.start("app", "deep", 30)
        for name, budget in (("cheap", "50%"), ("held", "0.001%")):
            more = {
                "budget": {"maxCPUTax": budget, "maxTargetSlowdown": "90%", "maxDropRate": "90%"}
            }
            more["budget"]["action"], more["priority"] = "Throttle", int(name == "cheap")
            apply_policy(cluster, name, **spec(hz=97, cgroups=[workloads.path("app")], more=more))
        wait_for_status(cluster, "held", lambda status: "lastBreach" in status, Throttled="True")
        yield operator, agent
    cluster.reset()


@pytest.fixture(scope="module")
def texts(daemons):
    def with_a_slowdown():
        served = [daemon.probe("/metrics")[1] for daemon in daemons]
        has_failed = "export_failures_total{" in served[1]
        return (
            has_failed
            and all('target_slowdown_ratio{policy="cheap"' in text for text in served)
            and served
        )

    return wait_for(with_a_slowdown, 60)


@pytest.fixture(scope="module")
def served(texts):
    """The labels of each series, by the metric's name."""
    found = {}
    for family in text_string_to_metric_families("".join(texts)):
        name = f"{family.name}_total" if family.type == "counter" else family.name
        if name.startswith("fleetprof_") and not name.endswith("_created"):
            found[name] = [sample.labels for sample in family.samples]
    return found


@pytest.mark.promtool
def test_promtool_finds_no_fault_in_either_daemon_s_metrics(texts):
    for text in texts:
        run = host.run([find_promtool(), "check", "metrics"], input=text, check=False)
        assert (run.returncode, run.stdout + run.stderr) == (0, "")


def test_every_selector_of_the_rules_matches_a_series_that_is_served(served):
    rules = (ROOT / "examples/alerts/rules.yaml").read_text()
    selectors = re.findall(r"(fleetprof_\w+)(?:\{(.*?)\})?", rules)
    assert len(selectors) > 20
    for name, matchers in selectors:
        wanted = set(re.findall(r'(\w+)="(.*?)"', matchers))
        assert name in served
        assert name in MAY_BE_EMPTY or any(wanted <= set(s.items()) for s in served[name]), name


def test_the_rules_tests_feed_series_with_the_labels_of_the_real_ones(served):
    tests = (ROOT / "examples/alerts/rules_test.yaml").read_text()
    inputs = re.findall(r"series: '(\w+)(.*)'", tests)
    assert len(inputs) > 20
    for name, labels in inputs:
        if name not in MAY_BE_EMPTY:
            fed = set(re.findall(r"(\w+)=", labels)) - {"instance", "namespace"}
            assert fed - TENANTS_ONLY == set(served[name][0]) - TENANTS_ONLY, name


def test_the_manual_has_every_metric_with_its_labels(served):
    documented = documented_metrics()
    assert documented.keys() == served.keys()
    for name, series in served.items():
        listed = documented[name] - TENANTS_ONLY
        assert all(set(labels) - {"le"} - TENANTS_ONLY == listed for labels in series), name
        assert not any(NODE in labels.values() for labels in series), name


def test_status_shows_the_real_agent_s_throttling(cluster, daemons):
    arguments = ("status", "held", "--json", "--wait=1m", "--kubeconfig", cluster.kubeconfig)
    result = fleetprof(*arguments, under=cluster.command(["env", "no_proxy=127.0.0.1"]))
    [policy] = json.loads(result.stdout)["policies"]
    assert (result.returncode, policy["lastBreach"]["node"]) == (3, NODE)
    assert "Throttled" in [message["type"] for message in policy["messages"]]
    assert policy["requestedFrequencyHz"] == 97


def test_a_deleted_policy_s_series_go(cluster, daemons, texts):
    assert all('policy="held"' in text for text in texts)
    cluster.kubectl("delete", "pp", "held")
    for daemon in daemons:
        wait_for(lambda d=daemon: 'policy="held"' not in d.probe("/metrics")[1])
        assert 'policy="cheap"' in daemon.probe("/metrics")[1]
