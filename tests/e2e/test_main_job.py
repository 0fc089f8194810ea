"""kubectl, the API server, the operator, the agent and the kernel, all real."""

import json
import os
import signal
from pathlib import Path

import pytest

from fleetprof.profiles.pprof import read_profile
from fleetprof_agent.bpfload.libbpf import library
from tests.support.agent import NODE, Agent
from tests.support.cli import fleetprof
from tests.support.engine import by_leaf, by_pid, counts_of, descriptors, spec
from tests.support.policies import (
    apply_policy,
    conditions,
    events,
    manifest,
    profiling_node,
    wait_for_status,
)
from tests.support.waiting import wait_for

pytestmark = pytest.mark.bpf
GENEROUS = {"budget": {"maxCPUTax": "50%"}}


def timers(agent):
    return descriptors(agent.pid, "perf_event")


def wait_for_new_profile(agent, policy):
    known = set(agent.profiles(policy))
    return wait_for(lambda: set(agent.profiles(policy)) - known, what="a new profile").pop()


def bpf_program_ids(pid):
    texts = [Path(f"/proc/{pid}/fdinfo/{fd}") for fd in os.listdir(f"/proc/{pid}/fd")]
    lines = [line for path in texts if path.exists() for line in path.read_text().splitlines()]
    return {int(line.split()[1]) for line in lines if line.startswith("prog_id:")}


def test_a_costly_policy_is_flagged_until_its_rate_is_lowered(cluster, agent, workloads):
    workloads.start("app", "deep", 100)
    target = {"cgroups": [workloads.path("app")], "more": {"budget": {"maxCPUTax": "1%"}}}
    apply_policy(cluster, "cheap", **spec(hz=19, **target))
    apply_policy(cluster, "costly", **spec(hz=9973, depth=128, **target))

    cluster.kubectl("wait", "--for=condition=OverBudget", "pp/costly", "--timeout=60s")
    status = cluster.get("pp", "costly")["status"]
    message = conditions(status)["OverBudget"]["message"]
    assert NODE in message
    assert "would fit" in message
    assert min(status["nodes"][0]["microcores"][part] for part in ("interrupt", "bpf", "agent")) > 0
    wait_for_status(cluster, "cheap", Ready="True", OverBudget="False", SamplesDropped="False")
    rows = [line.split() for line in cluster.kubectl("get", "pp").stdout.splitlines()]
    table = {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[1:]}
    assert [table[name]["OVERBUDGET"] for name in ("cheap", "costly")] == ["False", "True"]
    assert by_leaf(counts_of(read_profile(wait_for_new_profile(agent, "costly"))))["leaf"] > 1000
    programs = bpf_program_ids(agent.pid)

    cluster.kubectl(
        "patch", "pp/costly", "--type=merge", "-p", '{"spec":{"sampling":{"frequencyHz":19}}}'
    )
    status = wait_for_status(cluster, "costly", Ready="True", OverBudget="False")
    assert status["nodes"][0]["frequencyHz"] == 19
    assert bpf_program_ids(agent.pid) == programs != set()
    assert ("Warning", "OverBudget") in events(cluster, "costly")
    # A calibration has a timer of its own for a moment.
    wait_for(lambda: timers(agent) == os.sysconf("SC_NPROCESSORS_ONLN"), what="one shared timer")
    assert "BTF" in profiling_node(cluster, NODE)["status"]["features"]

    cluster.kubectl("delete", "pp", "--all")
    wait_for(lambda: timers(agent) == 0, what="the timers to close")


def test_too_few_stacks_turn_samples_dropped_true_and_more_clear_it(cluster, agent, workloads):
    workloads.start("app", "many", 20)
    apply_policy(
        cluster,
        "p",
        **spec(all=True, collection={"maxStacks": 16, "autoGrow": False}, more=GENEROUS),
    )

    status = wait_for_status(cluster, "p", SamplesDropped="True/MapFull")
    message = conditions(status)["SamplesDropped"]["message"]
    assert all(part in message for part in (NODE, status["nodes"][0]["dropRate"], "maxStacks"))
    assert fleetprof("report", wait_for_new_profile(agent, "p")).returncode == 3
    assert agent.metric("ticks_total", policy="p", outcome="map_full") > 0

    apply_policy(cluster, "p", **spec(all=True, more=GENEROUS))
    status = wait_for_status(cluster, "p", SamplesDropped="False")
    assert status["nodes"][0]["dropRate"] == "0%"
    assert fleetprof("report", wait_for_new_profile(agent, "p")).returncode == 0


