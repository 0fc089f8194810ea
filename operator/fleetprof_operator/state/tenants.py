"""Decides which PodProfilingPolicies reach the fleet, and how soon.

Anyone who can edit a namespace can make them, as many and as often as the API server allows, and
each change is sent to every node. So only the oldest few of a namespace run, the newest few of the
rest are told why they don't, and the others are left without a status. Namespaces take the
cluster's places in turn. Suspended and expired policies take none, and have a bound of their own.

A namespace's changes are let in at a bounded rate: the newest generation waits its turn while the
last one runs. Whatever stops a policy never waits.
"""

from collections import Counter
from collections.abc import Iterable
from datetime import datetime

from fleetprof.api.caps import MAX_TENANT_POLICIES
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import PolicyStatus
from fleetprof.daemon.bucket import Buckets
from fleetprof.kube.list_watch import Body
from fleetprof.verdict.conditions import STALLED
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import NEVER_RAN, Moment, Refusal

MAX_TOLD = 10
"""Policies of a namespace, past those that may run, that get a status."""
MAX_IDLE, MAX_IDLE_IN_NAMESPACE = 200, 20
"""Suspended policies that agents still hear of, and as many expired ones."""
SPARE_CHANGES = 20
CHANGE_REFILL_S = 10.0
_MAX_NAMESPACES = 10_000

_KEPT_METADATA = ("name", "namespace", "uid", "generation", "creationTimestamp")


class Tenants:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._stored: dict[str, Body] = {}
        burst = fleet.caps.max_policies + SPARE_CHANGES
        self._change_limits = Buckets(1 / CHANGE_REFILL_S, burst, _MAX_NAMESPACES)
        self.is_settled = True
        self.next_expiry: datetime | None = None
        """When a running policy leaves its place, and `settle` is due again."""

    def put(self, body: Body) -> None:
        """Takes effect with the next `settle`, apart from a change of status."""
        metadata = body["metadata"]
        uid = metadata["uid"]
        if metadata.get("deletionTimestamp"):
            self.remove(uid)
            return
        self._stored[uid] = {
            "metadata": {key: metadata[key] for key in _KEPT_METADATA},
            "spec": body.get("spec"),
            "status": body.get("status"),
        }
        policy = self._fleet.policies.get(uid)
        if policy is not None:
            self._fleet.put_status(body)
        if policy is None or policy.generation != metadata["generation"]:
            self.is_settled = False

    def remove(self, uid: str) -> None:
        if self._stored.pop(uid, None) is not None:
            self._fleet.remove_policy(uid)
            self.is_settled = False

    def settle(self, now: Moment) -> None:
        self.is_settled = True
        active: list[Body] = []
        suspended: list[Body] = []
        expired = []
        for body in sorted(self._stored.values(), key=_age):
            if (expiry := self._expiry_of(body)) and expiry <= now.wall:
                expired.append((expiry, body))
            else:
                (suspended if self._is_suspended(body) else active).append(body)
        self._admit_active(active, now)
        self.next_expiry = min(filter(None, map(self._expiry_of, active)), default=None)

        for place, (turn, body) in enumerate(_in_turn(reversed(suspended))):
            if self._has_idle_place(place, turn):
                self._admit(body, None, now)
            else:
                refusal = _TOO_MANY_SUSPENDED if self._fleet.caps.max_policies else _NONE_RUN
                self._refuse(body, refusal, turn < MAX_IDLE_IN_NAMESPACE + MAX_TOLD, now)
        expired.sort(key=lambda each: each[0], reverse=True)
        for place, (turn, body) in enumerate(_in_turn(body for _, body in expired)):
            if self._has_idle_place(place, turn):
                self._admit(body, None, now)
            else:
                # Its status says that it has expired. A refusal would let it run again later.
                self._fleet.remove_policy(_uid(body))

    def _has_idle_place(self, place: int, turn: int) -> bool:
        is_on = self._fleet.caps.max_policies > 0
        return is_on and turn < MAX_IDLE_IN_NAMESPACE and place < MAX_IDLE

    def _admit_active(self, oldest_first: list[Body], now: Moment) -> None:
        most = self._fleet.caps.max_policies
        counts = Counter(body["metadata"]["namespace"] for body in oldest_first)
        for place, (turn, body) in enumerate(_in_turn(oldest_first)):
            namespace = body["metadata"]["namespace"]
            if turn >= most:
                is_new = turn >= counts[namespace] - MAX_TOLD
                self._refuse(body, _namespace_is_full(namespace, most), is_new, now)
            elif place >= MAX_TENANT_POLICIES:
                self._admit(body, _cluster_is_full(has_older=turn > 0), now)
            else:
                self._admit(body, None, now)

    def _refuse(self, body: Body, refusal: Refusal, is_told: bool, now: Moment) -> None:
        """No status is left saying that a policy runs."""
        if is_told or _was_started(body):
            self._admit(body, refusal, now)
        else:
            self._fleet.remove_policy(_uid(body))

    def _admit(self, body: Body, refusal: Refusal | None, now: Moment) -> None:
        fleet, metadata = self._fleet, body["metadata"]
        policy = fleet.policies.get(metadata["uid"])
        if policy and policy.is_current(metadata["generation"], refusal):
            return
        must_stop = False
        if policy and policy.revision:
            is_running = not (policy.revision.spec.suspend or policy.error)
            must_stop = refusal is not None or (is_running and self._is_suspended(body))
        limit = self._change_limits[metadata["namespace"]]
        if must_stop or fleet.synced_s is None or limit.take(now.s):
            fleet.put_policy(body, now, refusal)
            # If it can't be read, its last generation runs on, and was not counted as such.
            self.is_settled &= not fleet.policies[metadata["uid"]].error
        else:
            self.is_settled = False

    def _is_suspended(self, body: Body) -> bool:
        policy = self._fleet.policies.get(_uid(body))
        if policy and policy.error and policy.generation == body["metadata"]["generation"]:
            return policy.revision is not None and policy.revision.spec.suspend
        return (body["spec"] or {}).get("suspend") is True

    def _expiry_of(self, body: Body) -> datetime | None:
        """Of its stored generation, if that has been started."""
        generation, policy = body["metadata"]["generation"], self._fleet.policies.get(_uid(body))
        if policy is not None:
            revision = policy.revision
            return revision.expires_at if revision and revision.generation == generation else None
        if not (_was_started(body) and (body["spec"] or {}).get("duration")):
            return None
        status = PolicyStatus.read(body["status"])
        expiry = status.expires_at if status.observed_generation == generation else None
        return expiry if expiry and expiry.tzinfo else None


