"""`fleetprof status` on the real API server, with the real operator and scripted agents."""

import contextlib
import json
import os
import pty
import re
import signal
import subprocess
import threading

import pytest

from fleetprof.api.agent_pb2 import Export
from fleetprof_client.kube import cluster as client
from tests.support.cli import FLEETPROF, fleetprof
from tests.support.operator import Operator
from tests.support.overviews import stepped_down
from tests.support.policies import apply_policy, profiling_node, wait_for_status
from tests.support.scripted_agent import ScriptedAgent, measurement, obedient
from tests.support.waiting import wait_for

NODES = ("worker-1", "worker-2")
SCRIPTS = {
    ("lossy", "worker-2"): {"measurement": measurement(recorded=800, map_full=200)},
    ("held", "worker-1"): stepped_down(397),
    ("held", "worker-2"): stepped_down(397),
}


@pytest.fixture(scope="module")
def fleet(cluster):
    cluster.reset()
    with contextlib.ExitStack() as stack:
        for node in NODES:
            cluster.add_node(node)
        operator = stack.enter_context(Operator(cluster, "--resync=1s"))
        for node in NODES:

            def script(policy, node=node):
                return obedient(policy, **SCRIPTS.get((policy.name, node), {}))

            stack.enter_context(ScriptedAgent(operator.target, node, script))
        slow = {"collection": {"interval": "10s"}}
        apply_policy(cluster, "cheap", **slow)
        apply_policy(cluster, "lossy", **slow)
        apply_policy(cluster, "costly", sampling={"frequencyHz": 997}, **slow)
        apply_policy(cluster, "held", sampling={"frequencyHz": 997}, **slow)
        wait_for_status(cluster, "cheap", Ready="True", OverBudget="False")
        wait_for_status(cluster, "lossy", SamplesDropped="True", OverBudget="False")
        wait_for_status(cluster, "costly", Ready="True", OverBudget="True")
        wait_for_status(cluster, "held", Throttled="True", OverBudget="False")
        wait_for(lambda: all(measured_policies(cluster, node) == 4 for node in NODES))
        yield cluster
    cluster.reset()


def measured_policies(cluster, node):
    body = profiling_node(cluster, node)
    return body and sum("cpuTax" in entry for entry in body["status"]["policies"])


def environment(cluster, **more):
    inherited = {key: value for key, value in os.environ.items() if key != "COLUMNS"}
    return inherited | cluster.environment | more


def status(cluster, *arguments):
    return fleetprof("status", *arguments, under=cluster.command([]), env=environment(cluster))


@contextlib.contextmanager
def watching(cluster, *arguments, terminal=False, ends_by=signal.SIGINT):
    """Yields all that it has printed so far. On the way out, the signal must end it cleanly."""
    reader, writer = pty.openpty() if terminal else os.pipe()
    output = bytearray()

    def drain():
        with contextlib.suppress(OSError):
            while data := os.read(reader, 1 << 16):
                output.extend(data)

    argv = cluster.command([*FLEETPROF, "status", "--watch", *arguments])
    env = environment(cluster, TERM="xterm", COLUMNS="80", LINES="24") if terminal else None
    with subprocess.Popen(
        argv, stdout=writer, stderr=subprocess.PIPE, env=env or environment(cluster)
    ) as process:
        os.close(writer)
        thread = threading.Thread(target=drain)
        thread.start()
        try:
            yield lambda: output.decode(errors="replace")
            process.send_signal(ends_by)
            assert (process.wait(60), process.stderr.read()) == (0, b"")
        finally:
            process.kill()
            thread.join()
            os.close(reader)
            print(output.decode(errors="replace"))


def test_the_fleet_is_shown_worst_first_and_flagged(fleet):
    result = status(fleet, "-n", "anything")
    assert (result.returncode, result.stderr) == (3, "")
    assert [line.split() for line in result.stdout.splitlines()[1:5]] == [
        ["costly", "OverBudget", "2/2", "1.99%>1%", "-/5%", "0%/0%", "997/997"],
        ["lossy", "Dropping", "2/2", "0.1%/1%", "-/5%", "20%>0%", "19/19"],
        ["held", "Throttled", "2/2", "0.8%/1%", "1%/5%", "0%/0%", "397/997"],
        ["cheap", "OK", "2/2", "0.038%/1%", "-/5%", "0%/0%", "19/19"],
    ]
    for words in ("would fit", "CPU 1: 200 mapFull", "Last breach: ", "Flagged: costly, lossy."):
        assert words in result.stdout
    assert "\x1b" not in result.stdout