@pytest.mark.shares
def test_a_killed_agent_turns_unknown_and_leaves_nothing_in_the_kernel(cluster, agent, workloads):
    workloads.start("app", "split")
    apply_policy(cluster, "p", **spec(hz=97, all=True, more=GENEROUS))
    wait_for_status(cluster, "p", OverBudget="False")
    programs = bpf_program_ids(agent.pid)
    assert all(map(is_loaded, programs))

    agent.kill()
    status = wait_for_status(
        cluster, "p", OverBudget="Unknown", SamplesDropped="Unknown", Ready="False/AgentMissing"
    )
    assert "cpuTax" not in status["nodes"][0]
    wait_for(lambda: not any(map(is_loaded, programs)), what="the programs to go")

    agent.start()
    wait_for_status(cluster, "p", Ready="True", OverBudget="False")


def is_loaded(program_id):
    fd = library().bpf_prog_get_fd_by_id(program_id)
    if fd >= 0:
        os.close(fd)
    return fd >= 0


@pytest.mark.shares
def test_with_the_operator_killed_sampling_goes_on_even_across_an_agent_restart(
    cluster, operator, agent, workloads
):
    target = workloads.start("app", "split")
    by_name = {"nodeNames": [NODE], **GENEROUS}
    apply_policy(cluster, "lasting", **spec(hz=97, pids=[target.pid], more=by_name))
    apply_policy(cluster, "brief", **spec(hz=53, all=True, more={"duration": "8s", **GENEROUS}))
    wait_for_status(cluster, "lasting", Ready="True")
    wait_for_status(cluster, "brief", Ready="True")

    operator.kill()
    wait_for(lambda: agent.metric("connected") == 0, what="the agent to notice")
    wait_for_new_profile(agent, "lasting")
    agent.stop()
    assert agent.records("agent stopped")
    agent.start()
    profile = read_profile(wait_for_new_profile(agent, "lasting"))
    assert (profile.node, set(by_pid(counts_of(profile)))) == (NODE, {target.pid})
    wait_for(lambda: agent.metric("policy_state", policy="brief", state="Expired"), what="expiry")

    cluster.kubectl("delete", "pp", "lasting")
    operator.start()
    wait_for(lambda: timers(agent) == 0, what="the deleted policy to stop")
    wait_for_status(cluster, "brief", Ready="True/Expired")


@pytest.mark.shares
def test_labels_suspension_and_bad_edits(cluster, agent, workloads):
    workloads.start("app", "split")
    selecting = {"nodeSelector": {"matchLabels": {"pool": "web"}}, **GENEROUS}
    apply_policy(cluster, "p", **spec(all=True, more=selecting))
    wait_for_status(cluster, "p", Ready="True/Profiling")

    bad = json.dumps(manifest("p", spec(hz=0, all=True)))
    assert cluster.kubectl("apply", "--server-side", "-f", "-", input=bad, check=False).returncode
    assert read_profile(wait_for_new_profile(agent, "p")).intervals[0].frequency_hz == 997

    cluster.kubectl("label", "node", NODE, "pool=batch", "--overwrite")
    wait_for(lambda: timers(agent) == 0, what="the node to be deselected")
    cluster.kubectl("label", "node", NODE, "pool=web", "--overwrite")
    wait_for(lambda: timers(agent) > 0, what="the node to be selected again")

    apply_policy(cluster, "p", **spec(all=True, more={"suspend": True, **selecting}))
    wait_for_status(cluster, "p", Ready="True/Suspended")
    assert timers(agent) == 0


def test_sigterm_writes_the_open_interval_and_every_log_line_is_json(cluster, agent, workloads):
    apply_policy(cluster, "p", **spec(all=True, collection={"interval": "5m"}))
    wait_for_status(cluster, "p", Ready="True")
    cpu_s = workloads.start("app", "split", 0, 1).finish()
    assert agent.probe("/healthz")[0] == 200

    os.kill(agent.pid, signal.SIGTERM)
    wait_for(lambda: agent.pid is None, what="the agent to stop")
    paths = agent.profiles("p")  # A slow machine gets here after the short first interval.
    assert sum(read_profile(each).ledger.recorded for each in paths) == cpu_s.ticks(997, rel=0.05)
    assert {each.stat().st_mode & 0o777 for each in paths} == {0o600}
    assert [json.loads(line) for line in agent.log.splitlines()][-1]["message"] == "agent stopped"


@pytest.mark.shares
def test_an_agent_without_privileges_stays_up_and_says_why(cluster, operator, workloads, tmp_path):
    under = ("setpriv", "--bounding-set", "-bpf,-perfmon,-sys_admin")
    with Agent(cluster, NODE, workloads.root, tmp_path, under=under) as agent:
        apply_policy(cluster, "p", **spec(all=True))
        status = wait_for_status(cluster, "p", Ready="False/NoPrivileges", OverBudget="Unknown")
        assert "CAP_BPF" in conditions(status)["Ready"]["message"]
        assert agent.probe("/healthz")[0] == 200
