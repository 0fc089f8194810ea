"""The command's requests to the API server, with each failure as one line and its remedy.

They are sent by the `kubernetes` package's REST layer, and objects stay plain JSON. After a 401 the
command logs in again once, since tokens expire, and it gives a busy server a few seconds.
"""

import contextlib
import functools
import json
import ssl
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import urllib3
from kubernetes.client import ApiException, Configuration
from kubernetes.client.rest import RESTClientObject

from fleetprof.api.names import API_VERSION, GROUP
from fleetprof.kube.errors import ApiError, message_in
from fleetprof.kube.list_watch import (
    PAGE_SIZE,
    WATCH,
    Body,
    Query,
    Transport,
    read_event,
    run_blocking,
)
from fleetprof.kube.trust import trust_as_kubectl
from fleetprof_client.kube.credentials import Credentials, Login, one_line

_CONNECT_S = 5
_READ_S = 30
_TRIES_WHEN_BUSY = 4
_METHODS = {"get": "GET", "list": "GET", "create": "POST", "delete": "DELETE"}


class Page(NamedTuple):
    items: list[Body]
    resource_version: str


class Access(NamedTuple):
    """What RBAC is asked for."""

    verb: str
    resource: str
    """In the plural, perhaps with a subresource, as in services/proxy."""
    namespace: str = ""
    group: str = GROUP
    name: str = ""

    def __str__(self) -> str:
        resource, slash, part = self.resource.partition("/")
        words = f"{self.verb} {resource}{self.group and '.'}{self.group}{slash}{part}"
        words += self.name and f" {self.name}"
        return words + (self.namespace and f" in the namespace {self.namespace}")

    @property
    def path(self) -> str:
        version = API_VERSION if self.group == GROUP else f"{self.group}/v1"
        root = f"/apis/{version}" if self.group else "/api/v1"
        scope = f"/namespaces/{quote(self.namespace, safe='')}" if self.namespace else ""
        resource, slash, part = self.resource.partition("/")
        name = self.name and f"/{quote(self.name, safe=':')}"
        return f"{root}{scope}/{resource}{name}{slash}{part}"


