"""What the real agent, on the real kernel, says of the time that it did not sample."""

import json
import shutil
import signal
import subprocess
import time

import pytest

from tests.support.cli import after
from tests.support.engine import spec
from tests.support.live_node import Node
from tests.support.scripted_operator import ScriptedOperator
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads

pytestmark = [pytest.mark.bpf, pytest.mark.shares]
EVERY_SECOND = {"interval": "1s"}


@pytest.fixture
def start(tmp_path):
    """Its state folder is a mount of its own, which only the agent sees."""
    state, nodes = tmp_path / "state", []
    state.mkdir()

    def start_node(age_s=0, **specs):
        operator._created_s |= dict.fromkeys(specs, time.monotonic() - age_s)
        operator.assign(**{name: make(workloads) for name, make in specs.items()})
        nodes.append(Node(operator, workloads, tmp_path, after(f"mount --bind {state} {state}")))
        return nodes[0]

    with ScriptedOperator() as operator, Workloads() as workloads:
        yield start_node
        for node in nodes:
            node.stop(signal.SIGKILL)


def busy(workloads):
    workloads.start("busy", "split")
    return spec(97, cgroups=[workloads.path("busy")], collection=EVERY_SECOND)


def lost(node, policy, **fields):
    return {reason for _, _, reason in node.fetch(policy, **fields).losses}


def wait_for_samples(node, policy):
    wait_for(lambda: list(node.folder.glob(f"state/v1/profiles/{policy}/*"))[1:], 120)


def remount(node, how):
    enter = ["nsenter", "--mount", "--target", str(node.agent.pid)]
    argv = [*enter, "mount", "-o", f"remount,bind,{how}", node.folder / "state"]
    wait_for(lambda: subprocess.run(argv, check=False).returncode == 0)


def problems(node):
    return {each.reason: each.message for each in node.operator.report.host.problems}


def test_a_clean_stop_is_a_loss_for_as_long_as_it_lasts_and_only_where_a_target_ran(start):
    node = start()
    workloads, names = node.workloads, ("busy", "empty", "visited", "absent", "suspended")
    specs = {"busy": busy(workloads), "absent": spec(cgroups=[workloads.path("absent")])}
    specs |= {name: spec(cgroups=[workloads.cgroup(name)]) for name in ("empty", "visited")}
    specs["suspended"] = specs["busy"] | {"suspend": True}
    states = dict(zip(names, ["Profiling"] * 3 + ["NoTargets", "Suspended"], strict=True))
    node.operator.assign(**specs)
    node.wait_for_states(**states)

    signalled_s = time.monotonic()
    assert node.stop(signal.SIGTERM) == 0
    stopped_s = time.monotonic()
    workloads.start("visited", "split", 0, 0.1).finish()
    started_s = time.monotonic()
    node.start()
    node.wait_for_states(**states)
    back_s = time.monotonic()

    [gap] = [each for each in node.fetch("busy").end.gaps if each.reason == "AgentStopped"]
    assert gap.lost
    assert started_s - stopped_s < gap.from_age_s - gap.to_age_s < back_s - signalled_s
    stops = {name: "AgentStopped" in lost(node, name) for name in names}
    assert stops == dict(zip(names, (True, False, True, False, False), strict=True))
    assert [each[2] for each in node.fetch("suspended").gaps] == ["NotCreated", "Suspended"]


def test_a_policy_that_is_kept_from_running_has_lost_that_time(start):
    node = start()
    running = busy(node.workloads)
    budget = {"maxCPUTax": "0.01%", "action": "Suspend"}
    specs = {
        "dear": spec(997, **running["target"], collection=EVERY_SECOND) | {"budget": budget},
        "unknown": running | {"fromALaterRelease": True},
    }
    node.operator.assign(**specs)
    node.wait_for_states(dear="BudgetSuspended", unknown="Failed")
    crowd = {f"p{number}": spec(1, **running["target"]) for number in range(33)}
    node.operator.assign(**specs, **crowd)
    wait_for(lambda: node.operator.states().get("p32") == "Failed", 120)

    causes = {"dear": "BudgetSuspended", "unknown": "Failed", "p32": "NodeFull"}
    for name, cause in causes.items():
        last = node.fetch(name).end.gaps[-1]
        assert (last.reason, last.lost, last.to_age_s) == (cause, True, 0)
    assert node.fetch("unknown").end.gaps[-1].message == "AgentTooOld"


def test_an_emptied_state_folder_and_a_late_arrival_are_losses(start):
    node = start(age_s=2, busy=busy)
    wait_for_samples(node, "busy")
    assert lost(node, "busy") >= {"Unrecorded"}, "the policy is older than this node's first agent"

    state = node.folder / "state"
    (state / "v1").rename(node.folder / "gone")
    assert "Removed" in lost(node, "busy")
    wait_for((state / "v1/assignment.json").exists)
    node.stop(signal.SIGTERM)
    node.start()
    assert "Removed" in lost(node, "busy")

    node.operator.assign()
    node.wait_for_states()
    node.stop(signal.SIGTERM)
    shutil.rmtree(state / "v1")
    node.start()
    assert lost(node, "busy") == {"Unrecorded"}, "though the policy has been deleted"


def test_a_read_only_disk_is_named_in_the_report_and_in_answers_also_after_a_restart(start):
    node = start(busy=busy)
    wait_for_samples(node, "busy")
    remount(node, "ro")

    def unwritten():
        return sum(cpu.unwritten for cpu in node.operator.report.policies[0].measurement.cpus)

    wait_for(unwritten, 120, "lost samples in the report")
    wait_for(lambda: "read-only" in problems(node).get("StateNotWritable", ""))
    assert node.fetch("busy").losses[-1][1:] == (0, "ReadOnly")

    state = node.folder / "state"
    node.under = after(f"mount --bind -o ro {state} {state}")
    for folder in ("as it was left", "empty"):
        assert node.stop(signal.SIGTERM) == 0
        if folder == "empty":
            shutil.rmtree(state / "v1")
        node.start()
        node.wait_for_states(busy="Profiling")
        assert "read-only" in problems(node)["StateNotWritable"]
        assert lost(node, "busy") - {"Unrecorded", "Starting"} == {"ReadOnly"}

    remount(node, "rw")
    wait_for(lambda: "StateNotWritable" not in problems(node), 120)
    wait_for_samples(node, "busy")
    node.stop(signal.SIGKILL)
    node.under = ()
    node.start()
    assert "ReadOnly" in lost(node, "busy"), "the record is saved once it can be"


@pytest.mark.parametrize("operator", ["answers", pytest.param("is away", marks=pytest.mark.slow)])
def test_after_a_long_absence_the_operator_is_asked_before_stored_policies_run(start, operator):
    """Injected: the store's clock is put forward by an hour."""
    node = start(busy=busy)
    node.wait_for_states(busy="Profiling")
    node.stop(signal.SIGTERM)
    notes = json.loads((path := node.folder / "state/v1/window.json").read_text())
    notes["clock"][1] += 3600 * 10**9
    path.write_text(json.dumps(notes))

    def states():
        return [each["state"] for each in node.records() if each["message"] == "policy changed"]

    if operator == "answers":
        node.operator.assign()
        node.start()
        node.fetch("busy")
        assert states() == []
    else:
        node.operator.__exit__()
        began_s = time.monotonic()
        node.launch()
        wait_for(lambda: states() == ["Profiling"], 120)
        assert time.monotonic() - began_s > 30
