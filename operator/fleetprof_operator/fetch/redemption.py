"""Where the leader redeems requests, for one term: who may read what, and how many at once."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator

from prometheus_client import Gauge

from fleetprof.api.profile_request import Denial, RequestSpec
from fleetprof.daemon.bucket import Buckets
from fleetprof_operator.channel.uploads import Uploads
from fleetprof_operator.fetch.audit import CUT, PARTIAL, WHOLE, Audit, DeniedError, Fields
from fleetprof_operator.fetch.departures import DepartureWriter
from fleetprof_operator.fetch.pod_history import PodWatches
from fleetprof_operator.fetch.records import Records
from fleetprof_operator.fetch.relay import CutError, Relay
from fleetprof_operator.fetch.requests import PendingRequest, Requests
from fleetprof_operator.fetch.scope import Scope
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.kube.data_object import DataObject
from fleetprof_operator.options import FetchOptions
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment

MAX_UNCONFINED = 4
MAX_CONFINED, MAX_PER_TENANT = 6, 2
_TENANT_PER_S, TENANT_AT_ONCE = 0.2, 30
"""Each fetch is work for every agent, which a tenant must not be able to cause without end."""
_MAX_TENANTS = 4096
_LOOK_S = 2.0

Write = Callable[[bytes], Awaitable[None]]


class FetchSlots:
    """Tenants have slots of their own, so that they can keep no administrator out."""

    def __init__(self, gauge: Gauge) -> None:
        self._gauge = gauge
        self._running: Counter[str] = Counter()
        """By the namespace that each is confined to."""
        self._limits = Buckets(_TENANT_PER_S, TENANT_AT_ONCE, _MAX_TENANTS)

    @contextlib.contextmanager
    def take(self, confined_to: str) -> Iterator[None]:
        running = self._running
        if confined_to:
            tenants = running.total() - running[""]
            is_full = running[confined_to] >= MAX_PER_TENANT or tenants >= MAX_CONFINED
        else:
            is_full = running[""] >= MAX_UNCONFINED
        if is_full:
            raise DeniedError(Denial.BUSY, "the operator is busy with other fetches")
        if confined_to and not self._limits[confined_to].take(time.monotonic()):
            raise DeniedError(Denial.BUSY, f"the namespace {confined_to} has fetched too often")
        running[confined_to] += 1
        try:
            with self._gauge.track_inprogress():
                yield
        finally:
            running[confined_to] -= 1
            if not running[confined_to]:
                del running[confined_to]


class Redeemer:
    def __init__(
        self, options: FetchOptions, kube: Kube, fleet: Fleet, uploads: Uploads, audit: Audit
    ) -> None:
        self.fleet = fleet
        self._home = options.namespace
        self._uploads = uploads
        self._audit = audit
        self.requests = Requests(kube, audit, self._home)
        name = options.nodes_configmap
        self._records = Records.starting(fleet, Moment.now())
        self._watches = PodWatches(self._records.pod_history, kube)
        stored = DataObject(kube, "ConfigMap", self._home, name) if name else None
        self.departure_writer = DepartureWriter(fleet, self._records.departures, stored)
        self._slots = FetchSlots(audit.running)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.requests.run())
            group.create_task(self.requests.sweep())
            group.create_task(self.departure_writer.run())
            group.create_task(self._keep_records_current())

    async def _keep_records_current(self) -> None:
        self.fleet.lacks_pods = self._watches.lacks_pods
        with contextlib.closing(self._watches):
            while True:
                self._look()
                self._watches.follow(self.fleet, time.monotonic())
                await asyncio.sleep(_LOOK_S)

    def _look(self) -> None:
        self._records.look(Moment.now())
        self._watches.confirm()

    async def serve(self, pending: PendingRequest, who: Fields, write: Write) -> None:
        """Raises DeniedError or ApiError, and only before the first write."""
        confined_to = "" if pending.namespace == self._home else pending.namespace
        with self._slots.take(confined_to):
            tenancy = await self.requests.namespace_of(pending) if confined_to else None
            spec = await self.requests.redeem(pending)
            query = spec.model_dump(exclude={"requester", "secret_hash"}, exclude_defaults=True)
            who |= {"confined_to": confined_to, "query": query}
            self._check_reach(spec, confined_to)
            if tenancy:
                who["confined_uid"] = tenancy.uid
            self._look()
            scope = Scope(self._records, spec, tenancy, pending.created)
            relay = Relay(scope, self._uploads)
            self._audit.started(who)
            outcome, began_s = CUT, time.monotonic()
            try:
                with contextlib.suppress(CutError):
                    await relay.run(write)
                    outcome = PARTIAL if relay.causes else WHOLE
            finally:
                took_s = time.monotonic() - began_s
                if relay.causes:
                    who["causes"] = sorted(relay.causes)
                self._audit.ended(who, outcome, relay.outcomes, relay.bytes, took_s)

    def _check_reach(self, spec: RequestSpec, confined_to: str) -> None:
        """The agents confine the answer whatever it asks. This says why it would be empty."""
        for asked in (spec.namespace, spec.policy.rpartition("/")[0]):
            if confined_to and asked and asked != confined_to:
                raise DeniedError(
                    Denial.FORBIDDEN,
                    f"a request in the namespace {confined_to} cannot read {asked}: "
                    f"create it in {asked}, or in {self._home}",
                )
