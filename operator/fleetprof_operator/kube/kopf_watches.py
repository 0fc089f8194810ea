"""Runs kopf's watches, feeds their events to the caches, and restarts them when they fail.

Only `on.event` handlers are used: kopf's others put annotations or finalizers on the objects.
A watch has failed when kopf exits, or when a list finds changes that it never delivered. After
three failures with no event in between, the operator fails its liveness probe.
"""

import asyncio
import itertools
import logging
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import kopf

from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof.kube.trust import trust_as_kubectl
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.cache import ObjectCache
from fleetprof_operator.kube.client import Kube, log_in
from fleetprof_operator.metrics import Metrics

FATAL_FAILURES = 3
_FAILURE_MEMORY_S = 900.0
_RETRY_S = 2.0
_LULL_S = 1.0

logger = logging.getLogger(__name__)


@dataclass
class _Watch:
    cache: ObjectCache
    is_wanted: bool = False
    failures_s: list[float] = field(default_factory=list)
    changes: int = 0
    relisted: bool = False
    listed_s: float = 0.0

    @property
    def selector(self) -> tuple[str, str, str]:
        """The group, which is empty under /api, the version and the plural."""
        _, _, *group, version, plural = self.cache.resource.path.split("/")
        return "".join(group), version, plural


class _Forever:
    """kopf gives a watch up when its backoffs run out, and an API server may be away for long."""

    def __iter__(self) -> Iterator[float]:
        return itertools.chain((0.5, 1.0, 2.0, 2.0, 2.0), itertools.repeat(5.0))


