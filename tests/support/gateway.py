"""The chart's side of fetching on a real API server, the users who call it, and scripted nodes."""

import contextlib
import functools
import http.client
import itertools
import json
import ssl
import threading

import grpc

from fleetprof.api import profile_request, protocol
from fleetprof.api.agent_pb2 import AgentMessage, Host, Report, UploadEnd, UploadPart, UploadStart
from fleetprof.api.profile_request import SECRET_HEADER, Gateway
from fleetprof_client.fetch.reply_reader import read_reply
from tests.support.chart import render
from tests.support.site import LEASE, Caller, Replica, Site
from tests.support.waiting import wait_for
from tools import host
from tools.localcluster import gateway

HOME = gateway.NAMESPACE
POLICY_ROLES = ("view", "admin", "tenant-view", "tenant-edit")


class ChartSite(Site):
    """The operator has the chart's roles, and no others."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.namespace = cluster, folder, HOME
        gateway.publish(cluster)
        chart = render(namespace=HOME)
        objects = [chart[f"{kind}/fleetprof-ca"] for kind in ("Secret", "ConfigMap")]
        objects += [chart[f"ClusterRole/fleetprof-{role}"] for role in POLICY_ROLES]
        for kind in ("ClusterRole", "Role"):
            objects += [chart[f"{kind}/fleetprof-{name}"] for name in ("operator", "agent")]
            objects.append(self._binding(kind, "fleetprof-agent", "agent"))
            for role in ("fleetprof-operator", "fleetprof-fetch-client"):
                objects.append(self._binding(kind, role, "operator"))
        for name in ("operator", "agent"):
            objects.append(
                {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
            )
        self.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, objects)))

    def flags(self, address):
        flags = [f"--lease={LEASE}", f"--advertise-address={address}", gateway.READERS_FLAG]
        return [*flags, "--nodes-configmap=fleetprof-nodes"]

    def replica(self, address):
        replica = Replica(self, *self.flags(address), f"--fetch-listen={address}:{gateway.PORT}")
        replica.address = address
        return replica

    def certified(self, name):
        """A user with a client certificate."""
        pki, key = self.cluster.folder / "pki", self.folder / f"{name}.pem"
        argv = ["openssl", "req", "-x509", "-config", "/dev/null", "-newkey", "ed25519", "-nodes"]
        argv += ["-subj", f"/CN={name}", "-CA", pki / "ca.crt", "-CAkey", pki / "ca.key"]
        key.write_text(host.run([*argv, "-keyout", "-"]).stdout)
        return User(self.cluster, certificate=key)

    def account(self, namespace, name):
        """A user with a token."""
        self.cluster.kubectl("-n", namespace, "create", "serviceaccount", name)
        token = self.cluster.kubectl("-n", namespace, "create", "token", name).stdout.strip()
        return User(self.cluster, token=token)

    def grant(self, user, namespace, role=gateway.READER_ROLE):
        name = f"{role}-{user.name.replace(':', '-')}"
        binding = ["rolebinding", name, f"--clusterrole={role}", f"--user={user.name}"]
        self.cluster.kubectl("-n", namespace, "create", *binding)


def post(cluster, address, path, headers, tls=None, body=None, method="POST"):
    """The response, with its body unread. Without `tls`, any certificate will do."""
    if tls is None:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    connection = http.client.HTTPSConnection(*address, context=tls, timeout=60)
    with cluster.entered():
        connection.connect()
    connection.request(method, path, body, headers | {"Connection": "close"})
    return connection.getresponse()


def patiently(call):
    """A client tries again after a 503, which a replica gives while it can't tell who leads."""

    def attempt():
        if (response := call()).status != 503:
            return [response]
        return response.close()

    return wait_for(attempt, what="a leader")[0]


def status_of(response):
    with response:
        return response.status, json.loads(response.read())


class Issued:
    def __init__(self, namespace, name, secret):
        self.namespace, self.name, self.secret = namespace, name, secret
        self.path = profile_request.REDEEM_PATH.format(namespace=namespace, name=name)
        self.headers = {SECRET_HEADER: secret}


