"""Two real operators with the chart's roles, behind a real API server's proxy. Agents are scripted.

The tests share one cluster, and the last one kills the leader.
"""

import asyncio
import base64
import contextlib
import functools
import http.client
import json
import os
import socket
import ssl
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from prometheus_client import CollectorRegistry

from fleetprof.api import profile_request, protocol
from fleetprof.api.agent_pb2 import Gap, Notice, UploadPart, UploadStart
from fleetprof.api.profile_request import ADMISSION_POLICY
from fleetprof.api.reply import Answer
from fleetprof_client.fetch.reply_reader import ReplyError, read_reply
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.fetch.audit import Audit
from fleetprof_operator.fetch.listener import MAX_ANONYMOUS
from fleetprof_operator.fetch.redemption import MAX_PER_TENANT
from fleetprof_operator.fetch.requests import Requests
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.metrics import Metrics
from tests.support.gateway import (
    HOME,
    POLICY_ROLES,
    ChartSite,
    Issued,
    ScriptedNode,
    endless,
    events_of,
    patiently,
    post,
    status_of,
    upload_of,
)
from tests.support.site import TLS_NAME, Caller
from tests.support.waiting import wait_for
from tools.localcluster import gateway
from tools.localcluster.cluster import Cluster

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """It has a cluster of its own, since the admission policy and its roles are cluster-wide."""
    with Cluster.temporary() as cluster, contextlib.ExitStack() as stack:
        site = ChartSite(cluster, tmp_path_factory.mktemp("site"))
        # A node that joins under a leader's eyes is known never to have had a pod.
        for name in "ab":
            cluster.add_node(name)
        replicas = [site.replica(address) for address in gateway.ADDRESSES]
        for replica in replicas:
            stack.callback(replica.kill)
            replica.launch()
        cluster.kubectl("create", "namespace", "shop")
        admin, tenant = site.certified("ada"), site.account("shop", "team")
        site.grant(admin, HOME)
        site.grant(tenant, "shop")
        for replica in replicas:
            replica.wait_until_ready()
        leader = wait_for(lambda: next((r for r in replicas if r.records("leading")), None))
        [standby] = [replica for replica in replicas if replica is not leader]
        gateway.route(cluster, [leader.address])
        a, b = (stack.enter_context(ScriptedNode(site, leader, name)) for name in "ab")
        yield SimpleNamespace(**locals())


@pytest.fixture(autouse=True)
def _nodes_answer(world):
    world.a.reset()
    world.b.reset()


def direct(world, replica, issued):
    """As a pod would call it."""
    address = (replica.address, gateway.PORT)
    return patiently(lambda: post(world.cluster, address, issued.path, issued.headers))


def logged(replica, message, issued):
    request = f"{issued.namespace}/{issued.name}"
    return wait_for(lambda: [r for r in replica.records(message) if r.get("request") == request])


def outcomes(events):
    return sorted((e.node, e.profile if isinstance(e, Answer) else e.reason) for e in events)


def recorded_nodes(site):
    text = site.get("configmap", "fleetprof-nodes")["data"]["nodes-v1"]
    return json.loads(zlib.decompress(base64.b64decode(text)))["present"]


def held_open(world, release):
    """Node a starts its uploads, and ends them when told."""

    def script(query):
        yield UploadPart(start=UploadStart(id=query.id, node="a"))
        release.wait()
        yield UploadPart(end={})

    world.a.script = script


def test_a_certificate_user_reads_every_node_and_is_logged_by_name(world):
    profile = os.urandom(3 * protocol.MAX_CHUNK_BYTES)
    chunks = [profile[at : at + 100_000] for at in range(0, len(profile), 100_000)]
    gap = Gap(from_age_s=900, to_age_s=63, reason="Evicted", lost=True)
    world.a.script = lambda query: upload_of(query, "a", *chunks, gaps=[gap])
    filters = {"namespace": "n", "workload": "Job/w", "revision": "r", "pod": "o", "container": "c"}
    issued = world.admin.create(HOME, profile="OffCPU", toAgeMs=60_000, **filters)
    plan, events = events_of(world.admin.redeem(issued))

    assert (plan.nodes, plan.confined_to) == (2, "")
    assert outcomes(events) == [("a", profile), ("b", b"from b")]
    assert [list(event.end.gaps) for event in events if event.node == "a"] == [[gap]]
    [query] = world.b.queries
    assert {name: getattr(query, name) for name in filters} == filters
    assert (query.policy, query.kind, query.confined_to) == ("p", "OffCPU", "")
    assert query.to_age_s > 60
    assert query.from_age_s - query.to_age_s == pytest.approx(240)
    [record] = logged(world.leader, "fetch ended", issued)
    assert (record["requester"], record["outcome"]) == ("ada", "partial")
    assert record["causes"] == ["Evicted"]
    assert (record["bytes"], record["query"]["pod"]) == (len(profile) + 6, "o")
    assert issued.secret not in world.leader.log
    assert world.leader.metric("api_errors_total", method="POST") <= 1  # A race for the Lease.


