"""What `fleetprof status` makes of the objects that a simulated fleet's operator would write."""

from datetime import timedelta

from fleetprof.api.status import ProfilingNodeStatus
from fleetprof_client.overview.judge import overview_of
from fleetprof_client.overview.objects import read_node, read_policy
from fleetprof_operator.status.node_status import node_status
from tests.support.scripted_agent import breach, measurement, obedient, throttled
from tests.support.simulated_fleet import SimulatedFleet


def slowed(slowdown, tax=0.001, frequency_hz=19):
    """A measurement in which the targets ran for ten seconds, and lost this share of them."""
    measured = measurement(tax)
    measured.frequency_hz, measured.target_cpu_ns = frequency_hz, 10**10
    measured.cost.on_targets_ns = round(slowdown * 10**10)
    return measured


def stepped_down(frequency_hz, tax=0.008):
    """The fields of a report from an agent that breached its budget at 997 Hz a moment ago."""
    measured = slowed(0.01, tax, frequency_hz)
    return throttled(frequency_hz) | {"measurement": measured, "last_breach": breach(age_s=5)}


class ViewedFleet(SimulatedFleet):
    def objects(self):
        """The policies and the ProfilingNodes, with their status written now."""
        for name in self._policies:
            self.status(name)
        nodes = [
            {
                "metadata": {"name": name},
                "status": node_status(self.fleet, name, self.now, ProfilingNodeStatus()).to_api(),
            }
            for name in self._nodes
        ]
        return list(self._policies.values()), nodes

    def overview(self, only=None, objects=None, later_s=0):
        policies, nodes = objects or self.objects()
        now = self.now.wall + timedelta(seconds=later_s)
        return overview_of(
            map(read_policy, policies), (read_node(n, only) for n in nodes), only, now
        )

    def report_on(self, node, **fields_by_policy):
        """As `report`, with other fields for each policy."""
        parts = [obedient(p, **fields_by_policy.get(p.name, {})) for p in self.assigned(node)]
        self.send(node, parts)
