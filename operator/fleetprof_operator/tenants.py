"""Decides which PodProfilingPolicies reach the fleet, and how soon.

Anyone who can edit a namespace can make them, as many and as often as the API server allows, and
each change is sent to every node. So only the oldest few of a namespace run, a few more are told
why they don't, and the rest are left without a status. A namespace's changes are let in at a
bounded rate: the newest generation waits its turn while the last one runs. A deletion never waits.
"""

from collections import Counter

from fleetprof.api.caps import MAX_TENANT_POLICIES
from fleetprof_operator.events import Allowance
from fleetprof_operator.fleet import Fleet
from fleetprof_operator.resources import TOO_MANY_POLICIES, Body, Moment, Refusal

MAX_TOLD = 10
"""Policies of a namespace, past those that may run, that get a status."""
SPARE_CHANGES = 20
CHANGE_REFILL_S = 10.0

_KEPT_METADATA = ("name", "namespace", "uid", "generation", "creationTimestamp")


class Tenants:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._stored: dict[str, Body] = {}
        self._allowances: dict[str, Allowance] = {}
        self.is_settled = True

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
        fleet, most = self._fleet, self._fleet.caps.max_policies
        self.is_settled = True
        self._allowances = {n: a for n, a in self._allowances.items() if not a.is_full(now.s)}
        older: Counter[str] = Counter()
        running = 0
        for body in sorted(self._stored.values(), key=_age):
            metadata = body["metadata"]
            uid, namespace = metadata["uid"], metadata["namespace"]
            older[namespace] += 1
            if older[namespace] > most + MAX_TOLD:
                fleet.remove_policy(uid)
                continue
            refusal = None
            if older[namespace] > most:
                refusal = _namespace_is_full(namespace, most)
            elif (running := running + 1) > MAX_TENANT_POLICIES:
                refusal = _CLUSTER_IS_FULL
            policy = fleet.policies.get(uid)
            if policy and (policy.generation, policy.no_room) == (metadata["generation"], refusal):
                continue
            must_stop = refusal is not None and policy is not None and policy.revision is not None
            if must_stop or fleet.synced_s is None or self._may_change(namespace, now.s):
                fleet.put_policy(body, now, refusal)
            else:
                self.is_settled = False

    def _may_change(self, namespace: str, now_s: float) -> bool:
        if namespace not in self._allowances:
            burst = self._fleet.caps.max_policies + SPARE_CHANGES
            self._allowances[namespace] = Allowance(now_s, burst, CHANGE_REFILL_S)
        return self._allowances[namespace].take(now_s)


def _age(body: Body) -> tuple[str, str, str]:
    metadata = body["metadata"]
    return metadata["creationTimestamp"], metadata["namespace"], metadata["name"]


def _namespace_is_full(namespace: str, most: int) -> Refusal:
    if not most:
        return Refusal(TOO_MANY_POLICIES, "This cluster lets no PodProfilingPolicy run.")
    return Refusal(
        TOO_MANY_POLICIES,
        f"The cap on PodProfilingPolicies in a namespace is {most}, and {namespace} has that many "
        "older ones, suspended and expired ones included. Delete one of them.",
    )


_CLUSTER_IS_FULL = Refusal(
    TOO_MANY_POLICIES,
    f"A cluster runs at most {MAX_TENANT_POLICIES} PodProfilingPolicies, the oldest first. "
    "This one starts when there is room; ask the cluster's administrator.",
)
