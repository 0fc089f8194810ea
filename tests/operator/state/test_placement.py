"""Matched nodes under --agent-daemonset."""

import pytest

from fleetprof_operator.state.placement import Fit, Placement, Taint
from tests.support.simulated_fleet import GRACE_S, SimulatedFleet

GPU = {"key": "gpu", "value": "yes", "effect": "NoSchedule"}


def placement(**pod):
    return Placement.of({"spec": {"template": {"spec": pod}}})


def affinity(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return {"affinity": {"nodeAffinity": required}}


def term(key, operator, *values, on="matchExpressions"):
    return {on: [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("pod", "runs"),
    [
        ({}, True),
        ({"nodeSelector": {"pool": "web"}}, True),
        ({"nodeSelector": {"pool": "web", "zone": "a"}}, False),
        ({"nodeName": "other"}, False),
        (affinity(term("pool", "In", "db"), term("pool", "Exists")), True),
        (affinity(term("pool", "Exists")) | {"nodeSelector": {"pool": "db"}}, False),
        (affinity(term("zone", "NotIn", "a")), True),
        (affinity(term("pool", "DoesNotExist")), False),
        (affinity(term("cores", "Gt", "7")), True),
        (affinity(term("cores", "Lt", "8")), False),
        (affinity(term("pool", "Lt", "8")), False),
        (affinity(term("metadata.name", "In", "n", on="matchFields")), True),
        (
            affinity(
                term("pool", "Exists") | term("metadata.name", "NotIn", "n", on="matchFields")
            ),
            False,
        ),
        (affinity({}), False),
    ],
)
def test_selectors_and_affinity(pod, runs):
    fit = placement(**pod).fit("n", {"pool": "web", "cores": "8"}, ())
    assert fit is (Fit.RUNS if runs else Fit.NEVER)


@pytest.mark.parametrize(
    ("taint", "toleration", "fit"),
    [
        ("gpu=yes:NoSchedule", None, Fit.STAYS),
        ("gpu=yes:NoExecute", None, Fit.NEVER),
        ("gpu=yes:PreferNoSchedule", None, Fit.RUNS),
        ("gpu=yes:NoExecute", {"operator": "Exists"}, Fit.RUNS),
        ("gpu=yes:NoExecute", {"key": "gpu", "value": "yes"}, Fit.RUNS),
        ("gpu=yes:NoExecute", {"key": "gpu"}, Fit.NEVER),
        ("gpu=yes:NoExecute", {"operator": "Exists", "effect": "NoSchedule"}, Fit.NEVER),
        ("gpu=yes:NoSchedule", {"key": "tpu", "operator": "Exists"}, Fit.STAYS),
        ("node.kubernetes.io/unschedulable=:NoSchedule", None, Fit.RUNS),
        ("node.kubernetes.io/unreachable=:NoExecute", None, Fit.RUNS),
        ("node.kubernetes.io/network-unavailable=:NoSchedule", None, Fit.STAYS),
    ],
)
def test_taints_against_tolerations(taint, toleration, fit):
    taints = [Taint(*taint.replace("=", ":").split(":"))]
    assert placement(tolerations=toleration and [toleration]).fit("n", {}, taints) is fit


@pytest.fixture
def sim():
    made = SimulatedFleet("a")
    made.fleet.put_placement(placement(), made.now_s)
    made.apply()
    made.report("a")
    return made


def ready_and_matched(sim):
    return sim.verdict("Ready"), sim.status().summary.matched_nodes


def test_a_tainted_node_is_not_waited_for_until_the_agent_tolerates_it(sim):
    sim.node("tainted", spec={"taints": [GPU]})
    sim.wait(2 * GRACE_S)
    sim.report("a")
    assert ready_and_matched(sim) == ("True/Profiling", 1)
    sim.fleet.put_placement(placement(tolerations=[GPU]), sim.now_s)
    assert ready_and_matched(sim) == ("True/Profiling", 2)
    sim.wait(GRACE_S + 1)
    sim.report("a")
    assert ready_and_matched(sim) == ("False/AgentMissing", 2)


def test_an_agent_that_a_new_taint_leaves_in_place_counts_until_it_goes(sim):
    sim.node("a", spec={"taints": [GPU]})
    assert (ready_and_matched(sim), len(sim.assigned("a"))) == (("True/Profiling", 1), 1)
    sim.restart_operator()
    sim.fleet.put_placement(placement(), sim.now_s)
    assert ready_and_matched(sim) == ("True/Profiling", 1)
    sim.report("a")
    assert ready_and_matched(sim) == ("True/Profiling", 1)
    sim.disconnect("a")
    sim.wait(2 * GRACE_S)
    assert ready_and_matched(sim) == ("True/NoNodes", 0)
