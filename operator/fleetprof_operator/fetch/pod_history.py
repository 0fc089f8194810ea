"""Which pods each node has had, so that a node counts against a fetch only if it had one of its.

An agent's reports carry a digest of its pods. While a node has no agent that does, the operator
watches that node's pods itself; watching all of a large cluster's would cost more than the rest of
its work. Each node has the latest digest, and a log of the rows that came or went. Where the record
has a hole, or does not reach, the answer is "not known".
"""

import asyncio
import logging
import struct
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from http import HTTPStatus

from fleetprof.api import pod_digest
from fleetprof.api.pod_digest import LINGER_S, PodFilter
from fleetprof.api.workloads import has_ended, workload_of
from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body, ListWatch
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.state.fleet import Fleet

MAX_WATCHES = 32
MAX_CHANGES = 256
"""For each node. Its record starts at the oldest that is kept."""
_CHANGE = struct.Struct(f"=d{pod_digest.ROW_BYTES}s")
_PODS = "/api/v1/pods"
_RETRY_S, _REFUSED_S = 2.0, 60.0

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _NodeHistory:
    since_s: float
    seen_s: float
    digest: bytes = b""
    changes: bytes = b""
    """A pod is taken to have come as early, and gone as late, as it may have."""

    def see(self, digest: bytes, now_s: float) -> None:
        if digest != self.digest:
            before, after = pod_digest.rows_in(self.digest), pod_digest.rows_in(digest)
            come = (_CHANGE.pack(self.seen_s, row) for row in after - before)
            gone = (_CHANGE.pack(now_s, row) for row in before - after)
            self.digest, self.changes = digest, b"".join([self.changes, *come, *gone])
            if (excess := len(self.changes) - MAX_CHANGES * _CHANGE.size) > 0:
                self.since_s = _CHANGE.unpack_from(self.changes, excess - _CHANGE.size)[0]
                self.changes = self.changes[excess:]
        self.seen_s = now_s

    def shows(self, pod_filter: PodFilter, from_s: float, to_s: float) -> bool:
        present = set(filter(pod_filter.matches, pod_digest.rows_in(self.digest)))
        for at_s, row in _CHANGE.iter_unpack(self.changes):
            if at_s >= from_s and pod_filter.matches(row):
                if at_s <= to_s:
                    return True
                present ^= {row}
        return bool(present)


class PodHistory:
    """Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._histories: dict[str, _NodeHistory] = {}
        self._nodes: set[str] | None = None

    def look(self, fleet: Fleet, departed: Container[str], now_s: float) -> None:
        if self._nodes is not None:  # Nothing has run yet on a node that has just joined.
            for name in fleet.nodes.keys() - self._nodes - self._histories.keys():
                if name not in departed:
                    self._histories[name] = _NodeHistory(float("-inf"), now_s)
        self._nodes = set(fleet.nodes)
        for name in self._histories.keys() - self._nodes:
            if name not in departed:
                del self._histories[name]
        for name, agent in fleet.agents.items():
            history = self._histories.get(name)
            has_changed = history is None or agent.received_s > history.seen_s
            if has_changed and agent.pods is not None:
                self.see(name, agent.pods, agent.received_s)

    def see(self, node: str, digest: bytes, now_s: float) -> None:
        history = self._histories.get(node)
        if history is None or now_s > history.seen_s + LINGER_S:
            self._histories[node] = _NodeHistory(now_s, now_s, digest)
        else:
            history.see(digest, now_s)

    def has_had(
        self, node: str, pod_filter: PodFilter, from_s: float, to_s: float, slack_s: float = 0.0
    ) -> bool | None:
        """None where that is not known. The last sighting holds for `slack_s` longer."""
        if (history := self._histories.get(node)) is None:
            return None
        if history.shows(pod_filter, from_s, to_s):
            return True
        return False if history.since_s < from_s and to_s <= history.seen_s + slack_s else None


class _NodePods(ListWatch[bytes]):
    """One node's pods, as rows of a digest."""

    def __init__(
        self, node: str, kube: Kube, pod_history: PodHistory, warn: Callable[[], None]
    ) -> None:
        transport = kube.transport(expected=HTTPStatus.FORBIDDEN)
        backoff = Backoff(_RETRY_S, _RETRY_S, jitter=False)
        super().__init__(transport, _PODS, backoff, {"fieldSelector": f"spec.nodeName={node}"})
        self._node, self._pod_history, self._warn = node, pod_history, warn
        self.is_live = False
        self.task = asyncio.create_task(self.run())

    async def list(self) -> None:
        await self._list_with(resourceVersion="0")  # From the server's cache.

    def read(self, body: Body) -> bytes | None:
        metadata = body["metadata"]
        names = metadata["namespace"], metadata["name"], workload_of(metadata).name
        return None if has_ended(body) else pod_digest.row_of(*names)

    def on_list(self) -> None:
        self.is_live = True
        self.confirm()

    def on_watch(self) -> None:
        self.is_live = True

    def on_change(self, old: bytes | None, new: bytes | None) -> None:
        self.confirm()

    def on_pause(self, failure: Exception | None) -> None:
        self.is_live = False
        if isinstance(failure, ApiError) and failure.status == HTTPStatus.FORBIDDEN:
            self._backoff.next_s = _REFUSED_S
            self._warn()

    def confirm(self) -> None:
        if self.is_live and (digest := pod_digest.digest_of(self.objects.values())) is not None:
            self._pod_history.see(self._node, digest, time.monotonic())


class PodWatches:
    """Of the nodes whose agents don't tell."""

    def __init__(self, pod_history: PodHistory, kube: Kube) -> None:
        self._pod_history, self._kube = pod_history, kube
        self._watches: dict[str, _NodePods] = {}
        self._has_warned = False

    def follow(self, fleet: Fleet, now_s: float) -> None:
        away, silent = [], []
        for name in fleet.agent_nodes:
            if (agent := fleet.agents.get(name)) is None or agent.disconnected_s is not None:
                away.append(name)
            elif agent.pods is None:
                silent.append(name)
        # Just after a change of leader, a large fleet's agents are about to be back.
        if len(away) > MAX_WATCHES and now_s < (fleet.synced_s or 0) + fleet.grace_s:
            away = silent = []
        away.sort(key=lambda name: name not in self._watches)
        wanted = (away + sorted(silent))[:MAX_WATCHES]
        for name in self._watches.keys() - wanted:
            self._watches.pop(name).task.cancel()
        for name in wanted:
            if name not in self._watches:
                self._watches[name] = _NodePods(name, self._kube, self._pod_history, self._warn)

    def confirm(self) -> None:
        """A live watch that has told of no change has seen none."""
        for watch in self._watches.values():
            watch.confirm()

    def lacks_pods(self, node: str, namespace: str) -> bool:
        if (watch := self._watches.get(node)) is None or not watch.is_live:
            return False
        return not any(map(PodFilter.of([namespace], None, None).matches, watch.objects.values()))

    def close(self) -> None:
        while self._watches:
            self._watches.popitem()[1].task.cancel()

    def _warn(self) -> None:
        if not self._has_warned:
            effect = "a node without an agent makes every fetch partial"
            logger.warning("may not list and watch pods", extra={"effect": effect})
        self._has_warned = True
