"""Everything that the fleet's state is read from, and what is done without when it can't be read.

Nodes and ProfilingPolicies are essential. Namespaces, PodProfilingPolicies and the agent's
DaemonSet are not: an operator that is newer than its CRDs or its role serves the rest, says what it
lacks, and takes each up when it appears.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

from fleetprof.api.names import API_VERSION, GROUP, POD_POLICY_KIND, POD_POLICY_PLURAL
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.kube.cache import ObjectCache
from fleetprof_operator.kube.client import NODES, POLICIES, Kube, Resource
from fleetprof_operator.kube.kopf_watches import Watches
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.placement import Placement
from fleetprof_operator.state.resources import Moment
from fleetprof_operator.state.tenants import Tenants

NAMESPACES = Resource("Namespace", "/api/v1/namespaces")
POD_POLICIES = Resource(POD_POLICY_KIND, f"/apis/{API_VERSION}/{POD_POLICY_PLURAL}")

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
_REVIEW: dict[str, object] = {
    "apiVersion": "authorization.k8s.io/v1",
    "kind": "SelfSubjectAccessReview",
}
_DAEMON_SET_S = 10.0
_GATHER_S = 0.05
_REST_PER_WORK = 10

logger = logging.getLogger(__name__)


class _Optional(NamedTuple):
    cache: ObjectCache
    group: str
    needs: tuple[tuple[str, str], ...]
    """Each a verb and a subresource."""
    without: str


class Sources:
    def __init__(
        self, fleet: Fleet, credentials: Credentials, metrics: Metrics, daemon_set: str | None
    ) -> None:
        """`daemon_set` is the agent's, as NAMESPACE/NAME."""
        self._fleet, self._metrics, self._daemon_set = fleet, metrics, daemon_set
        self._tenants = Tenants(fleet)
        self._tenants_changed = asyncio.Event()
        self._lacking: dict[str, str | None] = {}
        self._nodes = ObjectCache(
            NODES, lambda body: fleet.put_node(body, time.monotonic()), fleet.remove_node
        )
        self._policies = ObjectCache(
            POLICIES,
            lambda body: fleet.put_policy(body, Moment.now()),
            lambda _name, uid: fleet.remove_policy(uid),
        )
        self._pod_policies = ObjectCache(
            POD_POLICIES, self._put_pod_policy, self._remove_pod_policy
        )
        self._namespaces = ObjectCache(NAMESPACES, fleet.put_namespace, fleet.remove_namespace)
        reading = (("list", ""), ("watch", ""))
        self._optional = (
            _Optional(self._namespaces, "", reading, "no namespaceSelector is followed"),
            _Optional(
                self._pod_policies,
                GROUP,
                (*reading, ("patch", "status")),
                "no PodProfilingPolicy is followed",
            ),
        )
        caches = self._policies, self._nodes, self._namespaces, self._pod_policies
        self.watches = Watches(caches, credentials, metrics)
        self.watches.want(self._policies)
        self.watches.want(self._nodes)

    def observe_policy(self, body: Body) -> None:
        """Take the answer to a write, ahead of the watch."""
        (self._pod_policies if body["metadata"].get("namespace") else self._policies).observe(body)

    async def load(self, kube: Kube) -> None:
        """The first lists. Raises ApiError, unless only something optional is refused or absent."""
        await self._read_daemon_set(kube)
        await self._nodes.load(kube)
        await self._policies.load(kube)
        for optional in self._optional:
            await self._review(optional, kube)
        self._tenants.settle(Moment.now())

    async def run(self, kube: Kube, resync_s: float, take_back_signals: Callable[[], None]) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(
                    self.watches.run(take_back_signals, lambda: self._review_all(kube))
                )
                group.create_task(self.watches.verify(kube, resync_s))
                group.create_task(self._keep_reviewing(kube, resync_s))
                group.create_task(self._admit_tenants())
                if self._daemon_set:
                    group.create_task(self._follow_daemon_set(kube, min(resync_s, _DAEMON_SET_S)))
        finally:
            self._metrics.lacking.clear()  # A standby lacks nothing.

    def _put_pod_policy(self, body: Body) -> None:
        self._tenants.put(body)
        self._tenants_changed.set()

    def _remove_pod_policy(self, _name: str, uid: str) -> None:
        self._tenants.remove(uid)
        self._tenants_changed.set()

    async def _admit_tenants(self) -> None:
        while True:
            expiry = self._tenants.next_expiry
            left_s = max((expiry - Moment.now().wall).total_seconds(), 0) if expiry else None
            try:
                await asyncio.wait_for(self._tenants_changed.wait(), left_s)
            except TimeoutError:
                self._tenants.is_settled = False
            self._tenants_changed.clear()
            while not self._tenants.is_settled:
                began_s = time.thread_time()
                self._tenants.settle(Moment.now())
                await asyncio.sleep(_GATHER_S + _REST_PER_WORK * (time.thread_time() - began_s))

    async def _keep_reviewing(self, kube: Kube, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            await self._review_all(kube)

    async def _review_all(self, kube: Kube) -> None:
        for optional in self._optional:
            try:
                await self._review(optional, kube)
            except ApiError as error:
                logger.debug("cannot review access", extra={"error": str(error)})

    async def _review(self, optional: _Optional, kube: Kube) -> None:
        cache = optional.cache
        try:
            lack = await _denied(optional, kube)
            if lack is None and self.watches.wants(cache):
                await kube.request("GET", cache.resource.path, query={"limit": "1"})
            elif lack is None:
                await cache.load(kube)
                self.watches.want(cache)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                lack = "its CRD is not installed: run kubectl apply --server-side -f crds/"
                cache.clear()
            elif error.status == HTTPStatus.FORBIDDEN and not self.watches.wants(cache):
                lack = str(error)
            else:
                raise
        if lack is not None:
            # What was read stays: an API server that is starting refuses everyone for a moment.
            self.watches.want(cache, False)
        if cache is self._namespaces:
            self._fleet.namespaces.problem = lack
        self._note(cache.resource.kind, lack, optional.without)

    async def _follow_daemon_set(self, kube: Kube, interval_s: float) -> None:
        """Polled, so that a role can name the one object. The grace is far longer than a poll."""
        while True:
            await asyncio.sleep(interval_s)
            try:
                await self._read_daemon_set(kube)
            except ApiError as error:
                logger.debug("cannot read the agent's DaemonSet", extra={"error": str(error)})

    async def _read_daemon_set(self, kube: Kube) -> None:
        if self._daemon_set is None:
            return
        namespace, name = self._daemon_set.split("/")
        lack = None
        try:
            path = f"/apis/apps/v1/namespaces/{namespace}/daemonsets/{name}"
            placement = Placement.of(await kube.request("GET", path))
            self._fleet.put_placement(placement, time.monotonic())
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                lack = f"there is no DaemonSet {self._daemon_set}; check --agent-daemonset"
            elif error.status == HTTPStatus.FORBIDDEN:
                lack = f"the operator's role does not let it get the DaemonSet {self._daemon_set}"
            else:
                raise
        self._note("DaemonSet", lack, "agents are expected where they last were, or on all nodes")

    def _note(self, kind: str, lack: str | None, without: str) -> None:
        self._metrics.lacking.labels(kind).set(lack is not None)
        if lack != self._lacking.get(kind):
            self._lacking[kind] = lack
            if lack is None:
                logger.info("can read a kind again", extra={"kind": kind})
            else:
                fields = {"kind": kind, "cause": lack, "effect": without}
                logger.warning("going on without a kind", extra=fields)


async def _denied(optional: _Optional, kube: Kube) -> str | None:
    """Asked first, since kopf ends all its watches when one of them is refused."""
    plural = optional.cache.resource.path.rpartition("/")[2]
    denied = []
    for verb, part in optional.needs:
        what = {"group": optional.group, "resource": plural, "subresource": part, "verb": verb}
        review = await kube.request(
            "POST", _REVIEWS, _REVIEW | {"spec": {"resourceAttributes": what}}
        )
        if not review["status"]["allowed"]:
            denied.append(f"{verb} {plural}{part and '/'}{part}")
    return f"the operator's role does not let it {' or '.join(denied)}" if denied else None
