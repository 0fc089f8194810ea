"""Writes each policy's status when that is worth it, and the Events that go with it.

The status is compared with the stored one, so the watch event of a write finds nothing to do, and
a status that someone else overwrote is put right.
"""

import logging
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fleetprof.api.names import API_VERSION, POD_POLICY_PLURAL
from fleetprof.api.status import PolicyStatus
from fleetprof.daemon.backoff import Backoff
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof.verdict.conditions import POLICY_CONDITIONS
from fleetprof_operator.kube.client import JSON_PATCH, POLICIES, Kube
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment, Policy
from fleetprof_operator.status import events
from fleetprof_operator.status.changes import WriteCause, heartbeat_after, policy_change
from fleetprof_operator.status.pacing import Pacer, WorkQueue, write_backoff
from fleetprof_operator.status.policy_metrics import PolicyMetrics
from fleetprof_operator.status.policy_status import policy_status

_FIGURE_GAP_S = 2.0
"""A changed verdict is written at once; figures alone, no more often than this."""
_TENANT_GAP_S = 0.5
"""A tenant who keeps overwriting a status gets it put right no more often than this."""

logger = logging.getLogger(__name__)


@dataclass
class _Record:
    backoff: Backoff = field(default_factory=write_backoff)
    written_s: float = float("-inf")


class PolicyWriter:
    def __init__(
        self,
        fleet: Fleet,
        observe: Callable[[Body], None],
        kube: Kube,
        metrics: Metrics,
        by_policy: PolicyMetrics,
        heartbeat_s: float,
    ) -> None:
        self._fleet = fleet
        self._observe = observe
        self._kube = kube
        self._metrics = metrics
        self._heartbeat_s = heartbeat_s
        self._by_policy = by_policy
        self._queue = WorkQueue(self._by_rank)
        self._pace = Pacer(fleet, self._queue)
        self._records: dict[str, _Record] = {}
        self._event_limits = events.event_limits()
        """A tenant's is its namespace's, so that making a policy anew earns no further Events."""
        self._edited: set[str] = set()
        self._troubled: set[str] = set()
        fleet.edit_listeners += [self._edited.add, self._queue.prioritise]
        fleet.verdict_listeners.append(self._on_verdict)

    def _on_verdict(self, _node: str, uid: str, is_trouble: bool) -> None:
        self._queue.prioritise(uid)
        if is_trouble:
            self._troubled.add(uid)

    def _round(self) -> Iterator[str]:
        """A new generation doesn't wait for its turn: its deadline isn't stored yet.

        Nor does trouble, but only once in a round, since nodes near a budget keep crossing it.
        """
        jumped: set[str] = set()
        for due in self._queue.round():
            served = {due}
            while ahead := self._edited - served or self._troubled - jumped - served:
                served.add(uid := min(ahead))
                jumped.add(uid)
                yield uid
            yield due

    def _by_rank(self) -> list[str]:
        policies = self._fleet.policies
        return sorted(policies, key=lambda uid: policies[uid].rank)

    async def run(self) -> None:
        policies = self._fleet.policies
        for uid in self._by_rank():
            self._queue.prioritise(uid)
        while True:
            self._by_policy.choose(self._fleet)
            for uid in self._round():
                self._edited.discard(uid)
                self._troubled.discard(uid)
                await self._visit(uid)
                await self._pace.rest()
            self._records = {uid: kept for uid, kept in self._records.items() if uid in policies}
            self._count_conditions()
            await self._pace.next_round()

    async def _visit(self, uid: str) -> None:
        policy = self._fleet.policies.get(uid)
        if policy is None:
            return
        record = self._records.setdefault(uid, _Record())
        if record.backoff.is_waiting(time.monotonic()) or (
            policy.namespace and time.monotonic() < record.written_s + _TENANT_GAP_S
        ):
            self._queue.prioritise(uid)
            return
        try:
            await self._update(policy, record)
            record.backoff.reset()
        except ApiError as error:
            if not record.backoff.failures:
                fields = {"policy": policy.label, "error": str(error)}
                logger.warning("cannot write a policy's status; will retry", extra=fields)
            record.backoff.fail(time.monotonic())
        except Exception:  # One policy's trouble must not silence the others.
            logger.exception("cannot work out a policy's status", extra={"policy": policy.label})
            record.backoff.fail(time.monotonic())

    async def _update(self, policy: Policy, record: _Record) -> None:
        now = Moment.now()
        with self._pace.working(looking=True), self._metrics.evaluation.time():
            status = policy_status(self._fleet, policy.uid, now)
            self._by_policy.observe(self._fleet, policy, status, now.s)
            heartbeat_s = heartbeat_after(self._heartbeat_s, f"{policy.uid}{record.written_s}")
            cause = policy_change(policy.status, status, heartbeat_s)
        if cause is None:
            return
        if cause is WriteCause.FIGURE and now.s < record.written_s + _FIGURE_GAP_S:
            self._queue.prioritise(policy.uid)
            return
        patch = [
            # The name may have passed to a new policy, of which this status says nothing.
            {"op": "test", "path": "/metadata/uid", "value": policy.uid},
            {"op": "add", "path": "/status", "value": status.to_api()},
        ]
        path = f"{_folder(policy)}/{policy.name}/status"
        self._observe(await self._kube.request("PATCH", path, patch, content_type=JSON_PATCH))
        record.written_s = now.s
        self._metrics.writes.labels(policy.kind, cause).inc()
        logger.debug("wrote status", extra={"policy": policy.label, "cause": cause})
        await self._write_events(policy, status, now)

    async def _write_events(self, policy: Policy, status: PolicyStatus, now: Moment) -> None:
        for event in events.events_between(policy.status, status):
            level = logging.WARNING if event.type == "Warning" else logging.INFO
            fields = {"policy": policy.label, "reason": event.reason, "detail": event.message}
            logger.log(level, "a verdict changed", extra=fields)
            outcome = "suppressed"
            owner = f"/{policy.namespace}" if policy.namespace else policy.uid
            if self._event_limits[owner].take(now.s):
                suffix = f"{time.time_ns():x}{secrets.token_hex(2)}"
                body = events.event_body(policy, event, now.wall, suffix)
                try:
                    path = f"/api/v1/namespaces/{policy.namespace or events.NAMESPACE}/events"
                    await self._kube.request("POST", path, body)
                    outcome = "written"
                except ApiError as error:
                    logger.warning("cannot write an Event", extra={"error": str(error)})
                    outcome = "failed"
            self._metrics.events.labels(outcome).inc()

    def _count_conditions(self) -> None:
        counts = Counter(
            (condition.type, condition.status)
            for policy in self._fleet.policies.values()
            for condition in policy.status.conditions
        )
        for type in POLICY_CONDITIONS:
            for status in ("True", "False", "Unknown"):
                self._metrics.conditions.labels(type, status).set(counts[type, status])


def _folder(policy: Policy) -> str:
    if not policy.namespace:
        return POLICIES.path
    return f"/apis/{API_VERSION}/namespaces/{policy.namespace}/{POD_POLICY_PLURAL}"
