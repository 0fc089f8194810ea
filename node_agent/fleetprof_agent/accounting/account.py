"""What a stretch of time cost and counted, and the measurement that several of them make."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace

from fleetprof.api import agent_pb2
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.meter import AgentTime
from fleetprof_agent.export.quality import Quality

WINDOW_INTERVALS = 6
_OUTCOMES = [each.name for each in fields(Ledger)]


@dataclass
class Account:
    duration_ns: int = 0
    capacity_ns: int = 0
    ledgers: dict[int, Ledger] = field(default_factory=dict)
    """By CPU."""
    interrupts: int = 0
    """The ticks that were delivered: those that were missed cost nothing."""
    interrupt_ns: int = 0
    """Those, at what a tick cost when each interval was settled. For counters, which can't fall."""
    filter_ns: int = 0
    """BPF time up to the filter's verdict; `sample_ns` is the rest."""
    sample_ns: int = 0
    agent: AgentTime = field(default_factory=AgentTime)
    frequency_hz: int = 0
    """The last rate that it sampled at; zero if it had no timer."""
    target_ticks: int = 0
    target_cpu_ns: int = 0
    filter_on_targets_ns: int = 0
    quality: Quality = field(default_factory=Quality)

    def on_targets_ns(self, tick_cost_ns: int) -> int:
        return self.target_ticks * tick_cost_ns + self.filter_on_targets_ns + self.sample_ns

    def on_one_cpu(self) -> "Account":
        """With one ledger for all CPUs."""
        return replace(self, ledgers={0: self.ledger})

    @property
    def ledger(self) -> Ledger:
        return sum(self.ledgers.values(), Ledger())

    def add_ledgers(self, ledgers: Mapping[int, Ledger]) -> None:
        for cpu, ledger in ledgers.items():
            self.ledgers[cpu] = self.ledgers[cpu] + ledger if cpu in self.ledgers else ledger

    def add(self, other: "Account") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.add_ledgers(other.ledgers)
        self.agent = self.agent.plus(other.agent)
        self.quality = self.quality.plus(other.quality)
        self.frequency_hz = other.frequency_hz or self.frequency_hz


_SUMMED = [
    each.name for each in fields(Account) if each.type is int and each.name != "frequency_hz"
]


def total(accounts: Iterable[Account]) -> Account:
    result = Account()
    for account in accounts:
        result.add(account)
    return result


def measurement(account: Account, tick_cost_ns: int | None) -> agent_pb2.Measurement:
    """Without the cost of a tick, the tax is left out rather than understated."""
    cost = agent_pb2.Cost(
        interrupt_ns=account.interrupts * (tick_cost_ns or 0),
        bpf_ns=account.filter_ns + account.sample_ns,
        agent_work_ns=account.agent.work_ns,
        agent_fixed_ns=account.agent.fixed_ns,
        preparation_ns=account.agent.preparation_ns,
        on_targets_ns=account.on_targets_ns(tick_cost_ns or 0),
    )
    return agent_pb2.Measurement(
        window_ns=account.duration_ns,
        capacity_ns=account.capacity_ns,
        cost=None if tick_cost_ns is None and account.interrupts else cost,
        cpus=[
            agent_pb2.CpuLedger(cpu=cpu, **{name: getattr(ledger, name) for name in _OUTCOMES})
            for cpu, ledger in sorted(account.ledgers.items())
        ],
        truncated=account.quality.truncated,
        incomplete=account.quality.incomplete,
        quality=account.quality.message() if account.quality.samples else None,
        frequency_hz=account.frequency_hz,
        target_cpu_ns=account.target_cpu_ns,
    )
