"""Any history of reports, edits and restarts, through the operator's own fleet state.

The test keeps its own record of what each node was last heard to say, and expects verdicts from it.
"""

from typing import NamedTuple

from hypothesis import example, given, settings
from hypothesis import strategies as st

from fleetprof.api import agent_pb2
from fleetprof.verdict.conditions import find
from fleetprof_operator.status.policy_status import policy_status
from tests.support.scripted_agent import breach, budget_suspended, measurement, throttled
from tests.support.simulated_fleet import EPOCH, SimulatedFleet

NODES = "abc"
FRESH_S = 30
JUDGED = ("OverBudget", "SamplesDropped", "Throttled")


def slowed():
    measured = measurement()
    measured.frequency_hz, measured.target_cpu_ns, measured.cost.on_targets_ns = 997, 10**8, 10**7
    return measured


# What a report holds, and the conditions that it makes True.
KINDS = {
    "healthy": ({"measurement": measurement(recorded=10**6)}, ()),
    "reset": ({"measurement": measurement(0, recorded=0)}, ()),
    "costly": ({"measurement": measurement(0.05)}, ("OverBudget",)),
    "slowed": ({"measurement": slowed()}, ("OverBudget",)),
    "lossy": ({"measurement": measurement(map_full=7)}, ("SamplesDropped",)),
    "throttled": (
        {"measurement": measurement(), "restraint": throttled(7)["restraint"], "frequency_hz": 7},
        ("Throttled",),
    ),
    "suspended": (budget_suspended(), ("OverBudget", "Throttled")),
    "starting": ({"state": "Starting"}, ()),
    "failed": ({"state": "Failed"}, ()),
}


class Report(NamedTuple):
    node: str
    kind: str
    late_s: int
    generations_behind: int
    breach_age_s: int | None


REPORTS = st.builds(
    Report,
    st.sampled_from(NODES),
    st.sampled_from(["healthy"] * 4 + list(KINDS)),
    st.sampled_from([0, 0, 0, 12, 45]),
    st.sampled_from([0, 0, 0, 0, 1]),
    st.none() | st.integers(0, 2000),
)
HAPPENINGS = st.sampled_from(
    ["edit", "restart", "disconnect", "leave", "rollout", *["all well"] * 2]
)
HISTORIES = st.lists(
    st.tuples(
        st.lists(REPORTS, min_size=1, max_size=3) | HAPPENINGS,
        st.sampled_from([0, 0, 0, 7, 20, 130, 400]),
    ),
    min_size=4,
    max_size=20,
)
seeded = settings(derandomize=True, deadline=None, max_examples=40)


class Heard(NamedTuple):
    kind: str
    received_s: float
    measured_s: float


class World:
    def __init__(self):
        self.sim = SimulatedFleet(*NODES)
        self.sim.apply()
        self.generation = 1
        self.has_rejoined = False
        self.last = {}
        """By node: its last report, if that is of this generation."""
        self.last_measured = {}
        self.breaches = []
        """As (time, node), each one that an operator was told of."""
        self.sent = []

    def play(self, history):
        """Yields after each step, with the status that the operator would write."""
        for step, pause_s in history:
            self.sent = []
            self._take(step)
            self.sim.wait(pause_s)
            yield policy_status(self.sim.fleet, "p", self.sim.now)
            self.sim.status()

    def _take(self, step):
        sim = self.sim
        if step in ("all well", "rollout"):
            kind = "starting" if step == "rollout" else "healthy"
            step = [Report(node, kind, 0, 0, None) for node in NODES]
        if step in ("edit", "restart"):
            sim.apply() if step == "edit" else sim.restart_operator()
            self.generation += step == "edit"
            self.last, self.last_measured = {}, {}
        elif step in ("disconnect", "leave"):
            sim.disconnect("c")
            if step == "leave":
                sim.remove_node("c")
                sim.node("c")
                self._forget("c")
                self.has_rejoined = True
        else:
            for report in step:
                self._send(report)

    def _forget(self, node):
        self.last.pop(node, None)
        self.last_measured.pop(node, None)

    def _send(self, report):
        fields = {"state": "Profiling", "frequency_hz": 19, "targets": 1} | KINDS[report.kind][0]
        generation = self.generation - report.generations_behind
        part = agent_pb2.PolicyReport(uid="p", generation=generation, **fields)
        if part.HasField("measurement"):
            part.measurement.age_s = report.late_s
        if report.breach_age_s is not None:
            tax = 0.02 + len(self.breaches) / 1000
            part.last_breach.CopyFrom(breach(tax=tax, age_s=report.breach_age_s))
        self.sim.send(report.node, [part])
        self.sent = [(report.node, part)]
        now_s = self.sim.now_s
        if report.breach_age_s is not None:
            self.breaches.append((now_s - report.breach_age_s, report.node))
        if report.generations_behind:
            self._forget(report.node)
            return
        self.last[report.node] = Heard(report.kind, now_s, now_s - report.late_s)
        if part.HasField("measurement"):
            self.last_measured[report.node] = self.last[report.node]
        elif report.kind == "failed":
            self.last_measured.pop(report.node, None)

    def expected(self, node, type):
        heard = self.last_measured.get(node)
        if heard is None:
            return "Unknown"
        restarting = self.last[node].kind == "starting"
        of_the_state = type == "Throttled" or (type, heard.kind) == ("OverBudget", "suspended")
        since_s = heard.received_s if of_the_state and not restarting else heard.measured_s
        if self.sim.now_s - since_s > FRESH_S:
            return "Unknown"
        return str(type in KINDS[heard.kind][1])


