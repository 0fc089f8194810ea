"""The account of a policy's interval while it is being sampled."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.account import Account, BlockAccount, total
from fleetprof_agent.accounting.missed import estimate_missed
from fleetprof_agent.collectors.oncpu.timers import period_ns
from fleetprof_agent.collectors.plan import BlockSettings, PolicyReading


@dataclass(frozen=True)
class SwapPeriod:
    """The time between two swaps."""

    wall_start_ns: int
    duration_ns: int
    cpus: int
    busy_ns: Mapping[int, int]
    node_tax: float | None = None
    """Of the minute up to its end."""


class OpenInterval:
    def __init__(self) -> None:
        self.account, self._unchecked = Account(), Account()
        self._busy_ns: Counter[int] = Counter()
        self._throttled_ns: Counter[int] = Counter()
        self._estimated: Counter[int] = Counter()
        """By CPU: the missed ticks that it has been given already."""
        self._sampled_ns = 0

    def enter(
        self,
        period: SwapPeriod,
        reading: PolicyReading | None,
        frequency_hz: int,
        blocks: BlockSettings | None = None,
    ) -> None:
        """`reading` is None where the policy was not in the kernel."""
        account = Account(period.duration_ns, period.duration_ns * period.cpus)
        if reading is None:
            self._unchecked = Account()
        else:
            if blocks and reading.off_cpu:
                account.blocks = _block_account(reading.off_cpu, blocks)
            if frequency_hz:
                self._enter_ticks(account, period, reading, frequency_hz)
            account.stacks = sum(each.weight for each in reading.of_each_kind)
            self._unchecked.add(account)
        self.account.add(account)

    def take_unchecked(self) -> Account:
        account, self._unchecked = self._unchecked, Account()
        return account

    def enter_missed(self) -> dict[int, Ledger]:
        """Adds the ticks that it is newly known to have missed, and returns those entries."""
        negated = {cpu: Ledger(-n, missed=-n) for cpu, n in self._estimated.items()}
        delivered = total([self.account, Account(ledgers=negated)]).ledgers
        rate = (self._sampled_ns, self.account.frequency_hz)
        missed = estimate_missed(delivered, self._busy_ns, *rate, self._throttled_ns)
        more = Counter({cpu: each.missed for cpu, each in missed.items()}) - self._estimated
        self._estimated += more
        entries = {cpu: Ledger(n, missed=n) for cpu, n in more.items()}
        self.account.add_ledgers(entries)
        return entries

    def _enter_ticks(
        self, account: Account, period: SwapPeriod, reading: PolicyReading, frequency_hz: int
    ) -> None:
        account.add_ledgers(reading.ledgers)
        ledger = account.ledger
        account.frequency_hz = frequency_hz
        account.interrupts = ledger.ticks
        account.filter_ns, account.sample_ns = reading.filter_ns, reading.sample_ns
        account.filter_on_targets_ns = reading.filter_on_targets_ns
        account.target_ticks = ledger.ticks - ledger.filtered
        account.target_cpu_ns = account.target_ticks * period_ns(frequency_hz)
        self._sampled_ns += period.duration_ns
        self._busy_ns.update(period.busy_ns)
        self._throttled_ns.update(reading.throttled_ns)


def _block_account(reading: PolicyReading, settings: BlockSettings) -> BlockAccount:
    return BlockAccount(
        reading.ledgers,
        reading.filter_ns,
        reading.sample_ns,
        reading.filter_on_targets_ns,
        reading.ran_ns,
        sum(reading.counts.values()),
        settings.one_in,
    )
