"""One fetch beside what the operator knows: which nodes and which of their gaps concern it.

An agent that has no record of some time can only say so. The operator can often tell that nothing
was due then: the policy or the node did not exist, the policy did not select the node, or none of
the pods that are asked for was there. Times are on the monotonic clock. Nothing here reads one.
"""

from collections.abc import Iterator

from fleetprof.api.agent_pb2 import Gap, UploadEnd
from fleetprof.api.pod_digest import LINGER_S, PodFilter
from fleetprof.api.profile_request import RequestSpec
from fleetprof.api.protocol import GapReason
from fleetprof.api.reasons import AnswerReason
from fleetprof_operator.fetch.records import Records
from fleetprof_operator.fetch.requests import TenantNamespace
from fleetprof_operator.state.resources import Moment, Node

_SAID_OF_ANY_POLICY = (
    GapReason.UNRECORDED,
    GapReason.EXPIRED,
    GapReason.READ_ONLY,
    GapReason.AGENT_STOPPED,
    GapReason.INTERRUPTED,
)
"""An agent says these even of a policy that it has never heard of."""
_ROUNDED_DOWN_S = 1.0
"""A creationTimestamp may be so much too early."""
_EVER = float("inf")

_NotDue = tuple[float, float, str]
"""A span in which nothing was due, and why."""


