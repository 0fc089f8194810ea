"""Which silent nodes and which gaps concern a fetch, under a clock that the test moves."""

import pytest

from fleetprof.api import pod_digest
from fleetprof.api.agent_pb2 import Report, UploadEnd
from fleetprof.api.profile_request import FORGERY
from fleetprof_operator.fetch import expected_nodes, pod_history
from fleetprof_operator.fetch.records import Records
from fleetprof_operator.fetch.requests import TenantNamespace
from fleetprof_operator.fetch.scope import Scope
from fleetprof_operator.state.placement import Placement
from fleetprof_operator.status.policy_status import policy_status
from tests.support.simulated_fleet import SimulatedFleet

WEB, DB = ("shop", "web-1", "web"), ("vault", "db-0", "db")


class Site(SimulatedFleet):
    """No agent can be asked, so each expected node is one that would be called missing."""

    def __init__(self):
        super().__init__("a", "b")
        self.records = Records.starting(self.fleet, self.now)
        self.pods = {"a": [WEB], "b": [DB]}
        self.run(20)

    def run(self, seconds):
        """Each node in `pods` reports them every ten seconds."""
        for _ in range(seconds // 10):
            self.records.look(self.now)
            self.wait(10)
            for node, pods in self.pods.items():
                report = Report(
                    pods=pod_digest.digest_of(pod_digest.row_of(*each) for each in pods)
                )
                self.fleet.put_report(node, "1", 0, report, self.now_s)
            self.records.look(self.now)

    def scope(self, since_s, tenant=None, created_s=-1e6, **spec):
        spec = FORGERY.model_copy(update={"policy": "p", "from_age_ms": since_s * 1000} | spec)
        return Scope(
            self.records, spec, tenant and TenantNamespace(tenant, "uid", created_s), self.now
        )

    def missed(self, *arguments, **spec):
        return expected_nodes.nodes_to_ask(self.scope(*arguments, **spec), ()).nodes

    def gaps(self, node, reason, since_s, until_s=0, notices=(), **spec):
        gap = {"from_age_s": since_s, "to_age_s": until_s, "reason": reason, "lost": True}
        end = UploadEnd(gaps=[gap], notices=[{"reason": each} for each in notices])
        self.scope(since_s, **spec).explain_gaps(node, end, self.now_s)
        return [(round(g.from_age_s), round(g.to_age_s), g.reason, g.lost) for g in end.gaps]


@pytest.fixture
def site():
    return Site()


def test_a_silent_node_counts_only_for_pods_that_it_had_in_the_span(site):
    site.apply(target={"all": True})
    site.pods["b"] = [DB, WEB]
    site.run(50)
    site.pods["b"] = [DB]
    site.run(100)
    assert site.missed(80) == ["a", "b"]
    assert site.missed(80, "shop") == site.missed(80, pod="web-1") == ["a"]
    assert site.missed(80, workload="StatefulSet/db") == ["b"]
    assert site.missed(80, "empty") == []
    assert site.missed(110, "shop") == ["a", "b"]
    assert site.missed(80, "empty", nodes=("b",)) == ["b"]


def test_a_pod_that_came_later_does_not_count_for_an_earlier_span(site):
    site.apply(target={"all": True})
    site.run(100)
    site.pods["b"] = [DB, WEB]
    site.run(10)
    assert site.missed(90, "shop", to_age_ms=20_000) == ["a"]
    assert site.missed(90, "shop", to_age_ms=5_000) == ["a", "b"]


@pytest.mark.parametrize("cause", ["before the record", "a hole", "since the last report", "churn"])
def test_where_a_node_s_pods_are_not_known_it_counts(site, monkeypatch, cause):
    monkeypatch.setattr(pod_history, "MAX_CHANGES", 4)
    site.run(100)
    assert site.missed(50, "empty") == []
    if cause == "churn":
        for number in range(3):
            site.pods["b"] = [("ci", f"job-{number}", "")]
            site.run(10)
    elif cause != "before the record":
        del site.pods["b"]
        site.run(100 if cause == "a hole" else 10)
        site.pods |= {"b": [DB]} if cause == "a hole" else {}
        site.run(10)
    assert "b" in site.missed(200 if cause == "before the record" else 50, "empty")


def test_a_node_that_is_left_out_counts_only_for_the_time_before(site):
    site.apply(target={"all": True})
    site.run(100)
    site.node("a", {"profiled": "yes"})
    site.fleet.put_placement(Placement("", {"profiled": "yes"}, None, ()), site.now_s)
    del site.pods["b"]
    site.disconnect("b")
    site.run(100)
    assert (site.missed(110), site.missed(90)) == (["a", "b"], ["a"])
    assert site.missed(110, pod="web-1") == ["a"]
    assert expected_nodes.absence_of(site.fleet, site.records.departures, "b")[0] == "AgentRemoved"


def test_a_node_that_never_had_an_agent_never_counts(site):
    site.node("new")
    site.run(10)
    site.node("new", {"kubernetes.io/os": "windows"})
    site.run(10)
    assert site.missed(100) == ["a", "b"]


def test_a_node_that_left_with_none_of_a_tenant_s_pods_does_not_count_for_it(site):
    site.run(100)
    del site.pods["b"]
    site.remove_node("b")
    site.run(200)
    assert (site.missed(250, "shop"), site.missed(250, "vault")) == (["a"], ["b"])


def test_no_node_counts_for_a_policy_that_was_suspended_throughout(site):
    site.apply(suspend=True)
    site.run(100)
    assert site.missed(50) == []


def test_what_an_agent_has_no_record_of_is_lost_only_since_the_policy_was_made(site):
    site.apply()
    site.run(30)
    before, since = (300, 29, "NotCreated", False), (29, 0, "Unrecorded", True)
    assert site.gaps("a", "Unrecorded", 300) == [before, since]
    assert site.gaps("a", "Unrecorded", 300, notices=["PolicyReplaced"]) == [(300, *since[1:])]
    assert site.gaps("a", "Evicted", 300) == [(300, 0, "Evicted", True)]
    assert not any(gap[3] for gap in site.gaps("a", "Unrecorded", 300, policy="never-was"))


def test_nor_before_the_node_was_made_or_where_the_policy_does_not_select_it(site):
    site.apply(nodeSelector={"matchLabels": {"pool": "web"}})
    site.run(100)
    metadata = {"name": "new", "uid": "new", "labels": {"pool": "web"}}
    site.node("new", metadata=metadata | {"creationTimestamp": site.now.wall.isoformat()})
    site.run(20)
    assert [gap for gap in site.gaps("new", "Unrecorded", 90) if gap[3]] == [
        (20, 0, "Unrecorded", True)
    ]
    assert site.gaps("a", "Unrecorded", 90) == [(90, 0, "NotProfiling", False)]


def test_nor_after_its_duration_ran_out(site):
    site.apply(duration="20s")
    site.run(50)
    assert site.gaps("a", "Unrecorded", 40) == [
        (40, 30, "Unrecorded", True),
        (30, 0, "Ended", False),
    ]


def test_a_gap_concerns_only_those_whose_pods_were_on_the_node(site):
    site.apply(target={"all": True})
    site.run(100)
    assert site.gaps("a", "AgentStopped", 60, 35, pod="web-1") == [(60, 35, "AgentStopped", True)]
    assert site.gaps("b", "AgentStopped", 60, 35, pod="web-1") == [(60, 35, "NoTargets", False)]


def test_a_tenant_s_span_starts_with_its_namespace(site):
    scope = site.scope(300, "shop", created_s=site.now_s - 8)
    assert scope.start_s == site.now_s - 8
    scope.explain_gaps("a", end := UploadEnd(), site.now_s)
    assert [(g.from_age_s, g.to_age_s, g.lost) for g in end.gaps] == [(300, 8, False)]


def test_the_time_for_which_the_operator_refused_a_policy_is_told(site):
    site.apply(sampling={"frequencyHz": "many"})
    site.run(30)
    site.apply()
    site.run(50)
    [(from_age_s, to_age_s, reason)] = site.scope(300).refusals()
    assert (round(from_age_s), round(to_age_s), reason) == (80, 50, "InvalidSpec")
    assert list(site.scope(40).refusals()) == list(site.scope(300, "empty").refusals()) == []


def test_a_missing_agent_stalls_a_tenant_only_where_it_may_have_a_pod(site):
    metadata = {"name": "p", "namespace": "shop", "uid": "p", "generation": 1}
    site.observe({"metadata": metadata, "spec": {"target": {"pods": {"all": True}}}})
    site.wait(1000)

    def cause():
        conditions = policy_status(site.fleet, "p", site.now).conditions
        return next(each.message for each in conditions if each.type == "Stalled")

    assert "from a, b." in cause()
    site.fleet.lacks_pods = lambda node, namespace: (node, namespace) == ("b", "shop")
    assert "from a." in cause()
