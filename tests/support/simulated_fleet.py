"""The operator's state and status functions under a clock that the test moves, with no I/O."""

from datetime import UTC, datetime, timedelta

from fleetprof.api import agent_pb2
from fleetprof_operator.channel.assignment import assignment_for
from fleetprof_operator.channel.bounds import bounded
from fleetprof_operator.state.fleet import Fleet
from fleetprof_operator.state.resources import Moment
from fleetprof_operator.status.changes import HEARTBEAT_S, policy_change
from fleetprof_operator.status.events import events_between
from fleetprof_operator.status.policy_status import policy_status
from tests.support.scripted_agent import obedient

EPOCH = datetime(2026, 1, 5, 10, tzinfo=UTC)
GRACE_S = 120


class SimulatedFleet:
    """A policy's UID is its name. Every step takes a millisecond."""

    def __init__(self, *nodes):
        self.now_s = 0.0
        self.writes = []
        self.events = []
        self._nodes, self._policies, self._connected_s = {}, {}, {}
        self.fleet = Fleet(GRACE_S)
        for node in nodes:
            self.node(node)
        self.fleet.mark_synced(self.now_s)

    @property
    def now(self):
        return Moment(self.now_s, EPOCH + timedelta(seconds=self.now_s))

    def wait(self, seconds):
        self.now_s += seconds

    def restart_operator(self):
        self.fleet, self._connected_s = Fleet(GRACE_S), {}
        for body in self._nodes.values():
            self.fleet.put_node(body, self.now_s)
        for body in self._policies.values():
            self.fleet.put_policy(body, self.now)
        self.fleet.mark_synced(self.now_s)

    def node(self, name, labels=None, ready="True", **parts):
        self.wait(0.001)
        self._nodes[name] = {
            "metadata": {"name": name, "uid": f"uid-{name}", "labels": labels},
            "status": {"conditions": [{"type": "Ready", "status": ready}]},
        } | parts
        self.fleet.put_node(self._nodes[name], self.now_s)

    def remove_node(self, name):
        self.fleet.remove_node(name, self._nodes.pop(name)["metadata"]["uid"])

    def apply(self, name="p", **spec):
        self.wait(0.001)
        metadata = {"name": name, "uid": name, "creationTimestamp": self.now.wall.isoformat()}
        body = self._policies.setdefault(name, {"metadata": metadata | {"generation": 0}})
        body["metadata"]["generation"] += 1
        body["spec"] = {"target": {"cgroups": ["/app"]}} | spec
        self.fleet.put_policy(body, self.now)

    def assigned(self, node):
        return list(assignment_for(self.fleet, node, self.now.wall).policies)

    def report(self, *nodes, **fields):
        """Each node reports on all that it is assigned."""
        for node in nodes:
            self.send(node, [obedient(policy, **fields) for policy in self.assigned(node)])

    def kept_report(self, node):
        """All that the operator remembers of the node's last report."""
        agent = self.fleet.agents[node]
        report = agent_pb2.Report(policies=[each.report for each in agent.readings.values()])
        report.MergeFrom(agent.head)
        return report

    def send(self, node, parts):
        self.wait(0.001)
        connected_s = self._connected_s.setdefault(node, self.now_s)
        report = bounded(agent_pb2.Report(policies=parts))
        self.fleet.put_report(node, "0.0.1", connected_s, report, self.now_s)

    def disconnect(self, node):
        self._connected_s.pop(node, None)
        self.fleet.mark_disconnected(node, self.now_s)

    def status(self, name="p"):
        """Write the status if the operator would, and return the stored one."""
        stored = self.fleet.policies[name].status
        status = policy_status(self.fleet, name, self.now)
        if cause := policy_change(stored, status, HEARTBEAT_S):
            self.writes.append(cause)
            self.events += [event.reason for event in events_between(stored, status)]
            self._policies[name]["status"] = status.to_api()
            self.observe(self._policies[name])
        return self.fleet.policies[name].status

    def observe(self, body):
        self.fleet.put_policy(body, self.now)

    def verdict(self, type):
        [condition] = [c for c in self.status().conditions if c.type == type]
        return f"{condition.status}/{condition.reason}"

    def message(self, type):
        [condition] = [c for c in self.status().conditions if c.type == type]
        return condition.message