class Scope:
    def __init__(
        self, records: Records, spec: RequestSpec, tenancy: TenantNamespace | None, created: Moment
    ) -> None:
        self.records, self.spec, self.tenancy, self.created_s = records, spec, tenancy, created.s
        self._epoch_s = created.s - created.wall.timestamp()
        self.confined_to = tenancy.name if tenancy else ""
        self.asked_from_s = created.s - spec.from_age_ms / 1000
        self.start_s = max(self.asked_from_s, tenancy.created_s if tenancy else -_EVER)
        self.end_s = created.s - spec.to_age_ms / 1000
        policies = records.fleet.policies.values()
        self.policy = next((each for each in policies if each.label == spec.policy), None)
        self._life = life = records.lifetimes.by_label.get(spec.policy)
        self.due_from_s = max(self.start_s, self.at(life.created) if life else -_EVER)
        """From when on samples can have been taken for it."""
        self._pod_filter = PodFilter.of(self._namespaces(), spec.pod, spec.workload)

    def at(self, wall: float) -> float:
        return self._epoch_s + wall

    def may_have_run(self, node: Node | None) -> bool:
        revision = self.policy and self.policy.revision
        if not revision or self._may_have_changed():
            return True
        ended = revision.expires_at and self.at(revision.expires_at.timestamp()) < self.start_s
        return not (revision.spec.suspend or ended) and (node is None or revision.selects(node))

    def span_on(self, name: str) -> tuple[float, float]:
        """The part of the span in which the node was there, with a place for an agent."""
        node, left = self.records.fleet.nodes.get(name), self.records.departures.left.get(name)
        if left is None:
            return max(self.due_from_s, self.at(node.created) if node else -_EVER), self.end_s
        is_back = node is not None and self.records.fleet.expects_agent(node)
        return self.due_from_s, self.end_s if is_back else min(self.end_s, self.at(left.at))

    def may_hold_samples(self, name: str) -> bool:
        from_s, to_s = self.span_on(name)
        has_left = name not in self.records.fleet.agent_nodes
        return from_s <= to_s and self.may_have_had(name, from_s, to_s, LINGER_S * has_left)

    def has_hosted(self, name: str) -> bool:
        """Whether it is known that a pod of the tenant's was there."""
        own = PodFilter.of([self.confined_to], None, None)
        return bool(self.records.pod_history.has_had(name, own, self.start_s, self.created_s))

    def refusals(self) -> Iterator[tuple[float, float, str]]:
        """As ages at the request's creation."""
        for each in self._life.refusals if self._life else ():
            from_s = max(self.at(each.start), self.start_s)
            to_s = min(self.at(each.end), self.end_s)
            if from_s < to_s and self._concerns_tenant(from_s, to_s):
                yield self.created_s - from_s, self.created_s - to_s, each.reason

    def explain_gaps(self, name: str, end: UploadEnd, sent_s: float) -> None:
        """Edits an answer, whose ages count back from `sent_s`."""
        gaps = []
        if self.asked_from_s < self.start_s:
            until_s = min(self.start_s, self.end_s)
            gaps.append(Gap(from_age_s=sent_s - self.asked_from_s, to_age_s=sent_s - until_s))
            gaps[0].reason = AnswerReason.NAMESPACE_NOT_CREATED
        is_replaced = any(notice.reason == AnswerReason.POLICY_REPLACED for notice in end.notices)
        for gap in end.gaps:
            not_due = list(self._not_due(name, gap, is_replaced))
            span_s = sent_s - gap.from_age_s, sent_s - gap.to_age_s
            for from_s, to_s, why in _split(*span_s, not_due):
                ages_s = round(sent_s - from_s, 6), round(sent_s - to_s, 6)
                part = Gap(from_age_s=ages_s[0], to_age_s=ages_s[1], reason=why)
                if not why and gap.lost and not self.may_have_had(name, from_s, to_s):
                    part.reason = GapReason.NO_TARGETS
                elif not why:
                    part.reason, part.lost, part.message = gap.reason, gap.lost, gap.message
                gaps.append(part)
        del end.gaps[:]
        end.gaps.extend(gaps)

    def _not_due(self, name: str, gap: Gap, is_replaced: bool) -> Iterator[_NotDue]:
        life, records = self._life, self.records
        is_general = gap.reason in _SAID_OF_ANY_POLICY
        if life and not is_replaced and (is_general or gap.reason == GapReason.NOT_PROFILING):
            yield -_EVER, self.at(life.created) + _ROUNDED_DOWN_S, GapReason.NOT_CREATED
        if not is_general:
            return
        if life is None:
            yield self.at(records.lifetimes.since), _EVER, GapReason.NOT_PROFILING
            if gap.reason == GapReason.UNRECORDED:  # Before the first operator, no policy ran.
                yield -_EVER, self.at(records.departures.since), GapReason.NOT_PROFILING
        elif life.deleted:
            yield self.at(life.deleted), _EVER, GapReason.NOT_PROFILING
        if (revision := self.policy and self.policy.revision) and revision.expires_at:
            yield self.at(revision.expires_at.timestamp()), _EVER, GapReason.ENDED
        node = records.fleet.nodes.get(name)
        if not (is_replaced or self.may_have_run(node)):
            yield -_EVER, _EVER, GapReason.NOT_PROFILING
        if node and name not in records.departures.left:
            yield -_EVER, self.at(node.created), GapReason.NOT_PROFILING

    def _concerns_tenant(self, from_s: float, to_s: float) -> bool:
        """A tenant hears of a cluster policy's trouble only where it may have had pods."""
        if not self.confined_to or "/" in self.spec.policy:
            return True
        return any(self.may_have_had(name, from_s, to_s) for name in self.records.fleet.agent_nodes)

    def may_have_had(self, name: str, from_s: float, to_s: float, slack_s: float = 0.0) -> bool:
        if not any(self._pod_filter):
            return True
        history = self.records.pod_history
        return history.has_had(name, self._pod_filter, from_s, to_s, slack_s) is not False

    def _may_have_changed(self) -> bool:
        """Within the span, by an edit or by being made again."""
        policy, life = self.policy, self._life
        if policy is None or policy.revision is None:
            return True
        is_successor = life is not None and life.created < policy.created_at
        return (policy.generation > 1 or is_successor) and policy.revision.seen_s > self.start_s

    def _namespaces(self) -> list[str]:
        """Those that its samples can be of. Empty: any, or none."""
        if one := self.confined_to or self.spec.namespace or self.spec.policy.rpartition("/")[0]:
            return [one]
        if self._may_have_changed() or not (self.policy and self.policy.revision):
            return []
        target = self.policy.revision.spec.target
        only_pods = target.pods and not (target.all or target.cgroups or target.pids)
        return list(target.pods.namespaces) if only_pods and target.pods else []


def _split(from_s: float, to_s: float, not_due: list[_NotDue]) -> Iterator[_NotDue]:
    """Into parts, each with the first excuse that covers it, if any does."""
    edges_s = sorted({at_s for each in not_due for at_s in each[:2] if from_s < at_s < to_s})
    for start_s, end_s in zip([from_s, *edges_s], [*edges_s, to_s], strict=True):
        covering = (
            why for since_s, until_s, why in not_due if since_s <= start_s and end_s <= until_s
        )
        yield start_s, end_s, next(covering, "")
