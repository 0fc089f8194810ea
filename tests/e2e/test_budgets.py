"""Budget actions from kubectl to the kernel and back."""

import pytest

from tests.support.cli import FLEETPROF
from tests.support.engine import spec
from tests.support.policies import apply_policy, conditions, wait_for_status
from tests.support.waiting import wait_for
from tools import host

pytestmark = pytest.mark.bpf


def acting(action, hz=9973):
    budget = {"maxCPUTax": "100%", "maxTargetSlowdown": "1%", "action": action}
    return spec(hz=hz, all=True, more={"budget": budget})


def status_command(cluster):
    argv = cluster.command([*FLEETPROF, "status", f"--kubeconfig={cluster.kubeconfig}"])
    return host.run(argv, check=False).returncode


def test_throttled_names_both_rates_and_the_breach_is_kept(cluster, agent, workloads):
    workloads.start("app", "deep", 30)
    apply_policy(cluster, "p", **acting("Throttle"))

    status = wait_for_status(cluster, "p", Ready="True", Throttled="True", OverBudget="False")
    [node] = status["nodes"]
    assert "9973 Hz" in conditions(status)["Throttled"]["message"]
    assert f"{node['frequencyHz']} Hz" in conditions(node)["Throttled"]["message"]
    assert float(node["targetSlowdown"][:-1]) <= 1
    assert (status["lastBreach"]["reason"], status["lastBreach"]["node"]) == (
        "TargetSlowdown",
        node["name"],
    )
    assert agent.metric("restrained", policy="p", cause="TargetSlowdown") == 1


def test_a_suspension_holds_with_the_operator_away_and_across_a_restart(
    cluster, operator, agent, workloads
):
    apply_policy(cluster, "p", **acting("Suspend"))
    wait_for_status(cluster, "p", Ready="True/Profiling")
    operator.kill()
    workloads.start("app", "deep", 30)

    def suspended():
        return agent.metric("policy_state", policy="p", state="BudgetSuspended")

    wait_for(suspended, what="the suspension")
    agent.kill()
    agent.start()
    assert suspended()
    assert agent.metric("timers") == agent.metric("ticks_total") == 0

    operator.start()
    status = wait_for_status(
        cluster, "p", Ready="True/BudgetSuspended", OverBudget="True", Throttled="True"
    )
    assert status_command(cluster) == 3

    apply_policy(cluster, "p", **acting("Suspend", hz=19))
    resumed = wait_for_status(cluster, "p", Ready="True/Profiling", OverBudget="False")
    assert resumed["lastBreach"] == status["lastBreach"]
    wait_for(lambda: status_command(cluster) == 0, what="a clean status")
