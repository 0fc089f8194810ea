"""The fleet's state: policies, nodes, which selects which, and what each agent last said.

It does no I/O and reads no clock. A report or a node's change costs time in proportion to the
number of policies; only a policy's change visits every node.

A policy matches the nodes that it selects, that should run an agent and that are not NotReady. A
large fleet's agents are asked to leave out reports that could change no verdict.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from fleetprof.api import agent_pb2
from fleetprof.api.caps import Caps
from fleetprof.api.status import PolicyStatus
from fleetprof.kube.list_watch import Body
from fleetprof.verdict.tenant_wording import reword_for_tenant
from fleetprof_operator.state.last_breach import SeenBreach
from fleetprof_operator.state.namespaces import Namespaces
from fleetprof_operator.state.placement import Fit, Placement
from fleetprof_operator.state.reports import NEVER, Agent, Reading, head_of, readings_of
from fleetprof_operator.state.resources import Moment, Node, Policy, Refusal, read_node, read_policy

Listener = Callable[[Iterable[str]], None]
"""Told of a change that shouldn't wait, with the nodes whose assignment may have changed."""

MANY_AGENTS, MANY_WITHIN_S, MANY_AWAITED = 100, 4.0, 500
LARGE, SMALL_AGAIN = 1500, 1200
"""In nodes. Apart, since each crossing sends every agent an assignment."""


