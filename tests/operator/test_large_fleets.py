"""What the operator does per report, per sweep and per round, counted and never timed."""

import asyncio
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleetprof.api.agent_pb2 import CpuLedger, Measurement
from fleetprof.api.status import MAX_STATUS_NODES
from fleetprof.verdict.figures import ledger_of
from fleetprof.verdict.idle import idleness_of
from fleetprof_operator.channel.assignment import assignment_for, fingerprint
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.state.fleet import (
    LARGE,
    MANY_AGENTS,
    MANY_AWAITED,
    MANY_WITHIN_S,
    SMALL_AGAIN,
)
from fleetprof_operator.state.reports import Reading
from fleetprof_operator.status import node_writer, policy_writer
from fleetprof_operator.status.node_status import node_digest
from fleetprof_operator.status.pacing import ROUND_S, SWEEP_MS_AT_ONCE, SWEEP_MS_PER_S, WorkQueue
from tests.support.scripted_agent import measurement, throttled
from tests.support.simulated_fleet import SimulatedFleet

NODES = [f"node-{number:03}" for number in range(200)]
COUNTS = [field.name for field in CpuLedger.DESCRIPTOR.fields]


def running(*nodes):
    sim = SimulatedFleet(*nodes)
    sim.apply()
    sim.report(*nodes)
    return sim


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.dictionaries(st.sampled_from(COUNTS), st.integers(0, 3), max_size=3), max_size=5)
)
def test_a_readings_figures_are_those_of_the_sum_over_its_cpus(cpus):
    sim, measured = running("a"), Measurement(cpus=cpus)
    sim.report("a", measurement=measured)
    figures, ledger = sim.fleet.agents["a"].readings["p"].figures, ledger_of(measured)
    assert (figures.drop_rate, figures.idle) == (ledger.drop_rate, idleness_of(measured, ledger))


def test_only_the_reports_of_nodes_that_a_status_shows_are_parsed_again(monkeypatch):
    sim, parsed, parse = running(*NODES), [], Reading.report.fget
    monkeypatch.setattr(Reading, "report", property(lambda r: parsed.append(r) or parse(r)))
    sim.report(*NODES)
    for node in NODES:
        node_digest(sim.fleet, node, sim.now_s)
    assert not parsed
    assert sim.status().summary.profiling_nodes == len(NODES)
    assert len(parsed) == MAX_STATUS_NODES


def test_nodes_that_report_alike_share_what_is_kept_of_it():
    readings = [agent.readings["p"] for agent in running(*NODES).fleet.agents.values()]
    assert len({id(reading.facts) for reading in readings}) == 1


@pytest.mark.parametrize(
    "trouble",
    [
        {"tax": 0.02},
        {"measurement": measurement(map_full=1)},
        {"state": "Failed"},
        {"export": {"failed": True, "reason": "Refused"}},
        throttled(7),
    ],
    ids=["tax", "drops", "failure", "export", "throttling"],
)
def test_trouble_is_told_once_as_it_begins_and_once_as_it_ends(trouble):
    sim, told = running("a"), []
    sim.fleet.verdict_listeners.append(lambda *change: told.append(change))
    for fields in ({"tax": 0.005}, {"targets": 9}):
        sim.report("a", **fields)
    assert not told
    for fields in (trouble, trouble, {}, {}):
        sim.report("a", **fields)
    assert told == [("a", "p", True)] * 2


def test_an_edit_and_its_first_measurement_are_changes_but_no_trouble():
    sim, told = running("a"), []
    sim.fleet.verdict_listeners.append(lambda *change: told.append(change))
    sim.apply(priority=1)
    for fields in ({"measurement": None}, {"measurement": None}, {}, {}):
        sim.report("a", **fields)
    assert told == [("a", "p", False)] * 2


def test_a_fleet_that_grows_large_is_asked_for_fewer_reports_until_it_is_well_below_that():
    names = [f"node-{number}" for number in range(LARGE + 1)]
    sim, woken = SimulatedFleet(*names[:-1]), set()
    sim.fleet.listeners.append(woken.update)

    def assignment():
        return assignment_for(sim.fleet, names[0], sim.now.wall)

    sim.node("no-agent", labels={"kubernetes.io/os": "windows"})
    small = assignment()
    sim.node(names[-1])
    assert (small.fewer_reports, assignment().fewer_reports) == (False, True)
    assert fingerprint(small) != fingerprint(assignment())
    assert woken >= set(names)

    woken.clear()
    for name in names[SMALL_AGAIN + 1 :]:
        sim.remove_node(name)
    assert assignment().fewer_reports
    assert names[0] not in woken
    sim.remove_node(names[SMALL_AGAIN])
    assert not assignment().fewer_reports
    assert names[0] in woken


def test_while_many_agents_are_awaited_a_trickle_counts_as_many_but_only_for_the_grace():
    names = [f"node-{number}" for number in range(MANY_AWAITED + MANY_AGENTS)]
    sim = SimulatedFleet(*names)
    assert sim.fleet.are_many_connecting(sim.now_s)
    sim.wait(MANY_WITHIN_S)
    assert not sim.fleet.are_many_connecting(sim.now_s)
    sim.report(names[0])
    assert sim.fleet.are_many_connecting(sim.now_s)
    sim.wait(sim.fleet.grace_s)
    sim.report(names[1])
    assert not sim.fleet.are_many_connecting(sim.now_s)


