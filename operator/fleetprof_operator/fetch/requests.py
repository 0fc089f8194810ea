"""Knows the ProfileRequests that stand, redeems each once, and removes the rest.

A watch keeps every request's hash in memory, so a caller without a secret costs the API server
nothing. Redeeming is deleting, on condition that the object is unchanged: etcd lets one deletion
succeed, whichever replicas believe that they lead.

Only the admission policy vouches for the requester's name. So each redemption first tries to create
a request in a false name, as a dry run, and goes on only if that policy refuses it. A request that
was made while the policy was off can still be redeemed in its minute, under an unproven name.
"""

import asyncio
import contextlib
import hmac
import logging
import time
from collections import deque
from datetime import UTC, datetime, timedelta
from http import HTTPStatus
from typing import NamedTuple

from fleetprof.api import profile_request
from fleetprof.api.names import API_VERSION
from fleetprof.api.profile_request import ADMISSION_POLICY, FORGERY, LIFETIME_S, Denial, RequestSpec
from fleetprof.daemon.backoff import Backoff
from fleetprof.daemon.bucket import Bucket
from fleetprof.errors import BadInputError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body, ListWatch
from fleetprof_operator.fetch.audit import Audit, DeniedError, Fields
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.logs import FailureLog
from fleetprof_operator.state.resources import Moment

MAX_PER_NAMESPACE = 100
_MAX_NAMESPACES = 200
_MAX_SURPLUS = 1000
_ALL = f"/apis/{API_VERSION}/{profile_request.PLURAL}"
_PAGE = 50
_WATCH_LAG_S = 0.5
_LOOKUPS_PER_S, _LOOKUPS_AT_ONCE = 2, 20
_REMOVALS_PER_S = 20
_GONE = (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)

logger = logging.getLogger(__name__)


class PendingRequest(NamedTuple):
    namespace: str
    name: str
    uid: str
    requester: str
    secret_hash: str
    created_s: float
    stamp: datetime
    """Its creationTimestamp, which is rounded down."""

    @classmethod
    def of(cls, body: Body, *, is_new: bool) -> "PendingRequest":
        """Clocks are compared only for a request whose creation the watch did not see."""
        metadata, spec, created_s = body["metadata"], body.get("spec") or {}, time.monotonic()
        stamp = datetime.fromisoformat(metadata["creationTimestamp"])
        if not is_new:
            age = datetime.now(UTC) - stamp
            created_s -= max(0.0, age.total_seconds() - 1)  # The stamp is rounded down.
        who, secret_hash = str(spec.get("requester")), str(spec.get("secretHash"))
        names = metadata["namespace"], metadata["name"], metadata["uid"]
        return cls(*names, who, secret_hash, created_s, stamp)

    @property
    def created(self) -> Moment:
        """With the wall clock's time by the API server, which ours only refines."""
        ours = datetime.now(UTC) - timedelta(seconds=time.monotonic() - self.created_s)
        return Moment(self.created_s, min(max(ours, self.stamp), self.stamp + timedelta(seconds=1)))

    @property
    def path(self) -> str:
        return f"{profile_request.requests_path(self.namespace)}/{self.name}"

    @property
    def fields(self) -> Fields:
        return {"request": f"{self.namespace}/{self.name}", "requester": self.requester}

    def has_expired(self) -> bool:
        return time.monotonic() >= self.created_s + LIFETIME_S


class TenantNamespace(NamedTuple):
    """The one that a tenant's fetch is confined to. Another may have had its name before."""

    name: str
    uid: str
    created_s: float
    """On the monotonic clock. Up to a second early, as the API server rounds its times down."""


def unknown(detail: str) -> DeniedError:
    """One message for every cause, since the caller has proved nothing."""
    message = "no ProfileRequest of that name and secret stands: each works once, for a minute"
    return DeniedError(Denial.UNKNOWN, message, detail)