class Cluster:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._credentials = Credentials(kubeconfig, context)
        self._logging_in = threading.Lock()
        self._session = self._log_in()
        self.transport = Transport.blocking(self._page, self._watch, time.sleep)
        """For fleetprof's own kinds."""

    def default_namespace(self) -> str:
        return self._credentials.default_namespace()

    def pages(self, plural: str, namespace: str = "") -> Iterator[Page]:
        """Every object as of one moment."""

        async def read() -> list[Page]:
            pages = self.transport.pages(
                Access("list", plural, namespace).path, {"limit": PAGE_SIZE}
            )
            return [
                Page(each["items"], each["metadata"]["resourceVersion"]) async for each in pages
            ]

        yield from run_blocking(read())

    def call(self, access: Access, body: Body | None = None, **query: str) -> Body:
        """Gets, lists, creates or deletes. An ApiError has the server's own words."""
        path = f"{access.path}?{urlencode(query)}"
        headers = {"Content-Type": "application/json"}
        with self.open(_METHODS[access.verb], path, body, headers) as response:
            if response.status >= HTTPStatus.MULTIPLE_CHOICES:
                raise self.error_in(response, f"cannot {access}")
            return dict(json.loads(response.read()))

    def may(self, access: Access) -> bool:
        resource, _, part = access.resource.partition("/")
        attributes = access._asdict() | {"resource": resource, "subresource": part}
        review = Access("create", "selfsubjectaccessreviews", group="authorization.k8s.io")
        answer = self.call(review, {"spec": {"resourceAttributes": attributes}})
        return bool(answer.get("status", {}).get("allowed"))

    @contextlib.contextmanager
    def open(
        self,
        method: str,
        path: str,
        body: Body | None = None,
        headers: dict[str, str] | None = None,
        read_s: float = _READ_S,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """The response, whatever its status. A failure to read it is an ApiError too."""
        try:
            with self._answer(method, path, body, headers or {}, read_s) as response:
                yield response
        except (urllib3.exceptions.HTTPError, OSError, ApiException) as error:
            raise ApiError(
                f"cannot reach the API server at {self._server}: {cause_of(error)}"
            ) from error
        except (ValueError, KeyError, TypeError) as error:
            raise ApiError(
                f"{self._server} does not answer as a Kubernetes API server does. "
                "Check the kubeconfig's server and user"
            ) from error

    def error_in(self, response: urllib3.BaseHTTPResponse, lead: str) -> ApiError:
        if response.status == HTTPStatus.UNAUTHORIZED:
            return self._refusal("", "", response.status, b"")
        said = one_line(message_in(response.read(1 << 16)) or f"status {response.status}")
        return ApiError(f"{lead}: {said}", response.status)

    def _log_in(self) -> tuple[Login, Any]:
        settings = Configuration(retries=False)  # Nor does urllib3 then follow a redirect.
        login = self._credentials.log_in(settings, "fleetprof")
        if not settings.verify_ssl:  # The kubeconfig asks for this.
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        try:
            rest = RESTClientObject(settings)
            # The package has no setting for a context, and would leave it to urllib3.
            context = trust_as_kubectl(ssl.create_default_context(cafile=settings.ssl_ca_cert))
            context.check_hostname = bool(settings.verify_ssl)
            rest.pool_manager.connection_pool_kw["ssl_context"] = context
        except ImportError as error:
            raise ApiError("for a SOCKS proxy, run pip install PySocks") from error
        except (OSError, ValueError) as error:
            raise ApiError(f"cannot set up a connection: {one_line(str(error))}") from error
        return login, rest

    def _page(self, path: str, query: Query) -> Body:
        with self._get(path, "list", query, _READ_S) as response:
            page = json.loads(response.read())
            return {"items": page["items"], "metadata": page["metadata"]}

    @contextlib.contextmanager
    def _watch(self, path: str, query: Query) -> Iterator[Iterator[Body]]:
        def events() -> Iterator[Body]:
            rest, refusal = b"", functools.partial(self._refusal, path, "watch")
            while data := response.read1(1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                yield from (read_event(line, refusal) for line in lines if line)

        # The server ends the watch in time, so a longer silence means a dead connection.
        read_s = query["timeoutSeconds"] + _CONNECT_S
        with self._get(path, "watch", {**query, **WATCH}, read_s) as response:
            yield events()

    @contextlib.contextmanager
    def _get(
        self, path: str, verb: str, query: Query, read_s: float
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        headers = {"Accept-Encoding": "gzip"} if verb == "list" else {}
        with self.open("GET", f"{path}?{urlencode(query)}", None, headers, read_s) as response:
            if response.status != HTTPStatus.OK:
                raise self._refusal(path, verb, response.status, response.read(1 << 16))
            yield response

    def _answer(
        self, method: str, path: str, body: Body | None, headers: dict[str, str], read_s: float
    ) -> urllib3.BaseHTTPResponse:
        busy, renewed = 0, False
        while True:
            login, rest = session = self._session
            response: urllib3.BaseHTTPResponse = rest.request(
                method,
                login.server + path,
                login.headers | headers,
                body,
                _request_timeout=(_CONNECT_S, read_s),
            ).response
            if response.status == HTTPStatus.UNAUTHORIZED and not renewed:
                renewed = True
                with self._logging_in:
                    if self._session is session:
                        self._session = self._log_in()
            elif response.status == HTTPStatus.TOO_MANY_REQUESTS and busy < _TRIES_WHEN_BUSY:
                busy += 1
                time.sleep(1)
            else:
                return response
            response.close()

    @property
    def _server(self) -> str:
        return one_line(self._session[0].server)

    def _refusal(self, path: str, verb: str, status: int, content: bytes) -> ApiError:
        plural, said = path.rpartition("/")[2], one_line(message_in(content) or "no reason given")
        explanations: dict[int, str] = {
            HTTPStatus.NOT_FOUND: f"fleetprof's CRDs are not installed at {self._server}: it has "
            f"no {plural}. Check the context, or run kubectl apply --server-side -f crds/",
            HTTPStatus.UNAUTHORIZED: f"the API server at {self._server} does not accept the "
            "kubeconfig's credentials. Log in again",
            HTTPStatus.FORBIDDEN: f"you need permission to {verb} {plural}.{GROUP}; "
            f"docs/monitoring.md has the role ({said})",
        }
        other = f"{self._server} answered a request to {verb} {plural} with {status}: {said}"
        return ApiError(explanations.get(status, other), status)


def cause_of(error: BaseException) -> str:
    """The innermost error, since urllib3's own begin with the address of an object."""
    if isinstance(error, ApiException):  # The package's wrapping of an error of TLS.
        error = error.__context__ or error
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return "the connection was lost"
    while inner := error.__cause__ or next(
        (each for each in error.args if isinstance(each, Exception)), None
    ):
        error = inner
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return one_line(getattr(error, "strerror", None) or str(error))
