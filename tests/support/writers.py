from concurrent.futures import Future

from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.accounting.policy import PolicyAccounts
from fleetprof_agent.accounting.quality import Quality
from fleetprof_agent.accounting.receipt import Written
from fleetprof_agent.collectors.oncpu.settings import OnCpuSettings
from fleetprof_agent.collectors.plan import PolicyReading
from fleetprof_agent.engine.intervals import Intervals
from fleetprof_agent.pipeline.parts import OpenParts
from fleetprof_agent.system.meter import Meter


class InstantWriter:
    """Stands in for the writer's thread, whose queue a history can declare full."""

    has_room = takes_empty_parts = True

    def __init__(self):
        self.parts = []

    def submit(self, part):
        self.parts.append(part)
        done = Future()
        done.set_result(Written(Quality()))
        return done


def policy_intervals(writer, meter=None, debt=None):
    meter = meter or Meter(lambda: (0, 0))
    return Intervals(PolicyAccounts("u", meter, debt), OpenParts("u", "p", writer), meter)


def on_cpu(rate_hz, ledgers, counts=None):
    """The settings and readings of a policy whose ticks were all delivered."""
    ticks = sum(each.ticks for each in ledgers.values())
    reading = PolicyReading(ledgers, interrupts=ticks, counts=counts or {})
    return {ProfileKind.ON_CPU: OnCpuSettings(rate_hz)}, {ProfileKind.ON_CPU: reading}
