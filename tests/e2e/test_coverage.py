"""What a user is told of a node that loses samples, and what a reinstalled agent runs."""

import subprocess

import pytest

from tests.support.agent import NODE, Agent
from tests.support.cli import after, fleetprof
from tests.support.engine import spec
from tests.support.policies import apply_policy, conditions, wait_for_status
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
GENEROUS = {"budget": {"maxCPUTax": "50%"}}


def test_a_read_only_disk_shows_in_conditions_status_and_metrics(
    cluster, operator, workloads, tmp_path
):
    (state := tmp_path / "state").mkdir()
    workloads.start("app", "split")
    with Agent(
        cluster, NODE, workloads.root, state, after(f"mount --bind -o ro {state} {state}")
    ) as agent:
        apply_policy(cluster, "p", **spec(97, cgroups=[workloads.path("app")], more=GENEROUS))
        status = wait_for_status(cluster, "p", SamplesDropped="True")
        dropped = conditions(status)["SamplesDropped"]
        assert (dropped["reason"], "is read-only" in dropped["message"]) == ("Unwritten", True)
        assert status["nodes"][0]["samples"]["dropped"]["unwritten"] > 0
        assert agent.metric("ticks_total", outcome="unwritten") > 0
        told = fleetprof("status", f"--kubeconfig={cluster.kubeconfig}", under=cluster.command([]))
        assert told.returncode != 0
        assert "read-only" in told.stdout

        remount = ["nsenter", "-m", "-t", str(agent.pid), "mount", "-o", "remount,bind,rw", state]
        subprocess.run(remount, check=True)
        wait_for_status(cluster, "p", SamplesDropped="False")


def test_a_restarted_agent_goes_on_alone_and_a_reinstalled_one_does_not(
    cluster, operator, workloads, tmp_path
):
    """The tokens are the API server's own. Nothing listens where these agents dial."""
    workloads.start("app", "split")
    state, token = tmp_path / "state", tmp_path / "token"
    with Agent(cluster, NODE, workloads.root, state):
        apply_policy(cluster, "p", **spec(cgroups=[workloads.path("app")], more=GENEROUS))
        wait_for_status(cluster, "p", Ready="True")
    operator.stop()
    ca = cluster.folder / "pki" / "ca.crt"
    flags = ("--tls-name", "operator", "--ca-file", ca, "--token-file", token)

    def runs_it():
        token.write_text(cluster.kubectl("create", "token", "agents").stdout)
        with Agent(cluster, NODE, workloads.root, state, flags=flags) as agent:
            wait_for(lambda: agent.records("no operator; sampling goes on as assigned"))
            return [each["state"] for each in agent.records("policy changed")] == ["Profiling"]

    cluster.kubectl("create", "serviceaccount", "agents")
    assert runs_it(), "what was stored with no installation's name is taken for this one's"
    assert runs_it()
    cluster.kubectl("delete", "serviceaccount", "agents")
    cluster.kubectl("create", "serviceaccount", "agents")
    assert not runs_it()
    cluster.kubectl("delete", "serviceaccount", "agents")
