"""The operator's own requests to the API server. kopf has no public client, and only watches."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any, NamedTuple

import aiohttp

from fleetprof import __version__
from fleetprof.api.names import API_VERSION, NODE_KIND, NODE_PLURAL, POLICY_KIND, POLICY_PLURAL
from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_operator.kube.credentials import Credentials
from fleetprof_operator.metrics import Metrics

JSON_PATCH = "application/json-patch+json"
MERGE_PATCH = "application/merge-patch+json"
_JSON = "application/json"
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=10)
_PAGE = 250


class Resource(NamedTuple):
    kind: str
    path: str


NODES = Resource("Node", "/api/v1/nodes")
POLICIES = Resource(POLICY_KIND, f"/apis/{API_VERSION}/{POLICY_PLURAL}")
PROFILING_NODES = Resource(NODE_KIND, f"/apis/{API_VERSION}/{NODE_PLURAL}")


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
        self._log_in()
        self._logging_in = asyncio.Lock()
        self._session = aiohttp.ClientSession(
            timeout=_TIMEOUT, headers={"User-Agent": f"fleetprof-operator/{__version__}"}
        )

    async def close(self) -> None:
        await self._session.close()

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = _JSON,
        accept: str = _JSON,
        query: dict[str, str] | None = None,
        expected: int = HTTPStatus.NOT_FOUND,
    ) -> dict[str, Any]:
        """Raises ApiError. It tries again only after a 401, with credentials that are read anew.

        A 404, or the `expected` status, is raised too, but not counted as a failure.
        """
        data = None if body is None else json.dumps(body, separators=(",", ":"))
        headers = {"Accept": accept, "Content-Type": content_type}
        used = self._login
        try:
            return await self._send(method, path, data, headers, query, expected)
        except ApiError as error:
            if error.status != HTTPStatus.UNAUTHORIZED:
                raise
        async with self._logging_in:
            if self._login is used:
                try:
                    await asyncio.to_thread(self._log_in)
                except FleetprofError as error:
                    raise ApiError(str(error), HTTPStatus.UNAUTHORIZED) from error
        return await self._send(method, path, data, headers, query, expected)

    async def get(self, resource: Resource, name: str) -> dict[str, Any] | None:
        try:
            return await self.request("GET", f"{resource.path}/{name}")
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def save(self, resource: Resource, body: dict[str, Any]) -> dict[str, Any]:
        """Create an object, or replace the version that `body` names."""
        if "resourceVersion" not in body["metadata"]:
            return await self.request("POST", resource.path, body)
        return await self.request("PUT", f"{resource.path}/{body['metadata']['name']}", body)

    async def pages(
        self, resource: Resource, *, metadata_only: bool = False
    ) -> AsyncIterator[dict[str, Any]]:
        """The pages of a list as of one moment."""
        query = {"limit": str(_PAGE)}
        accept = _METADATA_ONLY if metadata_only else _JSON
        while True:
            page = await self.request("GET", resource.path, accept=accept, query=query)
            if "items" not in page:
                raise ApiError(f"the answer to GET {resource.path} is not a list")
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def items(
        self, resource: Resource, *, metadata_only: bool = False
    ) -> AsyncIterator[dict[str, Any]]:
        async for page in self.pages(resource, metadata_only=metadata_only):
            for item in page["items"] or ():
                yield item

    async def watch(
        self, path: str, version: str, for_s: int
    ) -> AsyncIterator[tuple[str, dict[str, Any]]]:
        """Each change's type and object. Raises ApiError. After a 401, a list logs in again."""
        server, tls, authorization, proxy = self._login
        try:
            async with self._session.get(
                server + path,
                params={"watch": "true", "resourceVersion": version, "timeoutSeconds": for_s},
                headers=authorization,
                ssl=tls,
                proxy=proxy,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=for_s + 10, connect=10),
            ) as response:
                if (status := response.status) != HTTPStatus.OK:
                    raise ApiError(f"{server} answered a watch of {path} with {status}", status)
                rest = b""
                async for data in response.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    for event in map(json.loads, filter(None, lines)):
                        if event["type"] == "ERROR":
                            raise ApiError(f"the watch of {path} ended", event["object"]["code"])
                        yield event["type"], event["object"]
        except (aiohttp.ClientError, OSError, ValueError, KeyError) as error:
            raise ApiError(f"the watch of {path} broke: {error!r}") from error

    def _log_in(self) -> None:
        info = self._credentials.load()
        self._login = (info.server, info.as_ssl_context(), info.as_http_headers(), info.proxy_url)

    async def _send(
        self,
        method: str,
        path: str,
        data: str | None,
        headers: dict[str, str],
        query: dict[str, str] | None,
        expected: int,
    ) -> dict[str, Any]:
        if method != "GET" and not self._may_write():
            raise ApiError(f"did not send {method} {path}: this operator no longer leads")
        server, tls, authorization, proxy = self._login
        try:
            async with self._session.request(
                method,
                server + path,
                data=data,
                params=query,
                headers=headers | authorization,
                ssl=tls,
                proxy=proxy,
                allow_redirects=False,
            ) as response:
                status, text = response.status, await response.read()
        except (aiohttp.ClientError, TimeoutError, OSError) as error:
            self._metrics.api_errors.labels(method).inc()
            cause = getattr(error, "os_error", None) or str(error) or "no answer in time"
            raise ApiError(f"cannot reach the API server at {server}: {cause}") from error
        try:
            answer = json.loads(text)
        except ValueError:
            answer = None
        if status < HTTPStatus.MULTIPLE_CHOICES and isinstance(answer, dict):
            return answer
        if status not in (HTTPStatus.NOT_FOUND, expected):
            self._metrics.api_errors.labels(method).inc()
        cause = answer.get("message") if isinstance(answer, dict) else None
        cause = " ".join(str(cause or text[:200].decode(errors="replace")).split())[:500]
        raise ApiError(f"{server} answered {method} {path} with {status}: {cause}", status)
