"""Takes each reading of a policy both ways: into its accounts, and into its profile.

Neither knows the other. What the profile's parts come to in the writer is given to the accounts
from here, and the tax that a profile states is given to it from here.
"""

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval
from fleetprof_agent.accounting.open_interval import SwapPeriod
from fleetprof_agent.accounting.policy import PolicyAccounts
from fleetprof_agent.collectors.plan import BlockSettings, PolicyReading
from fleetprof_agent.pipeline.parts import OpenParts
from fleetprof_agent.system.meter import Meter


class Intervals:
    def __init__(self, accounts: PolicyAccounts, parts: OpenParts, meter: Meter) -> None:
        self.accounts, self._parts, self._meter = accounts, parts, meter
        self._node_tax: float | None = None

    def enter(
        self,
        period: SwapPeriod,
        reading: PolicyReading | None,
        frequency_hz: int,
        blocks: BlockSettings | None = None,
    ) -> None:
        """`reading` is None where the policy was not in the kernel."""
        self._node_tax = period.node_tax
        if reading is None or self._parts.is_large:
            self.write()
        self.accounts.open.enter(period, reading, frequency_hz, blocks)
        if reading is None:
            return
        when = period.wall_start_ns, period.duration_ns
        with self._meter.working_for([self.accounts.uid]):
            if frequency_hz:
                self._parts.add(Interval(*when, frequency_hz, Ledger()), reading)
            if blocks and reading.off_cpu:
                span = Interval(*when, 0, Ledger(), kind=ProfileKind.OFF_CPU)
                span.min_block_ns, span.one_in = blocks.min_block_ns, blocks.one_in
                self._parts.add(span, reading.off_cpu)

    def write(self) -> None:
        """Sends what has been counted to the writer, and leaves the interval open."""
        for receipt in self._parts.submit(self.accounts.cpu_tax, self._node_tax):
            self.accounts.enter_receipt(receipt)

    def flush(self) -> None:
        """As `write`, with the ticks that the interval is known to have missed so far."""
        if part := self._parts.by_kind.get(ProfileKind.ON_CPU):
            part.add_ledgers(self.accounts.open.enter_missed())
        self.write()

    def close(self, now_s: float, whole: bool) -> None:
        self.flush()
        self.accounts.close_interval(now_s, whole)