def _age(body: Body) -> tuple[str, str, str]:
    metadata = body["metadata"]
    return metadata["creationTimestamp"], metadata["namespace"], metadata["name"]


def _uid(body: Body) -> str:
    return str(body["metadata"]["uid"])


def _was_started(body: Body) -> bool:
    """By its stored status."""
    found = (body["status"] or {}).get("conditions") or ()
    return any(each["type"] == STALLED and each.get("reason") not in NEVER_RAN for each in found)


def _in_turn(bodies: Iterable[Body]) -> list[tuple[int, Body]]:
    """Every namespace's first, then every second one, and so on, each with that number from 0."""
    earlier, turns = Counter[str](), []
    for body in bodies:
        turns.append((earlier[body["metadata"]["namespace"]], body))
        earlier[body["metadata"]["namespace"]] += 1
    return sorted(turns, key=lambda each: each[0])


def _namespace_is_full(namespace: str, most: int) -> Refusal:
    if not most:
        return _NONE_RUN
    return Refusal(
        ReadyReason.TOO_MANY_POLICIES,
        f"A namespace runs at most {most} PodProfilingPolicies, and {namespace} has that many "
        f"older ones. Suspend or delete one of them: `kubectl get ppp -n {namespace}` lists them.",
    )


def _cluster_is_full(has_older: bool) -> Refusal:
    remedy = "suspend or delete an older one here, or " if has_older else ""
    return Refusal(
        ReadyReason.TOO_MANY_POLICIES,
        f"A cluster runs at most {MAX_TENANT_POLICIES} PodProfilingPolicies, shared evenly among "
        f"namespaces. This one starts when there is room; {remedy}ask the cluster's administrator.",
    )


_NONE_RUN = Refusal(
    ReadyReason.TOO_MANY_POLICIES,
    "This cluster lets no PodProfilingPolicy run. Ask its administrator for a ProfilingPolicy.",
)
_TOO_MANY_SUSPENDED = Refusal(
    ReadyReason.TOO_MANY_POLICIES,
    f"It is suspended, and agents hear of at most {MAX_IDLE_IN_NAMESPACE} such policies in a "
    f"namespace and {MAX_IDLE} in all. It can be resumed as usual, or deleted.",
)