class Fleet:
    def __init__(self, grace_s: float, caps: Caps | None = None) -> None:
        self.grace_s = grace_s
        self.caps = caps or Caps()
        self.placement: Placement | None = None
        """Of the agent's DaemonSet. Without it, every capable node is to run an agent."""
        self.namespaces = Namespaces()
        self.synced_s: float | None = None
        """When the first lists were complete. Until then, nothing may be assigned or written."""
        self.policies: dict[str, Policy] = {}
        """By UID."""
        self.nodes: dict[str, Node] = {}
        self.agent_nodes: set[str] = set()
        """The nodes on which an agent is expected."""
        self.is_large = False
        self.agents: dict[str, Agent] = {}
        self.selected: dict[str, set[str]] = {}
        """For each node, the policies that it is to run. A NotReady node keeps its own."""
        self.matched: dict[str, dict[str, float]] = {}
        """For each policy, the selected nodes that aren't NotReady, and when their grace began."""
        self.lacks_pods: Callable[[str, str], bool] = lambda _node, _namespace: False
        """Whether a node without an agent is known to have none of a namespace's pods now."""
        self.breaches: dict[str, SeenBreach] = {}
        """For each policy, the latest breach heard of. It outlasts its node and its generation."""
        self._first_reports_s: deque[float] = deque(maxlen=MANY_AGENTS)
        self.listeners: list[Listener] = []
        self.edit_listeners: list[Callable[[str], None]] = []
        """Told the UID of each policy that is new or has a new generation."""
        self.verdict_listeners: list[Callable[[str, str, bool], None]] = []
        """Told a node and a UID when a report changes a verdict, and if trouble began or ended."""

    def mark_synced(self, now_s: float) -> None:
        self.synced_s = now_s
        self._notify([])

    def put_policy(self, body: Body, now: Moment, over_quota: Refusal | None = None) -> None:
        uid = body["metadata"]["uid"]
        if body["metadata"].get("deletionTimestamp"):
            self.remove_policy(uid)  # Someone's finalizer must not keep the fleet sampling.
            return
        previous = self.policies.get(uid)
        policy = self.policies[uid] = read_policy(body, previous, now, self.caps, over_quota)
        if previous and previous.is_current(policy.generation, over_quota):
            return
        self.namespaces.select(uid, policy.revision.spec.target.pods if policy.revision else None)
        before = self.matched.get(uid, {})
        matched = self.matched[uid] = {}
        affected = []
        for name, node in self.nodes.items():
            selects = policy.revision is not None and policy.revision.selects(node)
            if selects or uid in self.selected[name]:
                affected.append(name)
            if selects:
                self.selected[name].add(uid)
                if node.ready and self.expects_agent(node):
                    matched[name] = before.get(name, node.since_s)
            else:
                self.selected[name].discard(uid)
        for listener in self.edit_listeners:
            listener(uid)
        self._notify(affected)

    def put_status(self, body: Body) -> None:
        """Take a known policy's stored status, but not its spec."""
        uid, status = body["metadata"]["uid"], PolicyStatus.read(body.get("status"))
        self.policies[uid] = replace(self.policies[uid], status=status)

    def remove_policy(self, uid: str) -> None:
        if (policy := self.policies.pop(uid, None)) is None:
            return
        self.namespaces.select(uid, None)
        del self.matched[uid]
        self.breaches.pop(uid, None)
        for selected in self.selected.values():
            selected.discard(uid)
        self._notify([] if policy.refusal else self.nodes)

    def put_namespace(self, body: Body) -> None:
        self._notify_nodes_of(self.namespaces.put(body))

    def remove_namespace(self, name: str, uid: str) -> None:
        self._notify_nodes_of(self.namespaces.remove(name, uid))

    def _notify_nodes_of(self, uids: set[str]) -> None:
        if uids:
            self._notify([name for name, own in self.selected.items() if not own.isdisjoint(uids)])

    def put_placement(self, placement: Placement, now_s: float) -> None:
        if placement != self.placement:
            self.placement = placement
            for node in list(self.nodes.values()):
                self._put_node(node.placed(placement, now_s), now_s)

    def expects_agent(self, node: Node) -> bool:
        """Where the DaemonSet would place no new agent, one counts for as long as it is there."""
        if node.fit is not Fit.STAYS:
            return node.fit is Fit.RUNS
        return node.name in self.agents and self.agents[node.name].disconnected_s is None

    def may_have_kept_agent(self, name: str, now_s: float) -> bool:
        """Such an agent may be on its way back after this operator's start."""
        node = self.nodes.get(name)
        return node is not None and node.fit is Fit.STAYS and self.is_awaited(name, now_s)

    def put_node(self, body: Body, now_s: float) -> None:
        previous = self.nodes.get(body["metadata"]["name"])
        self._put_node(read_node(body, previous, now_s, self.placement), now_s)

    def _put_node(self, node: Node, now_s: float) -> None:
        previous = self.nodes.get(node.name)
        if node != previous:
            self.nodes[node.name] = node
            self._match(node, now_s, is_new=previous is not None and previous.uid != node.uid)

    def _note_size(self, name: str, has_agent: bool) -> None:
        (self.agent_nodes.add if has_agent else self.agent_nodes.discard)(name)
        is_large = len(self.agent_nodes) > (SMALL_AGAIN if self.is_large else LARGE)
        if is_large != self.is_large:
            self.is_large = is_large
            self._notify(self.nodes)

    def _rematch(self, name: str, now_s: float) -> None:
        """After its agent has come or gone."""
        if (node := self.nodes.get(name)) and node.fit is Fit.STAYS:
            self._match(node, now_s, is_new=False)

    def _match(self, node: Node, now_s: float, is_new: bool) -> None:
        name, counts = node.name, node.ready and self.expects_agent(node)
        selected = self.selected[name] = set()
        for uid, policy in self.policies.items():
            if policy.revision is not None and policy.revision.selects(node):
                selected.add(uid)
            if uid not in selected or not counts:
                self.matched[uid].pop(name, None)
            elif name not in self.matched[uid] or is_new:
                self.matched[uid][name] = now_s
        self._note_size(name, self.expects_agent(node))
        self._notify([name])

    def remove_node(self, name: str, uid: str) -> None:
        if name not in self.nodes or self.nodes[name].uid != uid:
            return  # The name already belongs to its successor.
        del self.nodes[name], self.selected[name]
        for matched in self.matched.values():
            matched.pop(name, None)
        if name in self.agents and self.agents[name].disconnected_s is not None:
            del self.agents[name]
        self._note_size(name, has_agent=False)
        self._notify([name])

    def put_report(
        self, node: str, version: str, connected_s: float, report: agent_pb2.Report, now_s: float
    ) -> None:
        for part in report.policies:
            if (policy := self.policies.get(part.uid)) and policy.namespace:
                reword_for_tenant(part, self.caps)
        previous = self.agents.get(node)
        earlier = previous.readings if previous else {}
        readings = readings_of(report, earlier, self.selected.get(node, ()), now_s)
        self.agents[node] = Agent(version, connected_s, None, now_s, head_of(report), readings)
        changed = len(readings) != len(earlier)
        for uid, reading in readings.items():
            old, policy = earlier.get(uid), self.policies.get(uid)
            has_changed = old is None or _state(old) != _state(reading)
            changed |= has_changed
            if policy is None:
                continue
            if reading.breached_s > (self.breaches[uid].at_s if uid in self.breaches else NEVER):
                breach = reading.report.last_breach
                self.breaches[uid] = SeenBreach.of(reading.breached_s, node, breach)
            is_trouble = _trouble(old, policy) != _trouble(reading, policy)
            if is_trouble or has_changed or (old and old.measured_s == NEVER != reading.measured_s):
                for listener in self.verdict_listeners:
                    listener(node, uid, is_trouble)
        if previous is None and node in self.nodes:
            self._first_reports_s.append(now_s)
        if previous is None or previous.connected_s != connected_s:
            self._rematch(node, now_s)
            self._notify([node])
        elif changed:
            self._notify([])

    def are_many_connecting(self, now_s: float) -> bool:
        """Whether agents are arriving in numbers, as a large fleet's do after a failover.

        While many are awaited, a trickle counts too: it may be other work that holds them up.
        """
        latest_s = self._first_reports_s
        if len(latest_s) == MANY_AGENTS and now_s < latest_s[0] + MANY_WITHIN_S:
            return True
        return (
            self.synced_s is not None
            and len(self.agent_nodes) - len(self.agents) >= MANY_AWAITED
            and now_s < self.synced_s + self.grace_s
            and now_s < (latest_s[-1] if latest_s else self.synced_s) + MANY_WITHIN_S
        )

    def mark_disconnected(self, node: str, now_s: float) -> None:
        agent = self.agents.get(node)
        if node not in self.nodes:
            self.agents.pop(node, None)
        elif agent is not None and agent.disconnected_s is None:
            self.agents[node] = replace(agent, disconnected_s=now_s)
            self._rematch(node, now_s)

    def is_awaited(self, node: str, now_s: float) -> bool:
        """Whether the node's agent may still be on its way back after this operator's start."""
        return (
            self.synced_s is not None
            and node not in self.agents
            and self.nodes[node].since_s <= self.synced_s
            and now_s < self.synced_s + self.grace_s
        )

    def _notify(self, nodes: Iterable[str]) -> None:
        for listener in self.listeners:
            listener(nodes)


def _state(reading: Reading) -> tuple[int, str]:
    return reading.facts.generation, reading.facts.state


def _trouble(reading: Reading | None, policy: Policy) -> object:
    return reading.trouble(policy.revision.limits) if reading and policy.revision else None
