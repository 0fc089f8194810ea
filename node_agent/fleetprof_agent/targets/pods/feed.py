"""Follows this node's pods on the API server, in a thread of its own.

The agent tries again at least every 8 s, and until a list succeeds the last known pods stand. It
gives up a dead connection after 30 s, and a silent watch after 75 s. Lists come from the server's
cache where they can: one from etcd reads every pod in the cluster.
"""

import logging
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from types import MappingProxyType
from typing import NamedTuple

from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body, ListWatch, Transport, run_blocking
from fleetprof_agent.system.api_server import ApiServer, ReplyTooLargeError
from fleetprof_agent.targets.pods.namespaces import NamespaceUids
from fleetprof_agent.targets.pods.recent import RecentPods
from fleetprof_agent.targets.pods.record import PodRecord, record_of

_PATH = "/api/v1/pods"
_PAGE = 4
"""So many pods fit in a reply, however large their owners make them."""
_CACHE_IS_BEHIND = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 8.0
SILENCE_S = 75.0
"""The server sends a bookmark every minute, so a watch that says nothing for longer has stalled."""

logger = logging.getLogger(__name__)


class Pods(NamedTuple):
    """Never changed once it is made."""

    by_uid: Mapping[str, PodRecord] = MappingProxyType({})
    were_listed: bool = False
    failure: str | None = None
    """Why they may be out of date."""

    @property
    def are_current(self) -> bool:
        return self.were_listed and not self.failure


class PodFeed(ListWatch[PodRecord]):
    def __init__(self, api: ApiServer, node: str, silence_s: float = SILENCE_S) -> None:
        self._stopping = threading.Event()
        transport = Transport.blocking(
            lambda path, query: api.get(path, query, timeout_s=30),
            lambda path, query: api.watch(path, query, silence_s),
            self._stopping.wait,
        )
        backoff = Backoff(_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S)
        super().__init__(transport, _PATH, backoff, {"fieldSelector": f"spec.nodeName={node}"})
        self._notify: Callable[[], None] = lambda: None
        self._namespaces = NamespaceUids(api)
        self.pods = Pods()
        self.recent = RecentPods()

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called from the feed's thread, after `pods` has been replaced."""
        self._notify = on_change
        threading.Thread(target=run_blocking, args=(self.run(),), name="pods", daemon=True).start()

    def stop(self) -> None:
        """The thread ends at its next event, or as soon as the ApiServer is closed."""
        self.is_stopped = True
        self._stopping.set()

    async def list(self) -> None:
        self._namespaces.look_afresh()
        try:
            await self._list_with(
                resourceVersion=self._version, resourceVersionMatch="NotOlderThan"
            )
        except ApiError as error:
            if not (isinstance(error, ReplyTooLargeError) or error.status in _CACHE_IS_BEHIND):
                raise
            self._namespaces.look_afresh()
            await self._list_with(limit=_PAGE)

    def apply(self, type: str, body: Body) -> None:
        self._namespaces.look_afresh()
        super().apply(type, body)

    def read(self, body: Body) -> PodRecord:
        metadata = body["metadata"]
        if known := self.objects.get(metadata["uid"]):
            return record_of(body, known.namespace_uid)
        created = metadata["creationTimestamp"]
        return record_of(body, self._namespaces.uid_for(metadata["namespace"], created))

    def on_list(self) -> None:
        """A failure stands until a watch is accepted too: the right to list is not enough."""
        self._set(self.pods._replace(by_uid=self.objects.copy(), were_listed=True))

    def on_watch(self) -> None:
        if self.pods.failure:
            logger.info("following pods again")
            self._set(self.pods._replace(failure=None))

    def on_change(self, old: PodRecord | None, new: PodRecord | None) -> None:
        self._set(self.pods._replace(by_uid=self.objects.copy()))

    def on_pause(self, failure: Exception | None) -> None:
        if failure is None or self.is_stopped:
            return
        cause = str(failure)
        if not isinstance(failure, ApiError):
            cause = f"the API server's answer was not understood ({failure!r})"
        if cause != self.pods.failure:
            logger.warning("cannot follow this node's pods", extra={"cause": cause})
        self._set(self.pods._replace(failure=cause))

    def _set(self, pods: Pods) -> None:
        if pods != self.pods and not self.is_stopped:
            self.recent.follow(pods.by_uid)
            self.pods = pods
            self._notify()