def test_a_token_user_is_confined_and_hears_only_of_nodes_with_its_samples(world):
    world.b.script = lambda query: upload_of(query, "b")
    issued = world.tenant.create("shop")
    plan, events = events_of(world.tenant.redeem(issued))
    assert plan.confined_to == "shop"
    assert outcomes(events) == [("", b""), ("a", b"from a")]
    assert [query.confined_to for query in world.a.queries + world.b.queries] == ["shop", "shop"]
    [record] = logged(world.leader, "fetch started", issued)
    assert record["requester"] == "system:serviceaccount:shop:team"


@pytest.mark.parametrize("reach", [{"namespace": "vault"}, {"policy": "vault/p"}], ids=str)
def test_a_tenant_is_refused_another_namespace(world, reach):
    issued = world.tenant.create("shop", **reach)
    status, body = status_of(world.tenant.redeem(issued))
    assert (status, body["reason"], world.a.queries) == (403, "Forbidden", [])
    assert "cannot read vault" in body["message"]
    assert logged(world.leader, "fetch refused", issued)[0]["requester"] == world.tenant.name


def test_only_the_readers_role_makes_a_request_and_only_where_it_is_bound(world):
    for role in POLICY_ROLES:
        world.site.grant(world.tenant, HOME, f"fleetprof-{role}")
    policies = f"/apis/fleetprof.dev/v1alpha1/namespaces/{HOME}/podprofilingpolicies"
    wait_for(lambda: world.tenant.api("GET", policies)[0] == 200)
    assert world.tenant.try_create(HOME)[0] == 403
    assert world.tenant.try_create("default")[0] == 403
    assert world.tenant.api("GET", profile_request.requests_path("shop"))[0] == 403
    service = f"/api/v1/namespaces/{HOME}/services"
    assert world.tenant.api("POST", f"{service}/https:{gateway.SERVICE}:agents/proxy/")[0] == 403


@pytest.mark.parametrize(("user", "namespace"), [("admin", HOME), ("tenant", "shop")])
def test_nobody_can_name_another_requester_or_keep_a_request_alive(world, user, namespace):
    user = getattr(world, user)
    status, body = user.try_create(namespace, requester="grace")
    assert (status, "your own user name" in body["message"]) == (403, True)
    status, body = user.try_create(namespace, metadata={"finalizers": ["a.example/b"]})
    assert (status, "no finalizer" in body["message"]) == (422, True)


def test_not_even_the_clusters_admin_can_change_a_request(world):
    issued = world.tenant.create("shop")
    for change in ({"requester": "grace"}, {"secretHash": "0" * 64}, {"pod": "other"}):
        patch = ["patch", "preq", issued.name, "--type=merge", "-p", json.dumps({"spec": change})]
        assert "can't be changed" in world.cluster.kubectl("-n", "shop", *patch, check=False).stderr


def test_a_pod_gets_nothing_without_the_secret_and_spoils_nothing(world):
    issued = world.admin.create(HOME)
    tenants = world.tenant.create("shop")
    guesses = [profile_request.new_secret(), profile_request.hash_of(issued.secret), tenants.secret]
    tries = [Issued(HOME, issued.name, secret) for secret in [*guesses, ""]]
    tries += [Issued(HOME, tenants.name, tenants.secret), Issued(HOME, "..", issued.secret)]
    answers = [status_of(direct(world, world.leader, each)) for each in tries]
    assert answers == [(404, answers[0][1])] * len(tries)
    assert world.a.queries == []
    assert not [r for r in logged(world.leader, "fetch refused", issued) if "requester" in r]
    assert len(events_of(world.admin.redeem(issued))[1]) == 2