class Watches:
    def __init__(
        self, caches: Sequence[ObjectCache], credentials: Credentials, metrics: Metrics
    ) -> None:
        """None is watched until `want` says so."""
        self._all = {cache: _Watch(cache) for cache in caches}
        self._credentials = credentials
        self._metrics = metrics
        self._restart = asyncio.Event()
        self._logged_in_s = float("-inf")

    def wants(self, cache: ObjectCache) -> bool:
        return self._all[cache].is_wanted

    def want(self, cache: ObjectCache, is_wanted: bool = True) -> None:
        if is_wanted != self.wants(cache):
            self._all[cache].is_wanted = is_wanted
            self._restart.set()

    @property
    def _watches(self) -> list[_Watch]:
        return [watch for watch in self._all.values() if watch.is_wanted]

    def problem(self) -> str | None:
        """Why the liveness probe should fail. Safe to call from any thread."""
        horizon_s = time.monotonic() - _FAILURE_MEMORY_S
        for watch in self._watches:
            if sum(at_s > horizon_s for at_s in watch.failures_s) >= FATAL_FAILURES:
                return f"the watch of {watch.selector[2]} is dead, and restarts have not helped"
        return None

    async def run(
        self, take_back_signals: Callable[[], None], review: Callable[[], Awaitable[None]]
    ) -> None:
        """kopf installs signal handlers of its own each time that it starts.

        `review` may find that the watches stopped over a kind which can be done without.
        """
        while True:
            self._restart.clear()
            # kopf.operator() would cancel every task on the loop as it ends, agents' streams too.
            tasks = await kopf.spawn_tasks(
                registry=self._registry(),
                settings=_settings(),
                clusterwide=True,
                standalone=True,
                # Or kopf looks up the user's name, and a pod's UID has none.
                identity=cast(Any, "fleetprof"),
            )
            take_back_signals()
            restart = asyncio.create_task(self._restart.wait())
            try:
                await asyncio.wait([*tasks, restart], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in (*tasks, restart):
                    task.cancel()
                outcomes = await asyncio.gather(*tasks, return_exceptions=True)
            self._metrics.watch_restarts.inc()
            if not self._restart.is_set():
                await review()
            if not self._restart.is_set():
                errors = [repr(error) for error in outcomes if isinstance(error, Exception)]
                logger.error("the watches stopped; restarting", extra={"errors": errors})
                for watch in self._watches:
                    self._count_failure(watch)
                await asyncio.sleep(_RETRY_S)

    async def verify(self, kube: Kube, interval_s: float) -> None:
        """Check each cache on every interval, and soon after kopf has had to list again."""
        async with asyncio.TaskGroup() as group:
            for watch in self._all.values():
                group.create_task(self._verify(watch, kube, interval_s))

    async def _verify(self, watch: _Watch, kube: Kube, interval_s: float) -> None:
        kind = watch.cache.resource.kind
        unreachable = False
        while True:
            due_s = time.monotonic() + (min(interval_s, _RETRY_S) if unreachable else interval_s)
            while True:
                await asyncio.sleep(min(interval_s, 1.0))
                # kopf takes many seconds over a long list, and one check at its end will do.
                has_listed = watch.relisted and time.monotonic() >= watch.listed_s + _LULL_S
                if watch.is_wanted and (has_listed or time.monotonic() >= due_s):
                    break
            changes, excused = watch.changes, watch.relisted or unreachable
            watch.relisted = False
            try:
                missed = await watch.cache.check(kube)
            except ApiError as error:
                if not unreachable:
                    logger.warning("cannot list", extra={"kind": kind, "error": str(error)})
                unreachable = True
                continue
            unreachable = False
            if not missed:
                continue
            self._metrics.repairs.labels(kind).inc(missed)
            logger.warning("the watch missed changes", extra={"kind": kind, "objects": missed})
            if not excused and not watch.relisted and watch.changes == changes:
                self._count_failure(watch)
                self._restart.set()

    def _count_failure(self, watch: _Watch) -> None:
        watch.failures_s = [*watch.failures_s, time.monotonic()][-FATAL_FAILURES:]

    def _registry(self) -> kopf.OperatorRegistry:
        registry = kopf.OperatorRegistry()
        kopf.on.login(registry=registry, backoff=_RETRY_S)(self._log_in)
        for watch in self._watches:
            kopf.on.event(*watch.selector, id=watch.selector[2], param=watch, registry=registry)(
                _on_event
            )
        return registry

    async def _log_in(self, **_: Any) -> kopf.ConnectionInfo:
        """kopf calls this at its start, and after each 401."""
        await asyncio.sleep(self._logged_in_s + _RETRY_S - time.monotonic())
        self._logged_in_s = time.monotonic()
        try:
            return await asyncio.to_thread(_connection_info, self._credentials)
        except (FleetprofError, OSError, ValueError) as error:
            raise kopf.TemporaryError(str(error), delay=_RETRY_S) from error


@dataclass(frozen=True, kw_only=True)
class _ConnectionInfo(kopf.ConnectionInfo):
    tls_server_name: str | None = None

    def as_ssl_context(self) -> ssl.SSLContext:
        """kopf has no setting for the server's name, but asyncio passes it through the context."""
        context: Any = trust_as_kubectl(super().as_ssl_context())
        if name := self.tls_server_name:
            wrap = context.wrap_bio
            context.wrap_bio = lambda *bios, **rest: wrap(*bios, **rest | {"server_hostname": name})
        return cast(ssl.SSLContext, context)


def _connection_info(credentials: Credentials) -> kopf.ConnectionInfo:
    server, headers, settings = log_in(credentials)
    scheme, _, token = headers.get("Authorization", "").rpartition(" ")
    info = _ConnectionInfo(
        server=server,
        ca_path=settings.ssl_ca_cert,
        insecure=not settings.verify_ssl,
        scheme=scheme or None,
        token=token or None,
        certificate_path=settings.cert_file,
        private_key_path=settings.key_file,
        proxy_url=settings.proxy or None,
        tls_server_name=settings.tls_server_name,
    )
    info.as_ssl_context()  # Or kopf would find a bad certificate only after the login.
    return info


async def _on_event(*, event: kopf.RawEvent, param: Any = None, **_: Any) -> None:
    watch: _Watch = param
    if event["type"] is None:
        watch.relisted, watch.listed_s = True, time.monotonic()
    else:
        watch.changes += 1
        watch.failures_s = []
    if event["type"] == "DELETED":
        watch.cache.forget(event["object"]["metadata"]["uid"])
    else:
        watch.cache.observe(cast(Body, event["object"]))


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It would need the right to watch CRDs and namespaces.
    settings.process.ultimate_exiting_timeout = None  # It would kill us some time after a restart.
    settings.queueing.idle_timeout = 1.0
    settings.networking.connect_timeout = 10.0
    settings.networking.request_timeout = 120.0
    settings.networking.error_backoffs = _Forever()
    settings.watching.server_timeout = 600
    settings.watching.client_timeout = 660
    settings.watching.reconnect_backoff = 0.5
    settings.watching.chunk_size = 250
    return settings
