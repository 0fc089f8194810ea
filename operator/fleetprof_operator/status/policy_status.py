"""The one function from the fleet's state to a policy's status.

A restarted operator leaves a status as it is until every matched node has reported or the grace is
over. Only a new breach, throttling or failure is written sooner.
"""

import heapq
from collections.abc import Sequence
from functools import cache

from fleetprof.api.policy import PolicySpec
from fleetprof.api.protocol import State
from fleetprof.api.reasons import ReadyReason
from fleetprof.api.status import (
    MAX_STATUS_NODES,
    Condition,
    Granted,
    LastBreach,
    NodeEntry,
    PolicyStatus,
    Summary,
)
from fleetprof.api.units import format_percent
from fleetprof.verdict.aliasing import aliasing_risk
from fleetprof.verdict.capped import capped
from fleetprof.verdict.conditions import (
    ALIASING_RISK,
    BUDGET_CONDITIONS,
    CAPPED,
    EXPORT_FAILED,
    READY,
    RECONCILING,
    STALLED,
    THROTTLED,
    Verdict,
    find,
    is_true,
    stamp,
)
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.last_breach import last_breach
from fleetprof_operator.state.resources import Moment, Policy
from fleetprof_operator.status import across_nodes, readiness
from fleetprof_operator.status.node_state import BROKEN, NodeState, Phase, entry_of, node_state_of
from fleetprof_operator.status.size import fit

_PROBLEMS = (STALLED, *BUDGET_CONDITIONS, THROTTLED, EXPORT_FAILED)


def policy_status(fleet: Fleet, uid: str, now: Moment) -> PolicyStatus:
    """What the status should be. It is the stored one while there is nothing sound to add."""
    policy = fleet.policies[uid]
    stored, revision = policy.status, policy.revision
    breach = last_breach(stored, fleet.breaches.get(uid), now)
    if revision is None:
        return _never_read(policy, breach, now)

    matched = sorted(fleet.matched[uid])
    node_states = [node_state_of(fleet, node, uid, revision, now.s) for node in matched]
    if policy.namespace:  # A missing agent is no concern of a tenant that has no pod there.
        node_states = [
            each
            for each in node_states
            if not (each.phase is Phase.MISSING and fleet.lacks_pods(each.node, policy.namespace))
        ] or node_states
    stored_entries = {entry.name: entry for entry in stored.nodes}
    current = stored.observed_generation == policy.generation
    previous = {condition.type: condition for condition in stored.conditions if current}

    @cache
    def entry(node_state: NodeState) -> NodeEntry:
        return entry_of(fleet, node_state, uid, revision, now, stored_entries.get(node_state.node))

    def on_node(node_state: NodeState, type: str) -> Verdict:
        return next(_verdict(found) for found in entry(node_state).conditions if found.type == type)

    if policy.error is not None:
        verdicts = readiness.invalid(policy)
    else:
        verdicts = readiness.readiness(revision, node_states, previous.get(READY), on_node)
        if selection := fleet.namespaces.selections.get(uid):
            verdicts = readiness.with_namespaces(verdicts, selection, fleet.namespaces.problem)
    for budget in across_nodes.BUDGETS:
        verdicts[budget.type] = across_nodes.over_budget(
            budget, revision.spec, node_states, previous.get(budget.type), on_node
        )
    verdicts[THROTTLED] = across_nodes.throttled(node_states, previous.get(THROTTLED), on_node)
    verdicts[ALIASING_RISK] = aliasing_risk(
        revision.spec.sampling.frequency_hz if revision.spec.takes_on_cpu else 0
    )
    stored_export = find(stored.conditions, EXPORT_FAILED)
    if export := across_nodes.export_failed(node_states, stored_export, on_node):
        verdicts[EXPORT_FAILED] = export
    granted = None
    if revision.caps is not None:
        verdicts[CAPPED], granted = capped(revision.capped, revision.caps), _granted(revision.spec)

    # After a restart, the stored status knows more than this operator until the agents are back.
    # It is left alone, with its old measuredAt, unless there is something worse to tell.
    awaited = any(fleet.is_awaited(node, now.s) for node in matched) or any(
        fleet.may_have_kept_agent(node, now.s) for node in stored_entries
    )
    if revision.inherited and current and awaited and granted == stored.granted:
        if not _has_new_problem(verdicts, stored):
            return stored
        verdicts |= _problems_to_keep(verdicts, previous)

    return fit(
        PolicyStatus(
            observed_generation=policy.generation,
            conditions=stamp(verdicts, policy.generation, now.wall, stored.conditions),
            measured_at=now.wall.replace(microsecond=0),
            expires_at=revision.expires_at,
            last_breach=breach,
            granted=granted,
            summary=_summary(node_states, revision.spec),
            nodes=tuple(map(entry, heapq.nlargest(MAX_STATUS_NODES, node_states, key=_badness))),
        )
    )