def test_the_standby_serves_through_the_proxy_and_both_have_the_channels_certificate(world):
    gateway.route(world.cluster, [world.standby.address])
    try:
        issued = world.admin.create(HOME)
        assert outcomes(events_of(world.admin.redeem(issued))[1]) == [
            ("a", b"from a"),
            ("b", b"from b"),
        ]
        assert status_of(world.admin.redeem(issued))[1]["reason"] == "Unknown"
    finally:
        gateway.route(world.cluster, [world.leader.address])
    tls = ssl.create_default_context(cadata=world.site.bundle())
    for address in gateway.ADDRESSES:
        with world.cluster.entered(), socket.create_connection((address, gateway.PORT)) as plain:
            tls.wrap_socket(plain, server_hostname=TLS_NAME).close()


def test_of_many_who_redeem_at_once_at_both_replicas_one_succeeds(world):
    issued = world.admin.create(HOME)

    def attempt(replica):
        with direct(world, replica, issued) as response:
            response.read()
            return response.status

    with ThreadPoolExecutor(4) as pool:
        statuses = sorted(pool.map(attempt, [world.leader, world.standby] * 2))
    assert (statuses, len(world.a.queries)) == ([200, 404, 404, 404], 1)
    assert issued.name not in world.site.kubectl("get", "preq")


def test_two_replicas_that_both_believe_they_lead_redeem_a_request_once(world):
    async def race(issued):
        kube = Kube(Credentials(str(world.cluster.kubeconfig)), Metrics())
        rivals = [Requests(kube, Audit(CollectorRegistry()), HOME) for _ in range(8)]
        try:
            tickets = await asyncio.gather(
                *(r.find(HOME, issued.name, issued.secret) for r in rivals)
            )
            tries = map(Requests.redeem, rivals, tickets)
            return await asyncio.gather(*tries, return_exceptions=True)
        finally:
            await kube.close()

    issued = world.admin.create(HOME)
    with world.cluster.entered():
        results = asyncio.run(race(issued))
    assert sorted(type(each).__name__ for each in results) == ["DeniedError"] * 7 + ["RequestSpec"]


def test_without_the_admission_policy_nothing_is_served(world):
    binding = ["patch", "validatingadmissionpolicybinding", ADMISSION_POLICY, "--type=merge", "-p"]
    world.cluster.kubectl(*binding, '{"spec": {"validationActions": ["Audit"]}}')
    try:
        wait_for(lambda: not gateway.is_pinning(world.cluster))
        lasting = {"finalizers": ["a.example/b"]}
        forged = world.tenant.create("shop", requester="grace", metadata=lasting)
        status, body = status_of(world.tenant.redeem(forged))
    finally:
        world.cluster.kubectl(*binding, '{"spec": {"validationActions": ["Deny"]}}')
        wait_for(lambda: gateway.is_pinning(world.cluster))
    assert (status, body["reason"]) == (403, "Unpinned")
    # Its finalizer keeps it until the policy is back, and it must not work then either.
    assert "grace" in world.cluster.kubectl("-n", "shop", "get", "preq", forged.name).stdout
    assert status_of(world.tenant.redeem(forged))[0] == 404
    assert world.a.queries == []


def test_an_upload_is_taken_only_from_the_node_that_was_asked(world):
    world.a.script = lambda query: None
    authorities = world.site.bundle()
    with world.admin.redeem(world.admin.create(HOME, nodes=["a"])) as response:
        [query] = wait_for(lambda: world.a.queries)
        for claimed in "ab":
            forged = world.b.upload(upload_of(query, claimed, b"forged"))
            assert forged.code() == grpc.StatusCode.PERMISSION_DENIED
        with Caller(world.leader, authorities, "a", "") as stranger:
            forged = ScriptedNode.upload(stranger, upload_of(query, "a", b"forged"))
            assert forged.code() == grpc.StatusCode.UNAUTHENTICATED
        assert world.a.upload(upload_of(query, "a", b"real")).code() == grpc.StatusCode.OK
        assert outcomes(events_of(response)[1]) == [("a", b"real")]
    assert world.a.upload(upload_of(query, "a", b"again")).code() == grpc.StatusCode.ABORTED
    assert world.b.queries == []


BAD_UPLOADS = {
    "endless": lambda query: endless(query, "a"),
    "endless and empty": lambda query: endless(query, "a", 0),
    "one large chunk": lambda query: upload_of(query, "a", bytes(protocol.MAX_CHUNK_BYTES + 1)),
    "a large end": lambda query: upload_of(query, "a", notices=[Notice(message="x" * 70_000)]),
    "a wrong size": lambda query: upload_of(query, "a", b"half", bytes=8),
    "no end": lambda query: list(upload_of(query, "a", b"half"))[:-1],
}