def status_of(holder, type):
    return find(holder.conditions, type).status


def is_held_back(world):
    """A restarted operator keeps what is stored until it has heard from every node."""
    return any(world.sim.fleet.is_awaited(node, world.sim.now_s) for node in NODES)


def check_each_node_is_judged_by_a_fresh_measurement_of_this_generation(world, status):
    assert {condition.observed_generation for condition in status.conditions} == {world.generation}
    assert len(status.nodes) == len(NODES)
    for entry in status.nodes:
        for type in JUDGED:
            assert status_of(entry, type) == world.expected(entry.name, type), (entry, type)


def check_true_beats_unknown_beats_false(world, status):
    for type in JUDGED:
        verdicts = [world.expected(node, type) for node in NODES]
        allowed = {max(verdicts, key=["False", "Unknown", "True"].index)}
        if world.has_rejoined and verdicts == ["False", "False", "Unknown"]:
            allowed.add("False")  # A node that has just joined has its grace.
        assert status_of(status, type) in allowed, (type, verdicts)


def check_one_of_ready_reconciling_and_stalled_is_true_and_never_for_a_budget(world, status):
    three = [find(status.conditions, type) for type in ("Ready", "Reconciling", "Stalled")]
    assert [condition.status for condition in three].count("True") == 1
    assert len({condition.reason for condition in three}) == 1
    running = [
        heard.kind not in ("starting", "failed") and world.sim.now_s - heard.received_s < FRESH_S
        for heard in world.last.values()
    ]
    if running == [True] * len(NODES):
        assert three[0].status == "True"


@settings(seeded, max_examples=120)
@example([([Report("a", "suspended", 0, 0, None)], 0), ("rollout", 20), ("rollout", 20)])
@given(HISTORIES)
def test_every_verdict_follows_from_what_the_nodes_last_said(history):
    world = World()
    for status in world.play(history):
        check_one_of_ready_reconciling_and_stalled_is_true_and_never_for_a_budget(world, status)
        if not is_held_back(world):
            check_true_beats_unknown_beats_false(world, status)
        if not is_held_back(world) or status is not world.sim.fleet.policies["p"].status:
            check_each_node_is_judged_by_a_fresh_measurement_of_this_generation(world, status)


@seeded
@given(HISTORIES)
def test_a_repeated_report_changes_nothing(history):
    world = World()
    for _ in world.play([(step, 0) for step, _ in history]):
        before, writes = world.sim.status(), len(world.sim.writes)
        for node, part in world.sent:
            world.sim.send(node, [part])
        assert (world.sim.status(), len(world.sim.writes)) == (before, writes)


@seeded
@given(HISTORIES)
def test_the_last_breach_never_moves_backwards_and_ends_as_the_latest(history):
    world, times = World(), []
    for _ in world.play(history):
        if stored := world.sim.status().last_breach:
            times.append(stored.time)
        assert times == sorted(times)
        assert bool(stored) == bool(times)
    # Agents go on telling of their last breach, so one that a restart cut off is heard again.
    for at_s, node in sorted(world.breaches):
        age_s = world.sim.now_s - at_s
        world.sim.report(node, last_breach=breach(tax=0.5 + at_s / 10**5, age_s=age_s))
    world.sim.wait(301)
    stored = world.sim.status().last_breach
    assert bool(stored) == bool(world.breaches)
    if stored:
        assert abs((stored.time - EPOCH).total_seconds() - max(world.breaches)[0]) <= 1
