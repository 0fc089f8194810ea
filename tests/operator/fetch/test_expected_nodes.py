"""Which nodes a fetch accounts for, under a clock that the test moves."""

import pytest

from fleetprof.api.profile_request import FORGERY
from fleetprof_operator.fetch import departures, expected_nodes
from fleetprof_operator.fetch.departures import KEPT_S
from fleetprof_operator.fetch.records import Records
from fleetprof_operator.fetch.scope import Scope
from tests.support.simulated_fleet import SimulatedFleet

WEB = {"nodeSelector": {"matchLabels": {"pool": "web"}}}


class Pools(SimulatedFleet):
    """No agent is connected, so each expected node is one that would be called missing."""

    def __init__(self):
        super().__init__("db")
        self.node("web", {"pool": "web"})
        self.node("windows", {"kubernetes.io/os": "windows"})
        self.records = Records.starting(self.fleet, self.now)
        self.look()

    @property
    def departures(self):
        return self.records.departures

    def look(self):
        self.records.look(self.now)

    def expected(self, since_s=300, **spec):
        self.look()
        spec = FORGERY.model_copy(update={"policy": "p", "from_age_ms": since_s * 1000} | spec)
        return expected_nodes.nodes_to_ask(Scope(self.records, spec, None, self.now), ())


@pytest.fixture
def sim():
    return Pools()


def test_a_silent_node_counts_unless_the_policy_rules_it_out(sim):
    assert sim.expected().nodes == ["db", "web"]  # The policy may have been deleted.
    sim.apply(**WEB)
    assert sim.expected().nodes == ["web"]
    assert sim.expected(nodes=("db", "db")).nodes == ["db"]


def test_an_edit_within_the_span_rules_out_nothing(sim):
    sim.apply()
    sim.apply(**WEB)
    sim.wait(100)
    assert (sim.expected(101).nodes, sim.expected(99).nodes) == (["db", "web"], ["web"])


def test_a_node_that_was_last_heard_running_the_policy_counts(sim):
    sim.apply(**WEB)
    sim.report("web")
    sim.disconnect("web")
    sim.node("web", {"pool": "spare"})
    assert sim.expected().nodes == ["web"]


def test_a_node_that_has_left_counts_for_the_spans_that_it_was_in(sim):
    sim.apply(**WEB)
    sim.remove_node("web")
    sim.remove_node("db")
    sim.look()
    sim.wait(100)
    assert (sim.expected(101).nodes, sim.expected(99).nodes) == (["web"], [])
    assert expected_nodes.absence_of(sim.fleet, sim.departures, "web")[0] == "LeftCluster"


def test_a_new_leader_learns_who_left_before_it_and_while_nobody_led(sim):
    sim.remove_node("db")
    sim.look()
    stored = sim.departures.dump()
    sim.wait(1000)
    sim.remove_node("web")
    sim.records = Records.starting(sim.fleet, sim.now)
    assert sim.expected(900) == ([], True)
    sim.departures.restore(stored)
    assert sim.expected(900) == (["web"], False)
    assert sim.expected(1001).nodes == ["db", "web"]


@pytest.mark.parametrize("text", ["", "not base64!", "eJyLjgUAARUAuQ=="])
def test_a_damaged_record_changes_nothing(sim, text):
    before = sim.departures.dump()
    with pytest.raises(ValueError, match=r"\w"):
        sim.departures.restore(text)
    assert sim.departures.dump() == before


@pytest.mark.parametrize("bound", ["count", "age"])
def test_a_span_that_reaches_what_was_forgotten_says_so(sim, monkeypatch, bound):
    if bound == "count":
        monkeypatch.setattr(departures, "MAX_DEPARTURES", 1)
    wait_s = KEPT_S + 1 if bound == "age" else 100
    sim.wait(100)
    sim.remove_node("db")
    sim.look()
    sim.wait(wait_s)
    sim.remove_node("web")
    assert (sim.expected(wait_s + 1), sim.expected(wait_s - 1)) == (
        (["web"], True),
        (["web"], False),
    )


def test_an_agent_is_awaited_only_just_after_a_start_or_its_own_going(sim):
    def awaited():
        return expected_nodes.is_awaited(sim.fleet, (), "web", sim.now_s)

    assert awaited()
    sim.wait(expected_nodes.REDIAL_S + 1)
    assert not awaited()
    sim.report("web")
    sim.disconnect("web")
    assert awaited()
    sim.wait(expected_nodes.REDIAL_S + 1)
    assert not awaited()
