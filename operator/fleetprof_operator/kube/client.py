"""The operator's requests to the API server, sent by the `kubernetes` package's asyncio client.

Only its REST layer is used. Objects stay plain JSON, since a large fleet's are too many to turn
into the package's models. After a 401 the credentials are read anew, as tokens rotate, and the
request is sent once more. Nothing else is retried here: each caller has a backoff of its own.
"""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlencode

import aiohttp
from kubernetes.aio.client.configuration import Configuration
from kubernetes.aio.client.rest import RESTClientObject

from fleetprof.api.names import API_VERSION, NODE_KIND, NODE_PLURAL, POLICY_KIND, POLICY_PLURAL
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof.kube.errors import ApiError, message_in
from fleetprof.kube.list_watch import PAGE_SIZE, WATCH, Body, Query, Transport, read_event
from fleetprof.kube.trust import trust_as_kubectl
from fleetprof_client.kube.credentials import Credentials, Login
from fleetprof_operator.metrics import Metrics

JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
_JSON = "application/json"
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_CONNECT_S, _TOTAL_S = 10, 30


class Resource(NamedTuple):
    kind: str
    path: str


NODES = Resource("Node", "/api/v1/nodes")
POLICIES = Resource(POLICY_KIND, f"/apis/{API_VERSION}/{POLICY_PLURAL}")
PROFILING_NODES = Resource(NODE_KIND, f"/apis/{API_VERSION}/{NODE_PLURAL}")


def log_in(credentials: Credentials) -> Login:
    """It blocks while a credential plugin runs. Only the kubeconfig can name a proxy."""
    session = {"trust_env": False, "read_bufsize": 1 << 16, "middlewares": [_refuse_redirects]}
    settings = Configuration(client_session_kwargs=session)
    login = credentials.log_in(settings, "fleetprof-operator", proxy_from_environment=False)
    if settings.proxy and not str(settings.proxy).startswith(("http://", "https://")):
        raise BadInputError("the kubeconfig's proxy-url must start with http:// or https://")
    return login


class _Session:
    """The connections of one login. They outlast it until its last request has ended."""

    def __init__(self, credentials: Credentials) -> None:
        self.server, self.headers, settings = log_in(credentials)
        try:
            self.rest: Any = RESTClientObject(settings)
        except (OSError, ValueError) as error:
            raise BadInputError(f"cannot use the kubeconfig's certificates: {error}") from error
        trust_as_kubectl(self.rest.ssl_context)
        self.users = 1
        """Its open requests, and the client for as long as this is its login."""

    async def release(self) -> None:
        self.users -= 1
        if not self.users:
            await self.rest.close()


class Kube:
    def __init__(
        self,
        credentials: Credentials,
        metrics: Metrics,
        may_write: Callable[[], bool] = lambda: True,
    ) -> None:
        self._may_write = may_write
        self._credentials = credentials
        self._metrics = metrics
        self._session = _Session(credentials)
        self._logging_in = asyncio.Lock()

    async def close(self) -> None:
        await self._session.rest.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = _JSON,
        accept: str = _JSON,
        query: Query | None = None,
        expected: int = HTTPStatus.NOT_FOUND,
    ) -> Body:
        """Raises ApiError. A 404, or the `expected` status, is not counted as a failure."""
        headers = {"Accept": accept, "Content-Type": content_type}
        server, failures = self._session.server, self._metrics.api_errors.labels(method)
        try:
            async with self._open(method, path, query, headers, body, _TOTAL_S) as response:
                status, content = response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            failures.inc()
            cause = getattr(error, "os_error", None) or str(error) or "no answer in time"
            raise ApiError(f"cannot reach the API server at {server}: {cause}") from error
        if status < HTTPStatus.MULTIPLE_CHOICES:
            with contextlib.suppress(ValueError):
                if isinstance(answer := json.loads(content), dict):
                    return answer
        if status not in (HTTPStatus.NOT_FOUND, expected):
            failures.inc()
        cause = message_in(content)
        raise ApiError(f"{server} answered {method} {path} with {status}: {cause}", status)

    async def get(self, resource: Resource, name: str) -> Body | None:
        try:
            return await self.request("GET", f"{resource.path}/{name}")
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def save(self, resource: Resource, body: Body) -> Body:
        """Create an object, or replace the version that `body` names."""
        if "resourceVersion" not in body["metadata"]:
            return await self.request("POST", resource.path, body)
        return await self.request("PUT", f"{resource.path}/{body['metadata']['name']}", body)

    async def items(
        self, resource: Resource, *, metadata_only: bool = False
    ) -> AsyncIterator[Body]:
        """Every object as of one moment."""
        transport = self.transport(accept=_METADATA_ONLY if metadata_only else _JSON)
        async for page in transport.pages(resource.path, {"limit": PAGE_SIZE}):
            for item in page["items"]:
                yield item

    def transport(self, **options: Any) -> Transport:
        """Its lists take these options of `request`."""
        return Transport(
            lambda path, query: self.request("GET", path, query=query, **options),
            self._watch,
            asyncio.sleep,
        )

    @contextlib.asynccontextmanager
    async def _watch(self, path: str, query: Query) -> AsyncIterator[AsyncIterator[Body]]:
        def refusal(status: int, _content: bytes = b"") -> ApiError:
            server = self._session.server
            return ApiError(f"{server} answered a watch of {path} with {status}", status)

        async def events(content: aiohttp.StreamReader) -> AsyncIterator[Body]:
            rest = b""
            async for data in content.iter_any():
                *lines, rest = (rest + data).split(b"\n")
                for line in filter(None, lines):
                    yield read_event(line, refusal)

        total_s = query["timeoutSeconds"] + _CONNECT_S
        try:
            async with self._open("GET", path, {**query, **WATCH}, {}, None, total_s) as response:
                if response.status != HTTPStatus.OK:
                    raise refusal(response.status)
                yield events(response.content)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise ApiError(f"the watch of {path} broke: {error!r}") from error

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        query: Query | None,
        headers: dict[str, str],
        body: object,
        total_s: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(total=total_s, connect=_CONNECT_S)
        for is_last_try in (False, True):
            if method != "GET" and not self._may_write():
                raise ApiError(f"did not send {method} {path}: this operator no longer leads")
            session = self._session
            url = session.server + path + (f"?{urlencode(query)}" if query else "")
            session.users += 1
            try:
                answer = await session.rest.request(
                    method, url, session.headers | headers, body, _request_timeout=timeout
                )
                async with answer.response as response:
                    if response.status != HTTPStatus.UNAUTHORIZED or is_last_try:
                        yield response
                        return
            finally:
                await session.release()
            await self._replace(session, method)

    async def _replace(self, refused: _Session, method: str) -> None:
        async with self._logging_in:
            if self._session is refused:
                try:
                    self._session = await asyncio.to_thread(_Session, self._credentials)
                except FleetprofError as error:
                    self._metrics.api_errors.labels(method).inc()
                    raise ApiError(str(error), HTTPStatus.UNAUTHORIZED) from error
                await refused.release()


async def _refuse_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """The package would follow one, and take an agent's token in a TokenReview to another host."""
    response = await send(request)
    if HTTPStatus.MULTIPLE_CHOICES <= response.status < HTTPStatus.BAD_REQUEST:
        response.close()
        raise aiohttp.ClientError(f"it answered with a redirect ({response.status})")
    return response
