"""A ProfilingNode's status, and the digest of it that tells cheaply whether to write it again."""

import heapq
from typing import NamedTuple

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import State
from fleetprof.api.status import CpuDrops, NodeEntry, PolicyEntry, Problem, ProfilingNodeStatus
from fleetprof.api.units import format_percent
from fleetprof.verdict.figures import cpu_tax, dropped_of, microcores_of, storable
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment, Policy, Revision
from fleetprof_operator.status.node_state import NodeState, Phase, entry_of, node_state_of

MAX_POLICY_ENTRIES = 64
MAX_CPU_ENTRIES = 64


class NodeDigest(NamedTuple):
    node_uid: str
    host: tuple[object, ...]
    total_tax: float | None
    node_states: dict[tuple[str, int], NodeState]
    """By the policy's UID and generation."""


def node_digest(fleet: Fleet, node: str, now_s: float) -> NodeDigest:
    agent = fleet.agents.get(node)
    host: tuple[object, ...] = ()
    if agent is not None:
        facts = agent.head.host
        host = (
            agent.disconnected_s is None,
            agent.version,
            facts.kernel,
            facts.online_cpus,
            facts.timers,
            facts.max_tax,
            bool(facts.tick_cost_ns),
            bool(facts.map_bytes),
            *facts.features,
            *(problem.message for problem in facts.problems),
        )
    total = _fresh_total(fleet, node, now_s)
    node_states = {
        (policy.uid, revision.generation): node_state_of(fleet, node, policy.uid, revision, now_s)
        for policy, revision in _listed(fleet, node)
    }
    tax = None if total is None else cpu_tax(total)
    return NodeDigest(fleet.nodes[node].uid, host, tax, node_states)


def node_status(
    fleet: Fleet, node: str, now: Moment, stored: ProfilingNodeStatus
) -> ProfilingNodeStatus:
    earlier = {(entry.namespace or "", entry.name): entry for entry in stored.policies}
    policies = tuple(
        _policy_entry(
            fleet, node, policy, revision, now, earlier.get((policy.namespace, policy.name))
        )
        for policy, revision in _listed(fleet, node)
    )
    measured_at = now.wall.replace(microsecond=0)
    agent = fleet.agents.get(node)
    if agent is None:
        return ProfilingNodeStatus(
            agent_connected=False, measured_at=measured_at, policies=policies
        )

    host, connected = agent.head.host, agent.disconnected_s is None
    total = _fresh_total(fleet, node, now.s)
    tax = None if total is None else cpu_tax(total)
    return ProfilingNodeStatus(
        agent_connected=connected,
        agent_version=agent.version or None,
        kernel=host.kernel or None,
        architecture=host.architecture or None,
        online_cpus=host.online_cpus or None,
        features=tuple(host.features),
        problems=tuple(Problem(reason=p.reason, message=p.message) for p in host.problems),
        tick_cost_ns=storable(host.tick_cost_ns) or None,
        timers=host.timers if connected else None,
        map_bytes=storable(host.map_bytes) if connected else None,
        measured_at=measured_at,
        cpu_tax=None if tax is None else format_percent(tax),
        max_cpu_tax=format_percent(host.max_tax) if host.max_tax else None,
        microcores=None if total is None else microcores_of(total),
        policies=policies,
    )


def _listed(fleet: Fleet, node: str) -> list[tuple[Policy, Revision]]:
    selected = (fleet.policies[uid] for uid in fleet.selected[node])
    policies = sorted(
        (policy for policy in selected if not policy.namespace or _matters(fleet, node, policy)),
        key=lambda policy: policy.rank,
    )
    return [(p, p.revision) for p in policies[:MAX_POLICY_ENTRIES] if p.revision is not None]


def _matters(fleet: Fleet, node: str, policy: Policy) -> bool:
    """Most tenants have no pod on most nodes, and their edits must not rewrite those nodes."""
    reading = fleet.agents[node].readings.get(policy.uid) if node in fleet.agents else None
    if reading is None:
        return False
    stopped = (State.FAILED, State.BUDGET_SUSPENDED)
    return bool(reading.targets) or reading.facts.state in stopped


def _fresh_total(fleet: Fleet, node: str, now_s: float) -> agent_pb2.Measurement | None:
    """The total is as fresh as it needs to be for the node's slowest policy."""
    agent = fleet.agents.get(node)
    if agent is None or not agent.head.HasField("total"):
        return None
    age_s = now_s - agent.received_s + agent.head.total.age_s
    revisions = (fleet.policies[uid].revision for uid in fleet.selected[node])
    fresh = any(revision and revision.limits.is_fresh(age_s) for revision in revisions)
    return agent.head.total if fresh else None


def _policy_entry(
    fleet: Fleet,
    node: str,
    policy: Policy,
    revision: Revision,
    now: Moment,
    stored: PolicyEntry | None,
) -> PolicyEntry:
    node_state = node_state_of(fleet, node, policy.uid, revision, now.s)
    previous = NodeEntry(name=node, conditions=stored.conditions) if stored else None
    entry = entry_of(fleet, node_state, policy.uid, revision, now, previous)
    drops: tuple[CpuDrops, ...] = ()
    if node_state.drop_rate:
        drops = _drops_by_cpu(fleet.agents[node].readings[policy.uid].report.measurement)
    state = node_state.state or State.STARTING.value
    return PolicyEntry(
        **dict(entry) | {"name": policy.name},
        namespace=policy.namespace or None,
        generation=revision.generation,
        state="Unknown" if node_state.phase is Phase.MISSING else state,
        drops_by_cpu=drops,
    )


def _drops_by_cpu(measurement: agent_pb2.Measurement) -> tuple[CpuDrops, ...]:
    def dropped(cpu: agent_pb2.CpuLedger) -> int:
        return cpu.map_full + cpu.buffer_full + cpu.missed + cpu.unwritten

    worst = heapq.nlargest(MAX_CPU_ENTRIES, filter(dropped, measurement.cpus), key=dropped)
    worst.sort(key=lambda cpu: cpu.cpu)
    return tuple(CpuDrops(cpu=cpu.cpu, **dict(dropped_of(cpu))) for cpu in worst)
