"""Decides which nodes a fetch must account for, and which of them a tenant may hear named.

Every connected agent is asked, since its window outlives policies and their selectors. A node that
can't be asked counts as missing unless the policy rules it out. Nothing here reads a clock.
"""

from collections.abc import Container
from datetime import datetime
from typing import NamedTuple

from fleetprof.api.profile_request import RequestSpec
from fleetprof.api.protocol import FETCH_FEATURE
from fleetprof.api.reply import Absence
from fleetprof_operator.fetching.departures import Departures
from fleetprof_operator.fleet import Fleet
from fleetprof_operator.resources import Moment, Node, Policy

REDIAL_S = 10.0
"""How long an agent may need to be back after a change of leader, or its own restart."""


class Roll(NamedTuple):
    nodes: list[str]
    """Those that can be asked come first."""
    departures_unknown: bool


def call_roll(
    fleet: Fleet,
    departures: Departures,
    connected: Container[str],
    spec: RequestSpec,
    created: Moment,
) -> Roll:
    age_s = spec.from_age_ms / 1000
    start, start_s = created.wall.timestamp() - age_s, created.s - age_s
    policy = next((each for each in fleet.policies.values() if each.label == spec.policy), None)
    if spec.nodes:
        names = set(spec.nodes)
    else:
        names = {name for name in fleet.agents if can_answer(fleet, connected, name)}
        for name, node in fleet.nodes.items():
            has_agent = name in fleet.agents or fleet.expects_agent(node)
            if has_agent and (_may_have_run(policy, node, start_s) or _ran(fleet, policy, name)):
                names.add(name)
        for name, left in departures.left.items():
            if left.at >= start and _may_have_run(policy, left.node, start_s):
                names.add(name)
    if policy is not None and policy.created:
        start = max(start, datetime.fromisoformat(policy.created).timestamp())
    order = sorted(names, key=lambda name: (not can_answer(fleet, connected, name), name))
    return Roll(order, not spec.nodes and start < departures.since)


def _may_have_run(policy: Policy | None, node: Node | None, start_s: float) -> bool:
    """An edit within the span may have changed which nodes it selects."""
    if policy is None or node is None or (revision := policy.revision) is None:
        return True
    return revision.selects(node) or (revision.generation > 1 and revision.seen_s > start_s)


def _ran(fleet: Fleet, policy: Policy | None, name: str) -> bool:
    return policy is not None and name in fleet.agents and policy.uid in fleet.agents[name].readings


def _has_reported(fleet: Fleet, connected: Container[str], name: str) -> bool:
    agent = fleet.agents.get(name)
    return name in connected and agent is not None and agent.disconnected_s is None


def can_answer(fleet: Fleet, connected: Container[str], name: str) -> bool:
    return (
        _has_reported(fleet, connected, name)
        and FETCH_FEATURE in fleet.agents[name].head.host.features
    )


def is_awaited(fleet: Fleet, connected: Container[str], name: str, now_s: float) -> bool:
    """Whether its agent is probably about to be back."""
    if name not in fleet.nodes or _has_reported(fleet, connected, name):
        return False
    agent = fleet.agents.get(name)
    lost_s = agent.disconnected_s if agent else fleet.synced_s
    return lost_s is not None and now_s < lost_s + REDIAL_S


def absence_of(
    fleet: Fleet, departures: Departures, connected: Container[str], name: str
) -> tuple[Absence, str]:
    """Why a node can't answer. The words name nothing, so a tenant may read them."""
    if _has_reported(fleet, connected, name):
        return Absence.AGENT_TOO_OLD, "its agent is of a release that cannot be fetched from"
    if name in fleet.nodes:
        state = "no agent is connected" if fleet.nodes[name].ready else "it is NotReady"
        return Absence.NO_AGENT, f"{state}, so its samples cannot be read for now"
    if name in departures.left:
        return Absence.LEFT_CLUSTER, "it has left the cluster, and its samples with it"
    return Absence.UNKNOWN_NODE, "the cluster has no such node"


def hosts(fleet: Fleet, name: str, namespace: str) -> bool:
    """Whether the node last reported targets for one of the namespace's own policies."""
    agent = fleet.agents.get(name)
    return agent is not None and any(
        reading.targets
        for uid, reading in agent.readings.items()
        if uid in fleet.policies and fleet.policies[uid].namespace == namespace
    )