@pytest.mark.parametrize("fault", BAD_UPLOADS)
def test_a_bad_upload_costs_only_its_own_node(world, fault):
    world.a.script = BAD_UPLOADS[fault]
    assert outcomes(world.admin.fetch(HOME)[1]) == [("a", "Broken"), ("b", b"from b")]


def test_a_tenant_that_hogs_its_places_keeps_no_administrator_out(world):
    release = threading.Event()
    held_open(world, release)
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        for _ in range(MAX_PER_TENANT):
            assert (
                stack.enter_context(world.tenant.redeem(world.tenant.create("shop"))).status == 200
            )
        wait_for(lambda: world.a.queries)
        world.a.reset()
        waiting = world.tenant.create("shop")
        assert status_of(world.tenant.redeem(waiting))[1]["reason"] == "Busy"
        assert outcomes(world.admin.fetch(HOME)[1]) == [("a", b"from a"), ("b", b"from b")]
    wait_for(lambda: world.leader.metric("fetches_running") == 0)
    assert len(events_of(world.tenant.redeem(waiting))[1]) == 2


def test_junk_and_a_flood_from_one_address_leave_no_mark(world):
    def dial():
        target = (world.leader.address, gateway.PORT)
        with world.cluster.entered():
            return socket.create_connection(target, timeout=60, source_address=("127.0.2.1", 0))

    def is_rationed():
        for _ in range(50):
            dial().close()
        return world.leader.metric("fetch_connections_dropped_total", cause="rate")

    before, tls = len(world.leader.log), ssl.create_default_context(cadata=world.site.bundle())
    for junk in (b"\0\r\n\r\n", b"POST / HTTP/1.1\r\nA: " + b"a" * 10_000 + b"\r\n\r\n"):
        with tls.wrap_socket(dial(), server_hostname=TLS_NAME) as connection:
            connection.sendall(junk)
            assert b" 400 " in connection.recv(100)
    wait_for(is_rationed)
    assert len(world.admin.fetch(HOME)[1]) == 2
    assert '"level": "error"' not in world.leader.log[before:]


def test_anonymous_callers_who_hold_every_connection_keep_nobody_out(world):
    with contextlib.ExitStack() as stack:
        with world.cluster.entered():
            for number in range(MAX_ANONYMOUS + 8):
                source = (f"127.0.1.{number}", 0)
                target = (world.leader.address, gateway.PORT)
                stack.enter_context(socket.create_connection(target, source_address=source))
        assert len(world.admin.fetch(HOME)[1]) == 2
    dropped = functools.partial(world.leader.metric, "fetch_connections_dropped_total")
    assert dropped(cause="room") + dropped(cause="slow") >= 8


def test_a_failover_cuts_a_reply_redeems_nothing_twice_and_forgets_no_node(world):
    cluster, site, admin = world.cluster, world.site, world.admin
    for name in ("bare", "gone"):
        cluster.add_node(name)
    wait_for(lambda: "gone" in recorded_nodes(site))
    cluster.kubectl("delete", "node", "gone")
    wait_for(lambda: world.leader.metric("nodes") == 3)
    absent = [("bare", "NoAgent"), ("gone", "LeftCluster")]
    events = admin.fetch(HOME)[1]
    assert outcomes(events)[2:] == absent
    assert {event.node for event in world.tenant.fetch("shop")[1]} - {""} == {"a", "b"}

    release = threading.Event()
    held_open(world, release)
    begun, unredeemed = admin.create(HOME), admin.create(HOME, nodes=["a", "gone", "nowhere"])
    with admin.redeem(begun) as response:
        events = read_reply(response.read)
        next(events)
        world.leader.stop()
        with pytest.raises((ReplyError, OSError, http.client.IncompleteRead)):
            list(events)
    release.set()
    wait_for(lambda: world.standby.records("leading"))
    gateway.route(cluster, [world.standby.address])
    with ScriptedNode(site, world.standby, "a", token=world.a.token):
        assert status_of(admin.redeem(begun))[0] == 404
        assert outcomes(events_of(admin.redeem(unredeemed))[1]) == [
            ("a", b"from a"),
            ("gone", "LeftCluster"),
            ("nowhere", "UnknownNode"),
        ]
    assert logged(world.leader, "fetch ended", begun)[0]["outcome"] == "cut"
