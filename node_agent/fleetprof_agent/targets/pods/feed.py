"""Follows this node's pods on the API server, in a thread of its own.

It lists, then watches from that list's version. A watch that ends or falls silent is resumed where
it was. After a failure it lists again, which is how pods deleted meanwhile are noticed. Until a
list succeeds, the last known pods stand.
"""

import logging
import random
import threading
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from types import MappingProxyType
from typing import NamedTuple

from fleetprof.kube.errors import ApiError
from fleetprof_agent.system.api_server import ApiServer, Json, ReplyTooLargeError
from fleetprof_agent.targets.pods.namespaces import NamespaceUids
from fleetprof_agent.targets.pods.recent import RecentPods
from fleetprof_agent.targets.pods.record import PodRecord, record_of

_PATH = "/api/v1/pods"
_PAGE = 4
"""So many pods fit in a reply, however large their owners make them."""
_CACHE_IS_BEHIND = (HTTPStatus.GONE, HTTPStatus.GATEWAY_TIMEOUT)
_FIRST_BACKOFF_S, _LONGEST_BACKOFF_S = 0.25, 8.0
_WATCH_S = (300, 600)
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


class PodFeed:
    def __init__(self, api: ApiServer, node: str, silence_s: float = SILENCE_S) -> None:
        self._api, self._silence_s = api, silence_s
        self._selector = {"fieldSelector": f"spec.nodeName={node}"}
        self._stopping = threading.Event()
        self._on_change: Callable[[], None] = lambda: None
        self._backoff_s = _FIRST_BACKOFF_S
        self._version = "0"
        self._namespaces = NamespaceUids(api)
        self.pods = Pods()
        self.recent = RecentPods()

    def start(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called from the feed's thread, after `pods` has been replaced."""
        self._on_change = on_change
        threading.Thread(target=self._main, name="pods", daemon=True).start()

    def stop(self) -> None:
        """The thread ends at its next event, or as soon as the ApiServer is closed."""
        self._stopping.set()

    def _main(self) -> None:
        while not self._stopping.is_set():
            try:
                self._list()
                self._follow()
            except ApiError as error:
                if error.status != HTTPStatus.GONE:
                    self._fail(str(error))
            except Exception as error:  # If this thread died, old pods would pass for current.
                self._fail(f"the API server's answer was not understood ({error!r})")
            self._back_off()

    def _list(self) -> None:
        """From the server's cache if it can be: a list from etcd reads every pod in the cluster."""
        try:
            self._list_with(resourceVersion=self._version, resourceVersionMatch="NotOlderThan")
        except ApiError as error:
            if not (isinstance(error, ReplyTooLargeError) or error.status in _CACHE_IS_BEHIND):
                raise
            self._list_with(limit=_PAGE)

    def _list_with(self, **options: object) -> None:
        records: dict[str, PodRecord] = {}
        query = {**self._selector, **options}
        self._namespaces.look_afresh()
        while True:
            page = self._api.get(_PATH, query, timeout_s=30)
            records |= {each.uid: each for each in map(self._record_of, page["items"] or ())}
            if not page["metadata"].get("continue"):
                break
            query["continue"] = page["metadata"]["continue"]
        # A failure stands until a watch is accepted too: the right to list is not enough.
        self._set(self.pods._replace(by_uid=records, were_listed=True))
        self._version = page["metadata"]["resourceVersion"]

    def _follow(self) -> None:
        while not self._stopping.is_set():
            started_s = time.monotonic()
            lasting = {
                "resourceVersion": self._version,
                "timeoutSeconds": random.randint(*_WATCH_S),
            }
            with self._api.watch(_PATH, {**self._selector, **lasting}, self._silence_s) as events:
                if self.pods.failure:
                    logger.info("following pods again")
                    self._set(self.pods._replace(failure=None))
                for event in events:
                    if self._stopping.is_set():
                        return
                    self._version = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] != "BOOKMARK":
                        self._namespaces.look_afresh()
                        self._apply(self._record_of(event["object"]), event["type"] == "DELETED")
            if time.monotonic() - started_s > min(_LONGEST_BACKOFF_S, self._silence_s):
                self._backoff_s = _FIRST_BACKOFF_S
            else:
                self._back_off()

    def _record_of(self, pod: Json) -> PodRecord:
        metadata = pod["metadata"]
        if known := self.pods.by_uid.get(metadata["uid"]):
            return record_of(pod, known.namespace_uid)
        created = metadata["creationTimestamp"]
        return record_of(pod, self._namespaces.uid_for(metadata["namespace"], created))

    def _apply(self, record: PodRecord, is_deleted: bool) -> None:
        records = {**self.pods.by_uid, record.uid: record}
        if is_deleted:
            del records[record.uid]
        self._set(self.pods._replace(by_uid=records))

    def _fail(self, cause: str) -> None:
        if cause != self.pods.failure and not self._stopping.is_set():
            logger.warning("cannot follow this node's pods", extra={"cause": cause})
        self._set(self.pods._replace(failure=cause))

    def _set(self, pods: Pods) -> None:
        if pods != self.pods and not self._stopping.is_set():
            self.recent.follow(pods.by_uid)
            self.pods = pods
            self._on_change()

    def _back_off(self) -> None:
        self._stopping.wait(self._backoff_s * random.uniform(0.5, 1.0))
        self._backoff_s = min(2 * self._backoff_s, _LONGEST_BACKOFF_S)
