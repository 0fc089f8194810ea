"""Keeps one ProfilingNode for each node that can run an agent.

Only the digest of each is held in memory. The stored object is read just before it is written, for
its conditions' transition times and its owner.
"""

import asyncio
import logging
import time
from http import HTTPStatus
from typing import Any, NamedTuple

from fleetprof.api.names import API_VERSION, NODE_KIND
from fleetprof.api.status import ProfilingNodeStatus
from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError
from fleetprof_operator.kube.client import MERGE_PATCH, PROFILING_NODES, Kube
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment, Node
from fleetprof_operator.status.changes import WriteCause, heartbeat_after, node_change
from fleetprof_operator.status.node_status import NodeDigest, node_digest, node_status
from fleetprof_operator.status.pacing import Pacer, WorkQueue, write_backoff

_CONCURRENT_WRITES = 8
_FIGURE_GAP_S = 10.0
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"

logger = logging.getLogger(__name__)


class _Written(NamedTuple):
    digest: NodeDigest | None
    """None: the object is an earlier operator's, and is left alone until the agent is back."""
    at_s: float


class NodeWriter:
    def __init__(self, fleet: Fleet, kube: Kube, metrics: Metrics, heartbeat_s: float) -> None:
        self._fleet = fleet
        self._kube = kube
        self._metrics = metrics
        self._heartbeat_s = heartbeat_s
        self._queue = WorkQueue(lambda: sorted({*fleet.nodes, *self._written}))
        self._pace = Pacer(fleet, self._queue)
        self._written: dict[str, _Written] = {}
        self._slots = asyncio.Semaphore(_CONCURRENT_WRITES)
        self._refused: dict[str, Backoff] = {}
        self._outage = write_backoff()
        fleet.verdict_listeners.append(self._on_verdict)

    def _on_verdict(self, name: str, _uid: str, is_trouble: bool) -> None:
        """An edit changes every node's verdicts, and trouble must not queue behind those."""
        if is_trouble:
            self._queue.prioritise(name)

    async def run(self, list_interval_s: float) -> None:
        list_due_s = 0.0
        while True:
            if time.monotonic() >= list_due_s:
                await self._list_stored()
                list_due_s = time.monotonic() + list_interval_s
            # Admitting agents takes both this process and the API server, and matters more.
            only_urgent = self._fleet.are_many_connecting(time.monotonic())
            async with asyncio.TaskGroup() as group:
                for name in self._queue.round(only_urgent):
                    if self._outage.is_waiting(time.monotonic()):
                        self._queue.prioritise(name)
                        break
                    with self._pace.working(looking=True):
                        cause = self._cause(name)
                    if cause is not None:
                        await self._slots.acquire()
                        group.create_task(self._visit(name, cause))
                    await self._pace.rest()
            self._refused = {n: b for n, b in self._refused.items() if self._wanted(n)}
            await self._pace.next_round()

    def _wanted(self, name: str) -> Node | None:
        node = self._fleet.nodes.get(name)
        return node if node is not None and self._fleet.expects_agent(node) else None

    async def _list_stored(self) -> None:
        """Find the objects that someone deleted, and those whose node went while we were away."""
        try:
            items = self._kube.items(PROFILING_NODES, metadata_only=True)
            stored = {
                item["metadata"]["name"]: item["metadata"].get("ownerReferences")
                async for item in items
            }
        except ApiError as error:
            logger.debug("cannot list ProfilingNodes", extra={"error": str(error)})
            return
        for name in self._written.keys() - stored.keys():
            del self._written[name]
        now_s = time.monotonic()
        for name in stored.keys() - self._written.keys():
            node = self._wanted(name)
            if not node or (stored[name] == _owners(node) and self._fleet.is_awaited(name, now_s)):
                self._written[name] = _Written(None, 0.0)

    def _cause(self, name: str) -> WriteCause | None:
        written, now_s = self._written.get(name), time.monotonic()
        if name in self._refused and self._refused[name].is_waiting(now_s):
            return None
        if not self._wanted(name):
            awaited = self._fleet.may_have_kept_agent(name, now_s)
            return WriteCause.VERDICT if written and not awaited else None
        if written is None:
            return WriteCause.VERDICT
        if written.digest is None:
            return None if self._fleet.is_awaited(name, now_s) else WriteCause.VERDICT
        age_s = now_s - written.at_s
        cause = node_change(written.digest, node_digest(self._fleet, name, now_s))
        if cause is WriteCause.VERDICT or (cause and age_s >= _FIGURE_GAP_S):
            return cause
        due = age_s >= heartbeat_after(self._heartbeat_s, f"{name}{written.at_s}")
        return WriteCause.HEARTBEAT if due else None

    async def _visit(self, name: str, cause: WriteCause) -> None:
        try:
            if node := self._wanted(name):
                await self._write(node, cause)
            else:
                await self._delete(name)
            self._outage.reset()
            self._refused.pop(name, None)
        except ApiError as error:
            of_this_object = error.status in (
                HTTPStatus.BAD_REQUEST,
                HTTPStatus.CONFLICT,
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                HTTPStatus.UNPROCESSABLE_ENTITY,
            )
            backoff = self._outage
            if of_this_object:
                backoff = self._refused.setdefault(name, write_backoff())
            if not backoff.failures:
                fields = {"node": name, "error": str(error)}
                logger.warning("cannot write a ProfilingNode; will retry", extra=fields)
            if not backoff.is_waiting(time.monotonic()):
                backoff.fail(time.monotonic())
        except Exception:  # One node's trouble must not silence the others.
            logger.exception("cannot work out a ProfilingNode", extra={"node": name})
            self._refused.setdefault(name, write_backoff()).fail(time.monotonic())
        finally:
            self._slots.release()

    async def _delete(self, name: str) -> None:
        """The garbage collector would, but not where the Node remains and can't run an agent."""
        try:
            await self._kube.request("DELETE", f"{PROFILING_NODES.path}/{name}")
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        self._written.pop(name, None)

    async def _write(self, node: Node, cause: WriteCause) -> None:
        body = await self._ensure(node)
        now = Moment.now()
        if not self._wanted(node.name):
            self._written[node.name] = _Written(None, now.s)
            return
        ours = node.name in self._written and self._written[node.name].digest is not None
        if body.get("status") and not ours and self._fleet.is_awaited(node.name, now.s):
            self._written[node.name] = _Written(None, now.s)
            return
        with self._pace.working():
            stored = ProfilingNodeStatus.read(body.get("status"))
            digest = node_digest(self._fleet, node.name, now.s)
            body["status"] = node_status(self._fleet, node.name, now, stored).to_api()
        path = f"{PROFILING_NODES.path}/{node.name}/status"
        await self._kube.request("PUT", path, body, accept=_METADATA_ONLY)
        self._written[node.name] = _Written(digest, now.s)
        self._metrics.writes.labels(NODE_KIND, cause).inc()

    async def _ensure(self, node: Node) -> dict[str, Any]:
        """The stored object, made if need be, and owned by this Node and not an earlier one."""
        owners = _owners(node)
        body = await self._kube.get(PROFILING_NODES, node.name)
        if body is None:
            metadata = {"name": node.name, "ownerReferences": owners}
            new = {"apiVersion": API_VERSION, "kind": NODE_KIND, "metadata": metadata}
            return await self._kube.request("POST", PROFILING_NODES.path, new)
        if body["metadata"].get("ownerReferences") == owners:
            return body
        return await self._kube.request(
            "PATCH",
            f"{PROFILING_NODES.path}/{node.name}",
            {"metadata": {"ownerReferences": owners}},
            content_type=MERGE_PATCH,
        )


def _owners(node: Node) -> list[dict[str, str]]:
    return [{"apiVersion": "v1", "kind": "Node", "name": node.name, "uid": node.uid}]
