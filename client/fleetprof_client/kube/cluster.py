"""Talks to the API server, and puts each failure into one line with its remedy."""

import contextlib
import json
import ssl
import threading
import time
from collections.abc import Iterator
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import urllib3
from kubernetes import client

from fleetprof import __version__
from fleetprof.api.names import API_VERSION, GROUP
from fleetprof.kube.errors import ApiError
from fleetprof.kube.trust import trust_as_kubectl
from fleetprof_client.kube.kubeconfig import default_namespace, load_configuration, one_line

Body = dict[str, Any]

PAGE = 250
_CONNECT_S = 5
_READ_S = 30
_WATCH_S = 45
"""The server ends each watch after this long, so a longer silence means a dead connection."""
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


class _Login(NamedTuple):
    server: str
    pool: urllib3.PoolManager
    headers: dict[str, str]


class Cluster:
    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._source = kubeconfig, context
        self._logging_in = threading.Lock()
        self._login = self._log_in()

    def default_namespace(self) -> str:
        return default_namespace(*self._source)

    def pages(self, plural: str, namespace: str = "") -> Iterator[Page]:
        """Every object as of one moment."""
        query = {"limit": str(PAGE)}
        while True:
            with self._get(plural, namespace, "list", query, _READ_S) as response:
                page = json.loads(response.read())
                items, metadata = page["items"] or [], page["metadata"]
                version = metadata["resourceVersion"]
            yield Page(items, version)
            if not metadata.get("continue"):
                return
            query["continue"] = metadata["continue"]

    def watch(
        self, plural: str, resource_version: str, namespace: str = ""
    ) -> Iterator[tuple[str, Body]]:
        """Each change as its type and object, until the server ends the watch."""
        query = {
            "watch": "true",
            "resourceVersion": resource_version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(_WATCH_S),
        }
        with self._get(plural, namespace, "watch", query, _WATCH_S + _CONNECT_S) as response:
            rest = b""
            while data := response.read1(1 << 16):
                *lines, rest = (rest + data).split(b"\n")
                for event in map(json.loads, filter(None, lines)):
                    body = event["object"]
                    if event["type"] == "ERROR":
                        raise self._refusal(plural, "watch", body["code"], body.get("message"))
                    yield event["type"], body

    def call(self, access: Access, body: Body | None = None, **query: str) -> Body:
        """Gets, lists, creates or deletes. An ApiError has the server's own words."""
        content = None if body is None else json.dumps(body).encode()
        path = f"{access.path}?{urlencode(query)}"
        headers = {"Content-Type": "application/json"}
        with self.open(_METHODS[access.verb], path, content, headers) as response:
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
        content: bytes | None = None,
        headers: dict[str, str] | None = None,
        read_s: float = _READ_S,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """The response, whatever its status. A failure to read it is an ApiError too."""
        try:
            with self._answer(method, path, content, headers or {}, read_s) as response:
                yield response
        except (urllib3.exceptions.HTTPError, OSError) as error:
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
            return self._refusal("", "", response.status, None)
        said = one_line(str(_message_in(response) or f"status {response.status}"))
        return ApiError(f"{lead}: {said}", response.status)

    def _log_in(self) -> _Login:
        found: Any = load_configuration(*self._source)
        headers = {"Accept": "application/json", "User-Agent": f"fleetprof/{__version__}"}
        # The client has kept the header under either name, depending on its release.
        if token := found.api_key.get("BearerToken") or found.api_key.get("authorization"):
            headers["Authorization"] = token.strip()
        if not found.verify_ssl:  # The kubeconfig asks for this.
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        library: Any = client
        try:
            pool = library.ApiClient(found).rest_client.pool_manager
            # The client has no setting for a context, and would leave it to urllib3.
            context = trust_as_kubectl(ssl.create_default_context(cafile=found.ssl_ca_cert))
            context.check_hostname = bool(found.verify_ssl)
            pool.connection_pool_kw["ssl_context"] = context
        except ImportError as error:
            raise ApiError("for a SOCKS proxy, run pip install PySocks") from error
        except (OSError, ValueError) as error:
            raise ApiError(f"cannot set up a connection: {one_line(str(error))}") from error
        return _Login(found.host.rstrip("/"), pool, headers)

    @contextlib.contextmanager
    def _get(
        self, plural: str, namespace: str, verb: str, query: dict[str, str], read_s: float
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        scope = f"namespaces/{quote(namespace, safe='')}/" if namespace else ""
        path = f"/apis/{API_VERSION}/{scope}{plural}?{urlencode(query)}"
        headers = {"Accept-Encoding": "gzip"} if verb == "list" else {}
        with self.open("GET", path, None, headers, read_s) as response:
            if response.status != HTTPStatus.OK:
                raise self._refusal(plural, verb, response.status, _message_in(response))
            yield response

    def _answer(
        self, method: str, path: str, content: bytes | None, headers: dict[str, str], read_s: float
    ) -> urllib3.BaseHTTPResponse:
        """Logs in again once after a 401, since tokens expire, and gives a busy server time."""
        busy, renewed = 0, False
        while True:
            login = self._login
            response = login.pool.request(
                method,
                login.server + path,
                body=content,
                headers=login.headers | headers,
                timeout=urllib3.Timeout(connect=_CONNECT_S, read=read_s),
                retries=False,
                redirect=False,
                preload_content=False,
            )
            if response.status == HTTPStatus.UNAUTHORIZED and not renewed:
                renewed = True
                with self._logging_in:
                    if self._login is login:
                        self._login = self._log_in()
            elif response.status == HTTPStatus.TOO_MANY_REQUESTS and busy < _TRIES_WHEN_BUSY:
                busy += 1
                time.sleep(1)
            else:
                return response
            response.close()

    @property
    def _server(self) -> str:
        return one_line(self._login.server)

    def _refusal(self, plural: str, verb: str, status: int, message: object) -> ApiError:
        said = one_line(str(message or "no reason given"))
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


def _message_in(response: urllib3.BaseHTTPResponse) -> object:
    text = response.read(1 << 16)
    try:
        return json.loads(text)["message"]
    except (ValueError, KeyError, TypeError):
        return text[:200].decode(errors="replace")


def cause_of(error: BaseException) -> str:
    """The innermost error, since urllib3's own begin with the address of an object."""
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return "the connection was lost"
    while inner := error.__cause__ or next(
        (each for each in error.args if isinstance(each, Exception)), None
    ):
        error = inner
    if isinstance(error, TimeoutError):
        return "no answer in time"
    return one_line(getattr(error, "strerror", None) or str(error))
