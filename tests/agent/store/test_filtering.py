"""Whose a stored sample or drop is, across namespaces of one name and before its pod is known."""

import asyncio
import gzip

import pytest

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.store.queries import Queries
from fleetprof_agent.targets.pods.recent import unidentified
from fleetprof_agent.targets.pods.record import record_of
from tests.support.store import HOUR, VAULT, WEB, ask, at, fetch_of

DB = WEB._replace(name="db-0", workload_kind="StatefulSet", workload="db")
OLD, NEW = (DB._replace(namespace_uid=uid) for uid in ("old", "new"))


def as_tenant(age_s, uid="new", **more):
    """As the operator asks: for no time before the namespace was made."""
    return {
        "since_s": age_s,
        "confined_to": "shop",
        "confined_uid": uid,
        "confined_age_s": age_s,
    } | more


def record(name, uid="new", namespace="shop"):
    status = {"containerStatuses": [{"name": "server", "containerID": "cri://ab"}]}
    metadata = {"uid": f"uid-{name}", "namespace": namespace, "name": name}
    spec = {"containers": [{"name": "server", "image": "web:1"}]}
    return record_of({"metadata": metadata, "spec": spec, "status": status}, uid)


def fetch_knowing(bench, known, **fields):
    queries = Queries(bench.store, bench.flush, lambda *_: None, lambda: known)
    return asyncio.run(ask(queries, fetch_of(**fields)))


def checks(answer):
    """For each filter: True if it is known, or else the nearest names."""
    known = {each.filter for each in answer.end.names if each.known}
    near = {each.filter: set() for each in answer.end.names}
    for each in answer.end.names:
        near[each.filter].update(each.nearest)
    return near | dict.fromkeys(known, True)


@pytest.mark.parametrize("is_merged", [False, True], ids=["as written", "merged"])
def test_a_successor_gets_none_of_its_predecessor_s_stacks(bench, is_merged):
    bench.sample({at("secret", OLD): 5})
    bench.sample({at("secret", OLD): 5, at("serve", NEW): 2})
    bench.sample({at("serve", NEW): 3})
    bench.wait(HOUR)
    if is_merged:
        bench.merge()
    assert len(bench.files()) == (1 if is_merged else 3)
    answer = bench.fetch(**as_tenant(HOUR + 15))
    assert answer.counts == {at("serve", NEW): 5}
    assert b"secret" not in gzip.decompress(answer.content)
    assert "Unattributed" not in [gap.reason for gap in answer.end.gaps]
    assert bench.fetch(since_s=2 * HOUR, namespace="shop").counts.total() == 15


def test_a_successor_hears_of_no_policy_or_pod_of_its_predecessor(bench):
    bench.sample({at("secret", OLD): 5}, policy="shop/former")
    bench.sample({at("secret", OLD._replace(name="payroll-0")): 5})
    known = {"a": record("payroll-1", uid="old"), "b": record("payroll-2", namespace="vault")}
    answer = fetch_knowing(bench, known, **as_tenant(5, pod="payroll"))
    assert checks(answer) == {"pod": set()}
    assert b"former" not in answer.end.SerializeToString()
    assert "shop/former" in bench.fetch().end.policies


def test_samples_without_a_uid_are_whole_for_a_namespace_that_is_older(bench):
    bench.sample({at("serve", DB): 5})
    bench.sample({at("serve", NEW): 3})
    answer = bench.fetch(**as_tenant(HOUR, since_s=20))
    assert (answer.counts.total(), answer.losses) == (8, [])


def test_at_a_namespace_s_making_only_what_lived_on_is_its_own(bench):
    mine, brief = at("serve", DB, pid=2), at("start", WEB, pid=3)
    bench.sample({at("secret", DB, pid=1): 5, mine: 2, brief: 1})
    bench.sample({mine: 3, at("serve", WEB, pid=4): 1})
    answer = bench.fetch(**as_tenant(15))
    assert answer.counts == {mine: 5, brief: 1, at("serve", WEB, pid=4): 1}
    assert answer.losses == [(15, 10, "Unattributed")]
    assert bench.fetch(**as_tenant(15, workload="web")).losses == []
    assert bench.fetch(since_s=20, namespace="shop").counts.total() == 12


@pytest.mark.parametrize(
    ("asked", "dropped"),
    [
        ({"confined_to": "shop"}, 1),
        ({"confined_to": "other"}, None),
        (as_tenant(10, uid="another"), None),
        ({"pod": "db-0", "container": "any"}, 500),
        ({"pod": "elsewhere"}, 0),
    ],
    ids=str,
)
def test_a_drop_is_charged_to_the_targets_even_one_with_no_sample_left(bench, asked, dropped):
    interval = bench.interval({at("unseal", VAULT): 9}, map_full=500)
    interval.at_risk = frozenset({NEW._replace(container=""), VAULT._replace(container="")})
    interval.node_tax = 0.0123
    bench.run(targets=("shop", "vault"), age_s=10)
    bench.store.add("p", interval)
    answer = bench.fetch(**asked)
    assert (answer.profile and answer.profile.ledger.dropped) == dropped
    assert not answer.profile or answer.profile.ledger.balanced
    content = gzip.decompress(answer.content)
    assert b"vault" not in content and (b"0.0123" in content) == ("confined_to" not in asked)


def test_a_sample_from_before_its_pod_was_known_is_found_by_its_namespace(bench):
    bench.sample(
        {at("serve", unidentified("uid-late", "ab")): 4, at("etcd", unidentified("s", "")): 1}
    )
    asked = {"since_s": 10, "namespace": "shop", "container": "server"}
    lost = fetch_knowing(bench, {}, **asked)
    assert (lost.counts, lost.losses) == ({}, [(10, 0, "Unidentified")])
    found = fetch_knowing(bench, {"uid-late": record("late"), "s": None}, **asked)
    assert (found.counts, found.losses) == ({at("serve", record("late").describe("ab")): 4}, [])
    assert found.profile.ledger == Ledger(5, 1, 4)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"pod": "web-2"}, {"pod": {"web-1"}}),
        ({"pod": "idle"}, {"pod": True}),
        ({"namespace": "shpo"}, {"namespace": {"shop"}}),
        ({"workload": "Job/web"}, {"workload": {"Deployment/web"}}),
        ({"pod": "web-1", "container": "keys"}, {"pod": True, "container": True}),
        ({"pod": "vault", "confined_to": "shop"}, {"pod": set()}),
        ({"pod": "web-1"}, {}),
    ],
    ids=str,
)
def test_an_empty_answer_says_which_of_its_names_the_node_knows(bench, asked, expected):
    bench.sample({at("serve"): 1, at("unseal", VAULT): 1})
    assert checks(fetch_knowing(bench, {"a": record("idle")}, **asked)) == expected
