"""Decides which nodes a fetch must account for, and which of them a tenant may hear named.

Every connected agent is asked, since its store outlives policies and their selectors. A node that
can't be asked is missing unless it can have nothing of the fetch. Nothing here reads a clock.

That is known where the policy, unedited within the span, did not select the node or was not
running; where the policy or the node did not exist yet; or where none of the pods was there.
"""

from collections.abc import Container
from typing import NamedTuple

from fleetprof.api.reply import Absence
from fleetprof_operator.fetch.departures import Departures
from fleetprof_operator.fetch.scope import Scope
from fleetprof_operator.state.fleet import Fleet

REDIAL_S = 10.0
"""How long an agent may need to be back after a change of leader, or its own restart."""


class ExpectedNodes(NamedTuple):
    nodes: list[str]
    """Those that can be asked come first."""
    departures_unknown: bool


def nodes_to_ask(scope: Scope, connected: Container[str]) -> ExpectedNodes:
    fleet, departures = scope.records.fleet, scope.records.departures
    if scope.spec.nodes:
        names = set(scope.spec.nodes)
    else:
        names = {name for name in fleet.agents if can_answer(fleet, connected, name)}
        others = (fleet.nodes.keys() | departures.left.keys()) - names
        names.update(name for name in others if is_missed(scope, name))
    askable_first = sorted(names, key=lambda name: (not can_answer(fleet, connected, name), name))
    return ExpectedNodes(
        askable_first, not scope.spec.nodes and scope.due_from_s < scope.at(departures.since)
    )


def is_missed(scope: Scope, name: str) -> bool:
    """Whether a node that can't be asked may have samples of the fetch."""
    fleet, policy = scope.records.fleet, scope.policy
    node, agent = fleet.nodes.get(name), fleet.agents.get(name)
    if node is not None and node.can_run_agent:
        # Where no new agent would be placed, one that has gone does not come back.
        was_there = agent is not None and (agent.disconnected_s or scope.end_s) >= scope.start_s
        if not (was_there or fleet.expects_agent(node)):
            return False
    elif left := scope.records.departures.left.get(name):
        node = left.node
    else:
        return False
    # Its labels may have changed since.
    ran = policy is not None and agent is not None and policy.uid in agent.readings
    return scope.may_have_run(None if ran else node) and scope.may_hold_samples(name)


def can_answer(fleet: Fleet, connected: Container[str], name: str) -> bool:
    agent = fleet.agents.get(name)
    return name in connected and agent is not None and agent.disconnected_s is None


def is_awaited(fleet: Fleet, connected: Container[str], name: str, now_s: float) -> bool:
    """Whether its agent is probably about to be back."""
    node = fleet.nodes.get(name)
    if node is None or not node.can_run_agent or can_answer(fleet, connected, name):
        return False
    agent = fleet.agents.get(name)
    lost_s = agent.disconnected_s if agent else fleet.synced_s
    return lost_s is not None and now_s < lost_s + REDIAL_S


def absence_of(fleet: Fleet, departures: Departures, name: str) -> tuple[Absence, str]:
    """Why a node can't answer. The words name nothing, so a tenant may read them."""
    if name in fleet.nodes and not fleet.nodes[name].can_run_agent:
        if name not in departures.left:
            return Absence.NO_AGENT, "it is not among the nodes that run an agent"
        return Absence.AGENT_REMOVED, "it was left out of the nodes that run an agent"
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
