"""The API server as its administrator, with no process to start.

kubectl takes some 50 ms of CPU a call, so tests that polled with it kept a core busy with waiting.
What a user would type still goes through kubectl.
"""

import contextlib
import http.client
import json
import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import urlencode

from fleetprof.errors import FleetprofError
from tools.localcluster.sandbox import Sandbox

PORT = 6443
Object = dict[str, Any]


class RequestError(FleetprofError):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status
        """None if there was no answer."""


class _Resource(NamedTuple):
    prefix: str
    plural: str
    namespaced: bool


class Api:
    """A `kind` is any name that kubectl takes for it: plural, singular or short."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._resources: dict[str, _Resource] = {}

    @cached_property
    def tls(self) -> ssl.SSLContext:
        pki = self._sandbox.folder / "pki"
        context = ssl.create_default_context(cafile=pki / "ca.crt")
        context.load_cert_chain(pki / "admin.crt", pki / "admin.key")
        return context

    @contextlib.contextmanager
    def opened(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        server = http.client.HTTPSConnection("127.0.0.1", PORT, context=self.tls, timeout=60)
        try:
            with self._sandbox.entered():
                server.connect()
            headers = {"Content-Type": "application/json", **(headers or {})}
            server.request(method, path, None if body is None else json.dumps(body), headers)
            response = server.getresponse()
            if response.status >= 300:
                said = response.read().decode(errors="replace")
                raise RequestError(f"{method} {path}: {response.status} {said}", response.status)
            yield response
        except (OSError, http.client.HTTPException) as error:
            raise RequestError(f"{method} {path}: {error!r}") from error
        finally:
            server.close()

    def request(
        self, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
    ) -> Object:
        with self.opened(method, path, body, headers) as response:
            answer: Object = json.load(response)
        return answer

    def path(self, kind: str, name: str = "", namespace: str | None = "default") -> str:
        """Of one object, or of the collection. With `namespace` None, that is across all."""
        if kind not in self._resources:
            self._discover()
        if not (resource := self._resources.get(kind)):
            raise RequestError(f"the API server has no resource {kind}", 404)
        scope = f"/namespaces/{namespace}" if resource.namespaced and namespace else ""
        return f"{resource.prefix}{scope}/{resource.plural}/{name}".removesuffix("/")

    def get(self, kind: str, name: str, namespace: str = "default") -> Object:
        found = self.request("GET", self.path(kind, name, namespace))
        found["metadata"].pop("managedFields", None)
        return found

    def find(self, kind: str, name: str, namespace: str = "default") -> Object | None:
        with unless_absent():
            return self.get(kind, name, namespace)
        return None

    def items(self, kind: str, namespace: str | None = None, **query: str) -> list[Object]:
        path = f"{self.path(kind, namespace=namespace)}?{urlencode(query)}"
        return list(self.request("GET", path)["items"])

    def delete_all(self, kind: str) -> None:
        with unless_absent():
            for namespace in {each["metadata"].get("namespace") for each in self.items(kind)}:
                self.request("DELETE", self.path(kind, namespace=namespace))

    @contextlib.contextmanager
    def watching(
        self, kind: str, on_object: Callable[[Object], None], **query: str
    ) -> Iterator[None]:
        """Hands over each version of each object, from another thread.

        It resumes where a watch ended, or from the present if the server has forgotten that place.
        """
        path, is_over = self.path(kind, namespace=None), threading.Event()

        def follow() -> None:
            # Without a version it waits for its cache to be proved fresh, which takes a write.
            query.update(watch="1", timeoutSeconds="2", resourceVersion="0")
            while not is_over.wait(0.05):
                with (
                    contextlib.suppress(FleetprofError),
                    self.opened("GET", f"{path}?{urlencode(query)}") as lines,
                ):
                    for event in (json.loads(line) for line in lines if line.endswith(b"\n")):
                        changed = event["object"]
                        query["resourceVersion"] = changed["metadata"].get("resourceVersion", "0")
                        if event["type"] in ("ADDED", "MODIFIED") and not is_over.is_set():
                            on_object(changed)

        threading.Thread(target=follow, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def _discover(self) -> None:
        groups = self.request("GET", "/apis")["groups"]
        prefixes = [f"/apis/{each['preferredVersion']['groupVersion']}" for each in groups]
        # The core group comes last, since its `events` are the ones that kubectl means.
        found = {}
        for prefix in (*prefixes, "/api/v1"):
            with unless_absent():
                for each in self.request("GET", prefix)["resources"]:
                    resource = _Resource(prefix, each["name"], each["namespaced"])
                    for name in (each["name"], each["singularName"], *each.get("shortNames", ())):
                        found[name] = resource
        self._resources |= found


@contextlib.contextmanager
def unless_absent() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.status != 404:
            raise