class User:
    """Follows the steps in fleetprof.api.profile_request."""

    def __init__(self, cluster, token=None, certificate=None):
        self._cluster = cluster
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._tls = ssl.create_default_context(cafile=cluster.folder / "pki" / "ca.crt")
        if certificate:
            self._tls.load_cert_chain(certificate)
        _, review = self.api("POST", profile_request.WHO_AM_I_PATH, profile_request.WHO_AM_I)
        self.name = review["status"]["userInfo"]["username"]

    @functools.cached_property
    def gateway(self):
        """It is known only to one whom the operator has seen to be a reader."""
        path = profile_request.DISCOVERY_PATH
        wait_for(lambda: self.api("GET", path)[0] == 200, what="leave to find the operator")
        return Gateway.of(self.api("GET", path)[1])

    def open(self, method, path, body=None, headers=None):
        headers = {"Content-Type": "application/json"} | self._headers | (headers or {})
        data = None if body is None else json.dumps(body)
        return post(self._cluster, ("127.0.0.1", 6443), path, headers, self._tls, data, method)

    def api(self, *arguments, **options):
        return status_of(self.open(*arguments, **options))

    def try_create(self, where, secret="s" * 43, metadata=None, **spec):
        body = profile_request.manifest(profile_request.FORGERY)
        body["metadata"] |= metadata or {}
        body["spec"] |= {"requester": self.name, "secretHash": profile_request.hash_of(secret)}
        body["spec"] |= {"policy": "p", "fromAgeMs": 300_000} | spec
        return self.api("POST", profile_request.requests_path(where), body)

    def create(self, where, **spec):
        secret = profile_request.new_secret()
        status, body = self.try_create(where, secret, **spec)
        assert status == 201, body
        return Issued(where, body["metadata"]["name"], secret)

    def redeem(self, issued):
        path = self.gateway.redeem_path(issued.namespace, issued.name)
        return patiently(lambda: self.open("POST", path, headers=issued.headers))

    def fetch(self, where, **spec):
        return events_of(self.redeem(self.create(where, **spec)))


def events_of(response):
    """The plan, and each node's Answer or Missing."""
    with response:
        assert response.status == 200, response.read()
        plan, *events = read_reply(response.read)
    return plan, [event for event in events if hasattr(event, "node")]


def upload_of(query, node, *chunks, **end):
    yield UploadPart(start=UploadStart(id=query.id, node=node))
    yield from (UploadPart(chunk=chunk) for chunk in chunks)
    yield UploadPart(end=UploadEnd(**{"bytes": sum(map(len, chunks))} | end))


class ScriptedNode(Caller):
    """An agent on the real protocol, over TLS. `script` turns a Fetch into an upload, or None."""

    def __init__(self, site, replica, node, features=protocol.AGENT_FEATURES, token=None):
        self.token = token or site.token(site.pod(node))
        super().__init__(replica, site.bundle(), node, self.token)
        self.node = node
        self.queries = []
        self.reset()
        self.outbox.put(AgentMessage(report=Report(host=Host(features=features))))
        assert self.is_admitted()
        threading.Thread(target=self._obey, daemon=True).start()

    def reset(self):
        self.queries.clear()
        self.script = lambda query: upload_of(query, self.node, b"from ", self.node.encode())

    def upload(self, parts):
        call = self._channel.stream_unary(protocol.UPLOAD_METHOD, UploadPart.SerializeToString)
        return call.future(iter(parts))

    def _obey(self):
        calls = []  # gRPC cancels one that is let go.
        with contextlib.suppress(grpc.RpcError, ValueError):
            for message in filter(lambda message: message.HasField("fetch"), self.call):
                self.queries.append(message.fetch)
                if parts := self.script(message.fetch):
                    calls.append(self.upload(parts))


def endless(query, node, size=protocol.MAX_CHUNK_BYTES):
    start = UploadPart(start=UploadStart(id=query.id, node=node))
    return itertools.chain([start], itertools.repeat(UploadPart(chunk=bytes(size))))