def _never_read(policy: Policy, breach: LastBreach | None, now: Moment) -> PolicyStatus:
    verdicts = readiness.invalid(policy)
    for budget in across_nodes.BUDGETS:
        words = f"The {budget.noun} is unknown without a valid spec."
        verdicts[budget.type] = Verdict("Unknown", ReadyReason.INVALID_SPEC, words)
    unknown = Verdict("Unknown", ReadyReason.INVALID_SPEC, "This is unknown without a valid spec.")
    verdicts |= {THROTTLED: unknown, ALIASING_RISK: unknown}
    if policy.refusal:
        unknown = Verdict("Unknown", policy.refusal.reason, "The policy does not run.")
        verdicts |= dict.fromkeys((*BUDGET_CONDITIONS, THROTTLED, ALIASING_RISK), unknown)
    if policy.namespace:
        verdicts[CAPPED] = Verdict("True", *policy.refusal) if policy.refusal else unknown
    return fit(
        PolicyStatus(
            observed_generation=policy.generation,
            conditions=stamp(verdicts, policy.generation, now.wall, policy.status.conditions),
            measured_at=now.wall.replace(microsecond=0),
            expires_at=policy.status.expires_at,
            last_breach=breach,
        )
    )


def _granted(spec: PolicySpec) -> Granted:
    return Granted.model_validate(dict(spec.sampling) | dict(spec.collection) | dict(spec.budget))


def _verdict(condition: Condition) -> Verdict:
    return Verdict(condition.status, condition.reason, condition.message)


def _has_new_problem(verdicts: dict[str, Verdict], stored: PolicyStatus) -> bool:
    return any(
        verdicts[type].status == "True" and not is_true(stored.conditions, type)
        for type in _PROBLEMS
        if type in verdicts
    )


def _problems_to_keep(
    verdicts: dict[str, Verdict], previous: dict[str, Condition]
) -> dict[str, Verdict]:
    """What a node that hasn't been heard from may be the cause of."""
    kept = [
        type
        for type in _PROBLEMS
        if is_true(previous.values(), type)
        and (type not in verdicts or verdicts[type].status != "True")
    ]
    if STALLED in kept or (THROTTLED in kept and verdicts[READY].status == "True"):
        kept += [READY, RECONCILING, STALLED]  # The three share one reason.
    return {type: _verdict(previous[type]) for type in kept if type in previous}


def _badness(node_state: NodeState) -> tuple[bool, bool, bool, bool, float, float]:
    return (
        bool(node_state.over_budget or node_state.dropping),
        node_state.phase in BROKEN,
        bool(node_state.throttled or node_state.export_failed),
        node_state.tax is None,
        (node_state.drop_rate or 0) if node_state.dropping else 0,
        node_state.judged or 0,
    )


def _rate_in_force_hz(node_states: Sequence[NodeState], spec: PolicySpec) -> int | None:
    """While no node samples, the rate that one would start at."""
    if not spec.takes_on_cpu:
        return None
    rates_hz = (
        0 if each.throttle_reason == State.BUDGET_SUSPENDED else each.frequency_hz
        for each in node_states
        if each.frequency_hz or each.throttle_reason == State.BUDGET_SUSPENDED
    )
    return min(rates_hz, default=spec.sampling.frequency_hz)


def _summary(node_states: Sequence[NodeState], spec: PolicySpec) -> Summary:
    taxes = [each.tax for each in node_states if each.tax is not None]
    drop_rates = [each.drop_rate for each in node_states if each.drop_rate is not None]
    return Summary(
        matched_nodes=len(node_states),
        profiling_nodes=sum(each.state == State.PROFILING for each in node_states),
        frequency_hz=_rate_in_force_hz(node_states, spec),
        unmeasured_nodes=len(node_states) - len(taxes),
        over_budget_nodes=sum(bool(each.over_budget) for each in node_states),
        throttled_nodes=sum(bool(each.throttled) for each in node_states),
        dropping_nodes=sum(bool(each.dropping) for each in node_states),
        targets=sum(each.targets for each in node_states),
        worst_cpu_tax=format_percent(max(taxes)) if taxes else None,
        worst_drop_rate=format_percent(max(drop_rates)) if drop_rates else None,
    )
