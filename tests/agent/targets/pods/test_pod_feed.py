"""Following a node's pods on a real API server, through what can go wrong on the way."""

import pytest

from fleetprof.kube.errors import ApiError
from fleetprof_agent.system import api_server
from fleetprof_agent.targets.pods import feed as feed_module
from tests.support.waiting import wait_for


@pytest.fixture
def follow(node, monkeypatch):
    monkeypatch.setattr(feed_module, "_LONGEST_BACKOFF_S", 0.25)
    feeds = []

    def start(on_change=lambda: None, **options):
        feeds.append(node.feed(**options))
        feeds[-1].start(on_change)
        return feeds[-1]

    yield start
    for feed in feeds:
        feed.stop()


def wait_for_pods(feed, *names):
    def known():
        return sorted(pod.name for pod in feed.pods.by_uid.values())

    wait_for(lambda: not feed.pods.failure and known() == sorted(names), 60, f"pods {names}")


def test_only_this_nodes_pods_and_only_changes_that_matter_are_told(node, follow):
    pods = [node.create("shop", name) for name in "abc"]
    node.create("shop", "elsewhere", node="another")
    changes = []
    feed = follow(lambda: changes.append(1))
    wait_for_pods(feed, "a", "b", "c")
    wait_for(lambda: changes)
    before = len(changes)

    for number in range(5):
        node.change(pods[0], annotations={"noise": str(number)})
    node.change(pods[1], labels={"app": "new"})
    wait_for(lambda: len(changes) > before)
    assert feed.pods.by_uid[pods[1].uid].labels == {"app": "new"}
    assert len(changes) == before + 1

    node.delete(pods[2])
    wait_for_pods(feed, "a", "b")


def test_pods_too_large_for_one_reply_come_in_pages(node, follow, monkeypatch):
    monkeypatch.setattr(api_server, "MAX_REPLY_BYTES", 500_000)
    for name in "abcdef":
        node.create("shop", name, annotations={"ballast": "x" * 100_000})
    node.create("shop", "g", labels={f"label{number}": "" for number in range(300)})
    feed = follow()
    wait_for_pods(feed, *"abcdefg")
    assert [pod.name for pod in feed.pods.by_uid.values() if pod.labels is None] == ["g"]


def test_a_version_from_before_etcd_was_restored_does_not_stop_the_list(node):
    node.create("shop", "restored")
    feed = node.feed()
    feed._version = str(1 << 40)
    feed.start(lambda: None)
    wait_for_pods(feed, "restored")
    feed.stop()


def test_a_restart_a_new_token_and_what_was_deleted_meanwhile(cluster, node, follow):
    node.create("shop", "stays")
    leaves = node.create("shop", "leaves")
    feed = follow()
    wait_for_pods(feed, "stays", "leaves")

    (node.account_dir / "token").write_text("expired")
    cluster.restart_api_server()
    wait_for(lambda: "401" in (feed.pods.failure or ""), 60)
    node.delete(leaves)
    node.create("shop", "comes")
    assert len(feed.pods.by_uid) == 2
    assert leaves.uid in feed.pods.by_uid

    node.renew_token()
    wait_for_pods(feed, "stays", "comes")


def test_a_stalled_watch_is_given_up(node, follow):
    lost = node.create("shop", "lost")
    feed = follow(silence_s=0.5)
    wait_for_pods(feed, "lost")

    node.relay.silent = True
    node.delete(lost)
    wait_for(lambda: "timed out" in (feed.pods.failure or ""), 60)
    node.relay.cut()
    node.relay.silent = node.relay.refusing = False
    wait_for_pods(feed)


def test_a_version_that_is_too_old_leads_to_a_new_list(node, follow, monkeypatch):
    """Injected fault: the first watch comes late, and asks for a version that is long gone."""
    missed = node.create("shop", "missed")
    watch, failures = node.api.watch, []
    with (
        pytest.raises(ApiError) as refusal,
        watch("/api/v1/pods", {"resourceVersion": 1}, 30) as it,
    ):
        next(it)
    assert refusal.value.status == 410

    def from_long_ago(path, query, silence_s):
        monkeypatch.setattr(node.api, "watch", watch)
        node.delete(missed)
        node.create("shop", "later")
        return watch(path, {**query, "resourceVersion": 1}, silence_s)

    monkeypatch.setattr(node.api, "watch", from_long_ago)
    feed = node.feed()
    feed.start(lambda: failures.append(feed.pods.failure))
    wait_for_pods(feed, "later")
    feed.stop()
    assert not any(failures[failures.index(None) :])
