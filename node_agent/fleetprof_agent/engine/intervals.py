"""Takes each reading of a policy both ways: into its accounts, and into its profile.

Neither knows the other. What the profile's parts come to in the writer is given to the accounts
from here, and the tax that a profile states is given to it from here.
"""

from collections.abc import Mapping

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval
from fleetprof_agent.accounting.open_interval import SwapPeriod
from fleetprof_agent.accounting.policy import PolicyAccounts
from fleetprof_agent.collectors.plan import PolicyReading, Settings
from fleetprof_agent.pipeline.parts import OpenParts
from fleetprof_agent.system.meter import Meter


class Intervals:
    def __init__(self, accounts: PolicyAccounts, parts: OpenParts, meter: Meter) -> None:
        self.accounts, self._parts, self._meter = accounts, parts, meter
        self._node_tax: float | None = None

    def enter(
        self,
        period: SwapPeriod,
        settings: Mapping[ProfileKind, Settings],
        readings: Mapping[ProfileKind, PolicyReading],
    ) -> None:
        """Both are empty where the policy was not in the kernel."""
        self._node_tax = period.node_tax
        if not readings or self._parts.is_large:
            self.write()
        self.accounts.open.enter(period, settings, readings)
        for kind, reading in readings.items():
            with self._meter.working_for([self.accounts.uid]):
                span = Interval(period.wall_start_ns, period.duration_ns, 0, Ledger(), kind=kind)
                for name in kind.type.rate_fields:
                    setattr(span, name, getattr(settings[kind], name))
                self._parts.add(span, reading)

    def write(self) -> None:
        """Sends what has been counted to the writer, and leaves the interval open."""
        for receipt in self._parts.submit(self.accounts.cpu_tax, self._node_tax):
            self.accounts.enter_receipt(receipt)

    def flush(self) -> None:
        """As `write`, with the events that the interval is known to have missed so far."""
        for kind, part in self._parts.by_kind.items():
            part.add_ledgers(self.accounts.open.enter_missed(kind))
        self.write()

    def close(self, now_s: float, whole: bool) -> None:
        self.flush()
        self.accounts.close_interval(now_s, whole)