class Rounds:
    """A queue over NODES, on a clock that moves only when told to."""

    def __init__(self):
        self.now_s = 0.0
        self.queue = WorkQueue(lambda: NODES, lambda: self.now_s)

    def next(self, look_ms=0.0, write_s=0.0):
        visited = []
        for key in self.queue.round():
            visited.append(key)
            self.queue.charge(look_ms / 1000)
            self.now_s += write_s
        self.now_s += ROUND_S
        return visited


def test_a_cheap_sweep_takes_in_everything_in_every_round():
    rounds = Rounds()
    assert [rounds.next(look_ms=0.1) for _ in range(5)] == [NODES] * 5


def test_a_dear_sweep_keeps_to_its_share_and_leaves_nothing_out():
    rounds = Rounds()
    visits = [rounds.next(look_ms=10) for _ in range(30)]
    assert len(visits[0]) == SWEEP_MS_AT_ONCE / 10
    assert {len(visited) for visited in visits[1:20]} == {SWEEP_MS_PER_S * ROUND_S / 10}
    assert [key for visited in visits for key in visited][: len(NODES) + 1] == [*NODES, NODES[0]]


def test_what_is_urgent_goes_ahead_of_a_backlog_and_does_not_starve_it():
    rounds = Rounds()
    assert rounds.next(write_s=0.4 * ROUND_S) == NODES[:3]
    assert rounds.queue.is_behind
    for key in (NODES[-1], NODES[4], NODES[-1]):
        rounds.queue.prioritise(key)
    assert rounds.next(write_s=0.4 * ROUND_S) == [NODES[-1], NODES[4], NODES[3], *NODES[5:7]]


def test_an_edit_and_then_trouble_go_ahead_of_other_policies_but_trouble_once_in_a_round():
    sim = SimulatedFleet("a")
    metrics = Metrics()
    by_policy = policy_writer.PolicyMetrics(metrics.registry)
    writer = policy_writer.PolicyWriter(sim.fleet, None, None, metrics, by_policy, heartbeat_s=300)
    visited = []

    async def visit(uid):
        visited.append(uid)
        if uid in "abc":
            writer._on_verdict("a", "y", is_trouble=True)
        if uid == "a":
            sim.apply("z", priority=1)
        if uid == "d":
            raise asyncio.CancelledError

    for name in "abcdyz":
        sim.apply(name)
    writer._edited.clear()
    writer._visit = visit
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(writer.run())
    assert "".join(visited) == "azybcd"


class RecordingKube:
    """Stands in for the API server, to see the order of reads and writes."""

    def __init__(self, stored):
        self.stored, self.read, self.written = stored, [], asyncio.Queue()

    async def items(self, *_, **__):
        for name in self.stored:
            owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": f"uid-{name}"}
            yield {"metadata": {"name": name, "ownerReferences": [owner]}}

    async def get(self, _, name):
        self.read.append(name)

    async def request(self, method, path, body, **_):
        if method == "PUT":
            self.written.put_nowait(body["metadata"]["name"])
        return body


@pytest.fixture
def sim(monkeypatch):
    """The node writer goes by its clock."""
    sim = SimulatedFleet(*NODES)
    sim.apply()
    monkeypatch.setattr(node_writer, "time", SimpleNamespace(monotonic=lambda: sim.now_s))
    monkeypatch.setattr(node_writer, "Moment", SimpleNamespace(now=lambda: sim.now))
    return sim


def write(sim, *steps):
    """Each step is a function to call, and the number of writes to wait for then."""

    async def take_steps():
        writer = node_writer.NodeWriter(sim.fleet, kube, Metrics(), heartbeat_s=300)
        writing, written = asyncio.create_task(writer.run(list_interval_s=300)), []
        try:
            for act, count in steps:
                act()
                written += [await kube.written.get() for _ in range(count)]
            return written
        finally:
            writing.cancel()

    kube = RecordingKube(NODES)
    return asyncio.run(take_steps()), kube.read


def test_a_node_in_trouble_is_written_first_and_one_that_is_unheard_is_not_even_read(sim):
    def report():
        sim.report(*NODES[-5:])
        sim.report(NODES[-2], tax=0.02)

    written, read = write(sim, (report, 5))
    assert written == read == [NODES[-2], *NODES[-5:-2], NODES[-1]]


def test_while_many_agents_connect_only_trouble_is_written(sim):
    def arrive():
        sim.report(*NODES[:MANY_AGENTS])
        sim.report(NODES[7], tax=0.02)

    def hear_of_more_trouble():
        sim.report(NODES[8], tax=0.02)
        sim.report(NODES[MANY_AGENTS])

    steps = (arrive, 1), (hear_of_more_trouble, 1), (lambda: sim.wait(MANY_WITHIN_S), 2)
    assert write(sim, *steps)[0] == [NODES[7], NODES[8], *NODES[:2]]
