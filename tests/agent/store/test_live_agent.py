"""The real agent on the real kernel, asked by a scripted operator."""

import os
import signal
import time
from collections import Counter
from pathlib import Path

import pytest

from fleetprof.coverage.stored import Stored
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.packed.writer import encode
from tests.support.engine import by_leaf, by_pid, spec
from tests.support.live_node import Node
from tests.support.scripted_operator import ScriptedOperator
from tests.support.store import HOUR, at, fetch_of
from tests.support.waiting import wait_for
from tests.support.workloads import Workloads

pytestmark = [pytest.mark.bpf, pytest.mark.shares]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with ScriptedOperator() as operator, Workloads() as workloads:
        made = Node(operator, workloads, tmp_path_factory.mktemp("node"))
        yield made
        made.stop(signal.SIGKILL)


def test_a_process_that_just_ended_is_there_whole_and_outlives_its_policy(node):
    assert "Fetch" in node.operator.report.host.features
    node.profile("whole")
    workload = node.workloads.start("whole", "split", 0, 1)
    workload.finish()
    answer = node.fetch("whole")
    assert by_leaf(answer.counts).most_common(1)[0][0].isidentifier()
    assert answer.losses == []
    assert answer.end.gaps[-1].to_age_s > 0, "the profile reaches the moment of asking"
    assert not node.operator.report.policies[0].HasField("measurement"), "the interval is open"

    node.operator.assign()
    node.wait_for_states()
    assert node.fetch("whole").counts == answer.counts
    assert 'window_queries_total{outcome="Answered"}' in node.get("/metrics")

    assert node.stop(signal.SIGTERM) == 0
    assert by_pid(answer.counts)[workload.pid] == node.reference_count(workload.pid) > 30
    node.start()


@pytest.mark.parametrize("hangs_up_on", ["the upload", "the stream"])
def test_a_query_ends_when_the_operator_hangs_up(node, hangs_up_on):
    """Injected fault: a FIFO in a profile's place, on which the query waits for ever."""
    name = hangs_up_on.replace(" ", "-")
    node.profile(name)
    node.fetch(name)
    [path] = (node.folder / "state/v1/profiles" / name).iterdir()
    path.unlink()
    os.mkfifo(path)
    upload = node.operator.fetch(fetch_of(name))
    [reader] = wait_for(node.readers)
    wait_for(lambda: upload.context)
    upload.context.cancel() if hangs_up_on == "the upload" else node.operator.hang_up()
    wait_for(lambda: not Path(f"/proc/{reader}").exists(), what="the reader to be reaped")
    assert node.fetch("another").end.bytes == 0
    assert [each for each in node.records() if each["level"] == "error"] == []


def test_sigterm_loses_nothing_and_sigkill_is_shown_as_a_loss(node):
    node.profile("stopped")
    workload = node.workloads.start("stopped", "split", 0, 0.5)
    workload.finish()
    assert node.stop(signal.SIGTERM) == 0
    reference_count = node.reference_count(workload.pid)
    node.start()
    node.wait_for_states(stopped="Profiling", reference="Profiling")
    answer = node.fetch("stopped")
    assert by_pid(answer.counts)[workload.pid] == reference_count > 10
    assert answer.losses == []

    node.stop(signal.SIGKILL)
    node.start()
    later = node.fetch("stopped")
    assert later.counts == answer.counts
    assert [reason for _, _, reason in later.losses] == ["Interrupted"]


def test_a_block_that_is_still_going_on_is_there(node):
    more = {"profiles": ["OnCPU", "OffCPU"]}
    target = [node.workloads.cgroup("both")]
    node.operator.assign(both=spec(97, cgroups=target, collection={"interval": "5m"}, more=more))
    node.wait_for_states(both="Profiling")
    sleeper = node.workloads.hold("both", "sleep", 1000).go()
    wait_for(lambda: Path(f"/proc/{sleeper.pid}/stat").read_text().split()[1:3] == ["(sleep)", "S"])
    wait_for(lambda: node.fetch("both", kind="OffCPU").counts.total() > 10**7)
    began_ns = time.monotonic_ns()
    first, second = (node.fetch("both", kind="OffCPU") for _ in range(2))
    took_ns = time.monotonic_ns() - began_ns
    assert 0 < by_pid(second.counts)[sleeper.pid] - by_pid(first.counts)[sleeper.pid] < took_ns
    assert second.losses == node.fetch("both").losses == []


@pytest.mark.slow
def test_a_running_agent_merges_and_ages_out_what_an_earlier_one_left(node):
    node.stop(signal.SIGTERM)
    folder, second_ns = node.folder / "state/v1/profiles/left", 10**9
    folder.mkdir(parents=True)
    hour_ns = time.time_ns() // (HOUR * second_ns) * HOUR * second_ns
    for number in (-30 * 360, *range(-6 * 360, -5 * 360)):
        start_ns = hour_ns + number * 10 * second_ns
        left = Interval(start_ns, 10 * second_ns, 19, Ledger(3, 0, 3), Counter({at("f"): 3}))
        numbers = (number + 30 * 360,) * 2
        stored = Stored(left.kind, start_ns, start_ns + left.duration_ns, *numbers)
        (folder / stored.name).write_bytes(encode(Profile("left", "node", [left])))
    node.start()
    before = node.fetch("left", since_s=31 * HOUR)
    wait_for(lambda: "window_merges_total 1.0" in node.get("/metrics"), 150)
    assert len(list(folder.iterdir())) == 1
    assert node.fetch("left", since_s=31 * HOUR).counts == before.counts == {at("f"): 3 * 360}
