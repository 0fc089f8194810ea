"""The small parts at the operator's edge: the cache, credentials, Events and heartbeats."""

import asyncio

import pytest

from fleetprof.errors import BadInputError
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube import cache as cache
from fleetprof_operator.kube.client import NODES, log_in
from fleetprof_operator.status.changes import heartbeat_after
from fleetprof_operator.status.events import event_limits
from tests.support.faulty_api import write_kubeconfig


def body(uid, version):
    return {"metadata": {"name": uid, "uid": uid, "resourceVersion": str(version)}}


class RacingApi:
    """A fake whose list is overtaken by watch events, which the real one can't be made to be."""

    def __init__(self, listed, meanwhile=lambda: None):
        self._listed, self._meanwhile = listed, meanwhile

    async def items(self, _resource, **_):
        self._meanwhile()
        for item in self._listed:
            yield item


@pytest.fixture
def cached(monkeypatch):
    monkeypatch.setattr(cache, "SETTLE_S", 0)
    copy = {}

    def put(found):
        copy[found["metadata"]["uid"]] = int(found["metadata"]["resourceVersion"])

    return cache.ObjectCache(NODES, put, lambda _name, uid: copy.pop(uid)), copy


def test_a_list_does_not_undo_what_the_watch_delivered_meanwhile(cached):
    nodes, copy = cached
    listed = [body("edited", 1), body("deleted", 2)]
    asyncio.run(nodes.load(RacingApi(listed)))

    def meanwhile():
        nodes.observe(body("edited", 10))
        nodes.observe(body("made", 11))
        nodes.forget("deleted")

    assert asyncio.run(nodes.check(RacingApi(listed, meanwhile))) == 0
    nodes.observe(body("edited", 9))
    nodes.observe(body("deleted", 3))
    assert copy == {"edited": 10, "made": 11}


def test_a_list_overrules_the_copy_after_etcd_is_restored(cached):
    nodes, copy = cached
    nodes.observe(body("a", 100))
    nodes.observe(body("b", 101))
    assert asyncio.run(nodes.check(RacingApi([body("a", 7)]))) == 2
    assert copy == {"a": 7}


@pytest.mark.parametrize("text", ["", "[1, 2]", "a: [", "clusters: 3", "\0"])
def test_a_broken_kubeconfig_is_named_in_one_line(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(BadInputError, match=r"^cannot use the kubeconfig .*/config: [^\n]+$"):
        log_in(Credentials(str(tmp_path / "config")))


def test_kubeconfig_and_context_are_honoured(tmp_path, monkeypatch):
    path = write_kubeconfig(tmp_path / "config", "https://127.0.0.1:1/", "secret")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path / 'absent'}:{path}")
    login = log_in(Credentials())
    assert (login.server, login.headers["Authorization"]) == (
        "https://127.0.0.1:1",
        "Bearer secret",
    )
    with pytest.raises(BadInputError, match="staging"):
        log_in(Credentials(context="staging"))


def test_events_come_in_a_burst_and_then_one_a_minute():
    limit = event_limits()["policy"]
    assert sum(limit.take(0) for _ in range(100)) == 25
    assert sum(limit.take(second) for second in range(1, 631)) == 10


def test_heartbeats_are_spread_over_the_fifth_minute():
    delays = [heartbeat_after(300, f"node-{number}") for number in range(1000)]
    assert {int(delay // 10) for delay in delays} == {24, 25, 26, 27, 28, 29}