class Requests(ListWatch[None]):
    """It keeps its own, bounded, copy. A list finds again what did not fit."""

    watch_s, resumes = (300, 300), False

    def __init__(self, kube: Kube, audit: Audit, home: str) -> None:
        super().__init__(kube.transport(), _ALL, Backoff(0.5, 5))
        self._kube = kube
        self._failures = FailureLog(logger, "cannot watch requests; will retry")
        self._audit = audit
        self._home = home
        self._pending: dict[str, dict[str, PendingRequest]] = {}
        self._surplus: deque[PendingRequest] = deque(maxlen=_MAX_SURPLUS)
        """What falls out of it is found by the next list."""
        self._lookups = Bucket(_LOOKUPS_PER_S, _LOOKUPS_AT_ONCE)

    async def find(self, namespace: str, name: str, secret: str) -> PendingRequest:
        """Raises DeniedError or ApiError."""
        deadline_s = time.monotonic() + _WATCH_LAG_S
        while not (pending := self._held(namespace, name)) and time.monotonic() < deadline_s:
            await asyncio.sleep(_WATCH_LAG_S / 20)
        pending = pending or await self._look_up(namespace, name)
        shown = profile_request.hash_of(secret).encode()
        if not hmac.compare_digest(shown, pending.secret_hash.encode()):
            raise unknown("the secret is wrong")
        return pending

    async def namespace_of(self, pending: PendingRequest) -> TenantNamespace:
        """Raises DeniedError or ApiError.

        It is read afresh, since a watch may lag, and before the request is redeemed: a request that
        is still there afterwards is in this very namespace.
        """
        query = {"fieldSelector": f"metadata.name={pending.namespace}"}
        found = (await self._kube.request("GET", "/api/v1/namespaces", query=query))["items"]
        if not found:
            raise unknown("its namespace is gone")
        metadata = found[0]["metadata"]
        age = pending.created.wall - datetime.fromisoformat(metadata["creationTimestamp"])
        created_s = pending.created_s - age.total_seconds()
        return TenantNamespace(pending.namespace, metadata["uid"], created_s)

    async def redeem(self, pending: PendingRequest) -> RequestSpec:
        """Use it up. Raises DeniedError or ApiError."""
        if pending.has_expired():
            raise unknown("it has expired")
        is_pinned = await self._is_pinned(pending.namespace)
        try:
            body = await self._kube.request("GET", pending.path)
            # With a finalizer it would outlast its deletion, and could be deleted again.
            if body["metadata"].get("deletionTimestamp"):
                raise unknown("it is being deleted")
            await self._delete(pending, resourceVersion=body["metadata"]["resourceVersion"])
        except ApiError as error:
            if error.status in _GONE:
                raise unknown("it has been redeemed or deleted") from error
            raise
        self._forget(pending)
        if not is_pinned:
            raise DeniedError(
                Denial.UNPINNED,
                f"the ValidatingAdmissionPolicy {ADMISSION_POLICY} is not in force, so a request "
                "could name anyone as its requester. Ask an administrator to run helm upgrade",
            )
        try:
            return profile_request.parse_request_spec(body.get("spec"))
        except BadInputError as error:
            message = f"the operator cannot read the request, and may be too old for it: {error}"
            raise DeniedError(Denial.INVALID, message) from error

    async def _is_pinned(self, namespace: str) -> bool:
        """Tries a forgery, as a dry run. That the policy's objects exist would prove less."""
        path, forgery = profile_request.requests_path(namespace), profile_request.manifest(FORGERY)
        try:
            await self._kube.request(
                "POST", path, forgery, query={"dryRun": "All"}, expected=HTTPStatus.FORBIDDEN
            )
        except ApiError as error:
            if f"ValidatingAdmissionPolicy '{ADMISSION_POLICY}'" in str(error):
                return True
            raise
        return False

    async def _look_up(self, namespace: str, name: str) -> PendingRequest:
        """For when the watch is behind. All callers together get only a few of these."""
        if not self._lookups.take(time.monotonic()):
            raise DeniedError(Denial.BUSY, "too many callers name requests that are not known")
        path = f"{profile_request.requests_path(namespace)}/{name}"
        try:
            return PendingRequest.of(await self._kube.request("GET", path), is_new=False)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                raise unknown("there is no such request") from error
            raise

    async def list(self) -> None:
        """A request whose object has gone stays until it expires, but can't be redeemed."""
        await self._list_with(limit=_PAGE)

    def read(self, body: Body) -> None:
        self._keep(PendingRequest.of(body, is_new=False))

    def apply(self, type: str, body: Body) -> None:
        if type == "ADDED":
            self._keep(PendingRequest.of(body, is_new=True))
        elif type == "DELETED":
            self._forget(PendingRequest.of(body, is_new=True))

    def on_watch(self) -> None:
        self._failures.clear()

    def on_pause(self, failure: Exception | None) -> None:
        if failure is not None:
            self._failures.add(failure)

    async def sweep(self) -> None:
        while True:
            await asyncio.sleep(1)
            held = [pending for named in self._pending.values() for pending in named.values()]
            due = [(pending, "expired") for pending in held if pending.has_expired()]
            while self._surplus and len(due) < _REMOVALS_PER_S:
                due.append((self._surplus.popleft(), "too_many"))
            for pending, cause in due[:_REMOVALS_PER_S]:
                self._forget(pending)
                with contextlib.suppress(ApiError):  # If it is still there, the next list has it.
                    await self._delete(pending)
                    self._audit.removed(pending.fields, cause)

    async def _delete(self, pending: PendingRequest, **conditions: str) -> None:
        options = {"preconditions": {"uid": pending.uid, **conditions}}
        await self._kube.request("DELETE", pending.path, options, expected=HTTPStatus.CONFLICT)

    def _held(self, namespace: str, name: str) -> PendingRequest | None:
        return self._pending.get(namespace, {}).get(name)

    def _keep(self, pending: PendingRequest) -> None:
        namespace = pending.namespace
        if (held := self._held(namespace, pending.name)) and held.uid == pending.uid:
            return
        named = self._pending.get(namespace, {})
        is_full = not named and namespace != self._home and len(self._pending) >= _MAX_NAMESPACES
        if is_full or len(named) >= MAX_PER_NAMESPACE:
            self._surplus.append(pending)
        else:
            self._pending.setdefault(namespace, {})[pending.name] = pending

    def _forget(self, pending: PendingRequest) -> None:
        if (held := self._held(pending.namespace, pending.name)) and held.uid == pending.uid:
            del self._pending[pending.namespace][pending.name]
            if not self._pending[pending.namespace]:
                del self._pending[pending.namespace]
