"""Who gets a stream over TLS, judged by the real API server's TokenReview."""

import asyncio
import json
import socket

import grpc
import pytest

from fleetprof.api.agent_pb2 import AgentMessage, Report
from fleetprof.api.protocol import MAX_MESSAGE_BYTES
from fleetprof_agent.control.link import Link
from fleetprof_agent.control.trust import TlsOptions, Trust
from fleetprof_operator.channel.server import MESSAGES_AT_ONCE
from fleetprof_operator.channel.tokens import FAILURES_AT_ONCE
from tests.support.policies import apply_policy, wait_for_status
from tests.support.scripted_agent import open_stream
from tests.support.site import TLS_NAME, Caller, Replica, Site, replace_file
from tests.support.waiting import wait_for

UNAUTHENTICATED, DENIED = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    cluster.reset()
    for node in ("a", "b"):
        cluster.add_node(node)
    yield Site(cluster, tmp_path_factory.mktemp("site"))
    cluster.reset()


@pytest.fixture(scope="module")
def operator(site):
    with Replica(site, "--token-recheck=1s") as running:
        # Begun here, since the API server remembers a deleted pod's token for ten seconds.
        running.first_token = (running.account_dir / "token").read_text()
        successor = site.token(site.pod("control", "operator"), audience=None)
        replace_file(running.account_dir / "token", successor)
        site.delete_pod(running.pod)
        yield running


@pytest.fixture(scope="module")
def call(site, operator):
    authorities = site.bundle()
    return lambda node, token: Caller(operator, authorities, node, token)


@pytest.fixture(scope="module")
def token_of_a(site):
    return site.token(site.pod("a"))


def test_each_impostor_is_refused_logged_and_counted_and_displaces_nobody(
    site, operator, call, token_of_a
):
    impostors = {
        "no_token": ("", UNAUTHENTICATED),
        "invalid_token": (token_of_a[:-8] + "A" * 8, UNAUTHENTICATED),
        "wrong_audience": (site.token(site.pod("a"), audience=None), UNAUTHENTICATED),
        "wrong_account": (site.token(site.pod("a", "stranger")), DENIED),
        "no_node": (site.token(), DENIED),
        "wrong_node": (site.token(site.pod("b")), DENIED),
    }
    with call("a", token_of_a) as real:
        assert real.is_admitted()
        for reason, (token, code) in impostors.items():
            before = operator.metric("refusals_total", reason=reason)
            with call("a", token) as impostor:
                assert not impostor.is_admitted(), reason
                assert impostor.call.code() == code, reason
            assert operator.metric("refusals_total", reason=reason) == before + 1
            assert operator.records("refused an agent")[-1]["reason"] == reason
        assert real.call.is_active()
    assert not [token for token, _ in impostors.values() if token and token in operator.log]


def test_a_stream_ends_with_its_pod_unless_its_token_was_renewed(site, operator, call, token_of_a):
    doomed = [site.pod("a"), site.pod("b")]
    with call("a", site.token(doomed[0])) as renewed, call("b", site.token(doomed[1])) as stale:
        assert renewed.is_admitted()
        assert stale.is_admitted()
        renewed.outbox.put(AgentMessage(token=token_of_a))
        for pod in doomed:
            site.delete_pod(pod)
        assert stale.call.code() == UNAUTHENTICATED
        reviews = operator.metric("token_reviews_total")
        wait_for(lambda: operator.metric("token_reviews_total") >= reviews + 2)
        assert renewed.call.is_active()


def test_the_real_link_sends_its_renewed_token_and_says_why_it_is_refused(
    site, operator, token_of_a, tmp_path, caplog
):
    (tmp_path / "ca").write_text(site.bundle())
    replace_file(tmp_path / "token", token_of_a)
    other = site.token(site.pod("b"))
    trust = Trust(TlsOptions(TLS_NAME, None, tmp_path / "ca", tmp_path / "token"), None)

    def causes():
        return [record.cause for record in caplog.records if hasattr(record, "cause")]

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.02)

    async def scene():
        link = Link(operator.target, "a", lambda _: None, trust)
        async with asyncio.timeout(60), asyncio.TaskGroup() as group:
            running = group.create_task(link.run())
            await until(lambda: link.connected)
            caplog.clear()
            replace_file(tmp_path / "token", other)
            link.report(None)
            await until(lambda: len(causes()) >= 2)
            running.cancel()

    asyncio.run(scene())
    assert causes()[:2] == [
        "PERMISSION_DENIED: the new token is for the node b, not a",
        "PERMISSION_DENIED: the token is for the node b, not a",
    ]


def test_plain_text_and_noise_get_nothing_and_leave_the_log_as_json(operator):
    with grpc.insecure_channel(operator.target) as channel:
        assert open_stream(channel, []).code() == grpc.StatusCode.UNAVAILABLE
    with socket.socket(socket.AF_UNIX) as noise:
        noise.connect(operator.target.removeprefix("unix:"))
        noise.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert b"HTTP" not in noise.recv(100)
    assert all(json.loads(line) for line in operator.log.splitlines())


def test_a_fast_stream_is_slowed_and_a_huge_message_ends_it(operator, call, token_of_a):
    with call("a", token_of_a) as agent:
        assert agent.is_admitted()
        reports = operator.metric("reports_total")
        for _ in range(2 * MESSAGES_AT_ONCE):
            agent.outbox.put(AgentMessage(report=Report()))
        wait_for(lambda: operator.metric("reports_total") == reports + 2 * MESSAGES_AT_ONCE)
        assert operator.metric("messages_delayed_total") > 0
        agent.outbox.put(bytes(MAX_MESSAGE_BYTES + 1))
        assert agent.call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED


def test_the_operator_goes_on_with_its_pod_s_next_token(site, operator):
    old = operator.first_token
    as_old = ("--kubeconfig=/dev/null", "--server=https://127.0.0.1:6443", f"--token={old}")
    check = (*as_old, f"--certificate-authority={operator.account_dir}/ca.crt", "get", "--raw=/api")
    wait_for(lambda: "logged in" in site.cluster.kubectl(*check, check=False).stderr)

    apply_policy(site.cluster, "after")
    wait_for_status(site.cluster, "after", Reconciling="True")


def test_a_flood_of_bad_tokens_is_mostly_neither_reviewed_nor_logged(operator, call):
    """Last, since it leaves this address in disgrace for a while."""
    sent = 0
    while operator.metric("refusals_total", reason="overloaded") < 2 * FAILURES_AT_ONCE:
        callers = [call("a", f"junk-{sent + number}") for number in range(20)]
        sent += len(callers)
        for caller in callers:
            with caller:
                assert not caller.is_admitted()
        assert sent < 1000
    logged = [r for r in operator.records("refused an agent") if r["reason"] == "overloaded"]
    assert 0 < len(logged) < operator.metric("refusals_total", reason="overloaded")