def test_json_has_the_figures_as_numbers(fleet):
    result = status(fleet, "pp/lossy", "--json")
    document = json.loads(result.stdout)
    assert (result.returncode, document["exitCode"], document["version"]) == (3, 3, 1)
    [policy] = document["policies"]
    assert (policy["worst"]["dropRate"], policy["budget"]["cpuTax"]) == (0.2, 0.01)
    assert [message["reason"] for message in policy["messages"]] == ["MapFull"]
    worst, other = policy["nodes"]
    assert (worst["name"], other["verdict"]) == ("worker-2", "OK")
    assert worst["dropsByCPU"] == [
        {"cpu": 1, "mapFull": 200, "bufferFull": 0, "missed": 0, "unwritten": 0}
    ]


def test_a_closed_pipe_keeps_the_exit_code(fleet):
    reader, writer = os.pipe()
    os.close(reader)
    argv = fleet.command([*FLEETPROF, "status"])
    with os.fdopen(writer) as closed:
        result = subprocess.run(
            argv, stdout=closed, stderr=subprocess.PIPE, env=environment(fleet), check=False
        )
    assert (result.returncode, result.stderr) == (3, b"")


def test_a_list_comes_in_pages(fleet, monkeypatch):
    monkeypatch.setattr(client, "PAGE_SIZE", 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with fleet.entered():
        pages = list(client.Cluster(str(fleet.kubeconfig), None).pages("profilingpolicies"))
    names = [[item["metadata"]["name"] for item in page.items] for page in pages]
    assert names == [["cheap", "costly", "held"], ["lossy"]]


@pytest.mark.parametrize(
    ("fields", "reached", "code", "ending"),
    [
        ({"state": "NoTargets", "targets": 0}, {"Ready": "True/NoTargets"}, 1, "Matching nothing"),
        ({"export": Export(failed=True, reason="Refused")}, {"ExportFailed": "True"}, 3, "Flagged"),
    ],
    ids=["no targets", "export"],
)
def test_a_gate_fails_a_policy_whose_profiles_get_nowhere(fleet, fields, reached, code, ending):
    SCRIPTS.update({("futile", node): fields for node in NODES})
    apply_policy(fleet, "futile")
    try:
        wait_for_status(fleet, "futile", OverBudget="False", **reached)
        result = status(fleet, "futile", "--wait=100ms")
    finally:
        fleet.kubectl("delete", "pp", "futile")
    assert (result.returncode, result.stdout.splitlines()[-1]) == (code, f"{ending}: futile.")


def test_a_gate_passes_only_once_there_is_a_measurement(fleet):
    SCRIPTS["fresh", "worker-2"] = {"measurement": None}
    apply_policy(fleet, "fresh")
    wait_for_status(fleet, "fresh", Ready="True", OverBudget="Unknown")
    result = status(fleet, "fresh", "--wait=100ms")
    assert result.returncode == 1
    assert result.stdout.endswith("No verdict: fresh.\n")
    assert "worker-2 has not measured a whole interval" in result.stdout

    def measures_once_the_command_is_watching():
        watches = r'apiserver_longrunning_requests{.*"profilingnodes".*"WATCH".*} 1'
        wait_for(lambda: re.search(watches, fleet.kubectl("get", "--raw=/metrics").stdout))
        del SCRIPTS["fresh", "worker-2"]

    threading.Thread(target=measures_once_the_command_is_watching).start()
    assert status(fleet, "fresh", "--wait=2m").returncode == 0
    fleet.kubectl("delete", "pp", "fresh")


def test_every_kind_of_watch_outlasts_a_restart_of_the_api_server(fleet):
    def events():
        whole_lines = as_json().split("\n")[:-1]
        return [(e["event"], e.get("policy"), e.get("node")) for e in map(json.loads, whole_lines)]

    def frame():
        return screen().rpartition("\x1b[H")[2]

    apply_policy(fleet, "passing")
    with (
        watching(fleet, "costly") as stream,
        watching(fleet, "--json", ends_by=signal.SIGTERM) as as_json,
        watching(fleet, terminal=True) as screen,
    ):
        wait_for(lambda: "Flagged: costly." in stream() and "more below" in frame(), 60)
        wait_for(lambda: ("current", None, None) in events(), 60)
        assert ("changed", "lossy", "worker-2") in events()
        visible = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", frame()).split("\r\n")
        assert len(visible) <= 24
        assert max(map(len, visible)) <= 80

        fleet.restart_api_server()
        fleet.kubectl("delete", "pp", "passing")
        apply_policy(fleet, "costly", sampling={"frequencyHz": 97})
        wait_for(lambda: "pp/costly OK tax=0.194%/1%" in stream(), 90)
        wait_for(lambda: "Current again." in stream(), 60)
        assert "Not current, retrying: cannot reach the API server" in stream()
        wait_for(lambda: ("deleted", "passing", None) in events(), 60)
        assert ("lost", None, None) in events()
        wait_for(lambda: "Flagged: lossy." in frame() and "Not current" not in frame(), 60)
        assert "Not current" in screen()
    assert "\x1b[?1049l" in frame()  # The terminal has its own screen back,
    assert "\x1b[?25h" in frame()  # and its cursor.
