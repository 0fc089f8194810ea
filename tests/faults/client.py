"""The test's own way to the API server: requests, watches and fetches, with no kubectl to start."""

import contextlib
import http.client
import json
import ssl
import threading

from fleetprof.api import profile_request as requests
from fleetprof.api.names import API_VERSION
from fleetprof.api.reply import Answer, ReplyError, read_reply

POLICIES = f"/apis/{API_VERSION}/profilingpolicies"
NODES = f"/apis/{API_VERSION}/profilingnodes"
_APPLY = {"Content-Type": "application/apply-patch+yaml"}


class Unavailable(Exception):
    """What a fault may well cause."""


class Client:
    def __init__(self, cluster):
        self._cluster = cluster
        pki = cluster.folder / "pki"
        self._tls = ssl.create_default_context(cafile=pki / "ca.crt")
        self._tls.load_cert_chain(pki / "admin.crt", pki / "admin.key")

    @contextlib.contextmanager
    def _opened(self, method, path, body=None, headers=None):
        server = http.client.HTTPSConnection("127.0.0.1", 6443, context=self._tls, timeout=60)
        try:
            with self._cluster.entered():
                server.connect()
            headers = {"Content-Type": "application/json", **(headers or {})}
            server.request(method, path, body and json.dumps(body), headers)
            response = server.getresponse()
            if response.status >= 300 and (method, response.status) != ("DELETE", 404):
                raise Unavailable(f"{method} {path}: {response.status} {response.read()}")
            yield response
        except (OSError, http.client.HTTPException, ReplyError) as error:
            raise Unavailable(f"{method} {path}: {error!r}") from error
        finally:
            server.close()

    def request(self, method, path, body=None, headers=None):
        with self._opened(method, path, body, headers) as response:
            return json.load(response)

    def apply(self, policy):
        path = f"{POLICIES}/{policy['metadata']['name']}?fieldManager=faults"
        return self.request("PATCH", path, policy, _APPLY)

    def fetch(self, policy, kind, age_s):
        """The one node's answer for the last `age_s`."""
        gateway = requests.Gateway.of(self.request("GET", requests.DISCOVERY_PATH))
        secret = requests.new_secret()
        spec = {"requester": "admin", "secretHash": requests.hash_of(secret), "policy": policy}
        spec |= {"profile": kind, "fromAgeMs": round(age_s * 1000), "toAgeMs": 0}
        body = requests.manifest(requests.parse_request_spec(spec))
        made = self.request("POST", requests.requests_path(gateway.namespace), body)
        path = gateway.redeem_path(gateway.namespace, made["metadata"]["name"])
        with self._opened("POST", path, headers={requests.SECRET_HEADER: secret}) as response:
            events = list(read_reply(response.read))
        for event in events:
            if isinstance(event, Answer) and not event.end.HasField("failure"):
                return event
        raise Unavailable(f"the node did not answer: {events}")

    @contextlib.contextmanager
    def watching(self, path, on_object):
        """After a restart of the API server it starts from the present, as every watch must."""
        is_over = threading.Event()

        def follow():
            version = ""
            while not is_over.wait(0.1):
                query = f"{path}?watch=1&timeoutSeconds=2&resourceVersion={version}"
                with contextlib.suppress(Unavailable), self._opened("GET", query) as response:
                    for event in (json.loads(line) for line in response if line.endswith(b"\n")):
                        version = event["object"]["metadata"].get("resourceVersion", "")
                        if event["type"] in ("ADDED", "MODIFIED"):
                            on_object(event["object"])

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join(70)
