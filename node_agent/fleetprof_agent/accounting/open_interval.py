"""The account of a policy's interval while it is being sampled."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.account import Account
from fleetprof_agent.collectors.plan import PolicyReading, Settings
from fleetprof_agent.collectors.usage import Usage, add_ledgers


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
        self._throttled_ns: defaultdict[ProfileKind, Counter[int]] = defaultdict(Counter)
        self._estimated: defaultdict[ProfileKind, Counter[int]] = defaultdict(Counter)
        """By CPU: the missed events that it has been given already."""
        self._sampled_ns = 0

    def enter(
        self,
        period: SwapPeriod,
        settings: Mapping[ProfileKind, Settings],
        readings: Mapping[ProfileKind, PolicyReading],
    ) -> None:
        """Both are empty where the policy was not in the kernel."""
        account = Account(period.duration_ns, period.duration_ns * period.cpus, settings=settings)
        for kind, reading in readings.items():
            account.kinds[kind] = Usage(counted=sum(reading.counts.values())).plus(reading)
            account.stacks += reading.weight
            self._throttled_ns[kind].update(reading.throttled_ns)
        if readings:
            self._sampled_ns += period.duration_ns
            self._busy_ns.update(period.busy_ns)
            self._unchecked.add(account)
        else:
            self._unchecked = Account()
        self.account.add(account)

    def take_unchecked(self) -> Account:
        account, self._unchecked = self._unchecked, Account()
        return account

    def enter_missed(self, kind: ProfileKind) -> dict[int, Ledger]:
        """Adds the events that it is newly known to have missed, and returns those entries."""
        negated = {cpu: Ledger(-n, missed=-n) for cpu, n in self._estimated[kind].items()}
        delivered = add_ledgers(self.account.usage(kind).ledgers, negated)
        missed = self.account.settings[kind].estimate_missed(
            delivered, self._busy_ns, self._sampled_ns, self._throttled_ns[kind]
        )
        more = Counter({cpu: each.missed for cpu, each in missed.items()}) - self._estimated[kind]
        self._estimated[kind] += more
        entries = {cpu: Ledger(n, missed=n) for cpu, n in more.items()}
        self.account.add_usage(kind, Usage(entries))
        return entries
