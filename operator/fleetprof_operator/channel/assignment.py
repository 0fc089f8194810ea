"""A node's whole desired state."""

import hashlib
from datetime import datetime

from fleetprof.api import agent_pb2
from fleetprof_operator.state.fleet import Fleet


def assignment_for(fleet: Fleet, node: str, now: datetime) -> agent_pb2.Assignment | None:
    """The node's policies, by rank; None while that isn't known, since empty means stop."""
    if fleet.synced_s is None:
        return None
    selected = fleet.selected.get(node, set())
    agent = fleet.agents.get(node)
    assignment = agent_pb2.Assignment(fewer_reports=fleet.is_large)
    for policy in sorted(fleet.policies.values(), key=lambda policy: policy.rank):
        if policy.revision is not None:
            if policy.uid not in selected:
                continue
            generation, spec_json = policy.revision.generation, policy.revision.spec_json
            expires_at = policy.revision.expires_at
        elif policy.namespace:
            continue  # Nothing shows that what the agent has is within the caps.
        else:
            # It was unreadable already when this operator started, so only the agent knows what
            # is running. Naming that generation, with no spec, tells it to carry on.
            if agent is None:
                return None
            if policy.uid not in agent.readings or node not in fleet.nodes:
                continue
            generation, spec_json = agent.readings[policy.uid].facts.generation, ""
            expires_at = policy.status.expires_at
        selection = fleet.namespaces.selections.get(policy.uid)
        assignment.policies.add(
            uid=policy.uid,
            name=policy.name,
            namespace=policy.namespace,
            selected_namespaces=selection.names if selection else (),
            generation=generation,
            spec_json=spec_json,
            age_s=max(0.0, now.timestamp() - policy.created_at) if policy.created else None,
            remaining_s=max(0.0, (expires_at - now).total_seconds()) if expires_at else None,
        )
    return assignment


def fingerprint(assignment: agent_pb2.Assignment) -> bytes:
    """What tells two assignments apart. The time that remains differs between any two."""
    parts = [(each.uid, each.generation, *each.selected_namespaces) for each in assignment.policies]
    return hashlib.sha256(repr((parts, assignment.fewer_reports)).encode()).digest()
