"""What a span of time cost and counted, and the measurement that several of them make."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace

from fleetprof.api import agent_pb2
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.quality import Quality
from fleetprof_agent.system.meter import AgentTime

WINDOW_INTERVALS = 6
_OUTCOMES = [each.name for each in fields(Ledger)]


@dataclass(frozen=True)
class BlockAccount:
    """The off-CPU part of an account."""

    ledgers: Mapping[int, Ledger] = field(default_factory=dict)
    filter_ns: int = 0
    """The hook's time on every switch of the node; `sample_ns` is what thinning saves."""
    sample_ns: int = 0
    filter_on_targets_ns: int = 0
    target_cpu_ns: int = 0
    blocked_ns: int = 0
    """What the profile shows."""
    one_in: int = 0
    """The last in force; zero if it took no OffCPU."""

    @property
    def ledger(self) -> Ledger:
        return sum(self.ledgers.values(), Ledger())

    def plus(self, other: "BlockAccount") -> "BlockAccount":
        if not other.one_in:
            return self
        return BlockAccount(
            _joined(self.ledgers, other.ledgers),
            self.filter_ns + other.filter_ns,
            self.sample_ns + other.sample_ns,
            self.filter_on_targets_ns + other.filter_on_targets_ns,
            self.target_cpu_ns + other.target_cpu_ns,
            self.blocked_ns + other.blocked_ns,
            other.one_in,
        )


def _joined(first: Mapping[int, Ledger], second: Mapping[int, Ledger]) -> dict[int, Ledger]:
    return {**first, **{cpu: first.get(cpu, Ledger()) + each for cpu, each in second.items()}}


@dataclass
class Account:
    """Its ledgers and BPF times are those of the timer."""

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
    stacks: int = 0
    """How many the agent had to handle: the distinct ones of each read, or streamed samples."""
    peak_ratio: float = 0.0
    """For a window: how many times its mean tax one interval's can be, by their spread."""
    quality: Quality = field(default_factory=Quality)
    blocks: BlockAccount = BlockAccount()

    @property
    def rates(self) -> tuple[int, int]:
        return self.frequency_hz, self.blocks.one_in

    @property
    def on_cpu_work_ns(self) -> int:
        """The agent's work is timed by policy, so the kinds split it as they do the BPF time."""
        if not self.blocks.one_in:
            return self.agent.work_ns
        return self.agent.work_ns * self.sample_ns // (self.sample_ns + self.blocks.sample_ns or 1)

    def on_targets_ns(self, tick_cost_ns: int) -> int:
        return self.target_ticks * tick_cost_ns + self.filter_on_targets_ns + self.sample_ns

    def tax(self, tick_cost_ns: int) -> float:
        """Without preparation."""
        hook_ns = self.blocks.filter_ns + self.blocks.sample_ns
        kernel_ns = self.interrupts * tick_cost_ns + self.filter_ns + self.sample_ns + hook_ns
        return (kernel_ns + self.agent.work_ns + self.agent.fixed_ns) / (self.capacity_ns or 1)

    def on_one_cpu(self) -> "Account":
        """With one ledger for all CPUs."""
        blocks = replace(self.blocks, ledgers={0: self.blocks.ledger})
        return replace(self, ledgers={0: self.ledger}, blocks=blocks)

    @property
    def ledger(self) -> Ledger:
        return sum(self.ledgers.values(), Ledger())

    def add_ledgers(self, ledgers: Mapping[int, Ledger]) -> None:
        for cpu, ledger in ledgers.items():
            self.ledgers[cpu] = self.ledgers[cpu] + ledger if cpu in self.ledgers else ledger

    def add_to_kind(self, ledgers: Mapping[int, Ledger], are_blocks: bool) -> None:
        if are_blocks:
            self.blocks = replace(self.blocks, ledgers=_joined(self.blocks.ledgers, ledgers))
        else:
            self.add_ledgers(ledgers)

    def add(self, other: "Account") -> None:
        for name in _SUMMED:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.add_ledgers(other.ledgers)
        self.blocks = self.blocks.plus(other.blocks)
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


def peak_ratio(intervals: Iterable[Account]) -> float:
    """Each interval counts at what a tick cost in its own time, since that drifts."""
    taxes = [each.tax(0) + each.interrupt_ns / (each.capacity_ns or 1) for each in intervals]
    mean = statistics.fmean(taxes)
    deviation = math.dist(taxes, [mean] * len(taxes)) / math.sqrt(max(len(taxes) - 1, 1))
    return max(*taxes, mean + 2 * deviation) / mean if mean else 0.0


def measurement(account: Account, tick_cost_ns: int | None) -> agent_pb2.Measurement:
    """Without the cost of a tick, the tax is left out rather than understated."""
    blocks = account.blocks
    cost = agent_pb2.Cost(
        interrupt_ns=account.interrupts * (tick_cost_ns or 0),
        bpf_ns=account.filter_ns + account.sample_ns + blocks.filter_ns + blocks.sample_ns,
        agent_work_ns=account.agent.work_ns,
        agent_fixed_ns=account.agent.fixed_ns + account.agent.preparation_ns,
        preparation_ns=account.agent.preparation_ns,
        on_targets_ns=account.on_targets_ns(tick_cost_ns or 0)
        + blocks.filter_on_targets_ns
        + blocks.sample_ns,
    )
    return agent_pb2.Measurement(
        window_ns=account.duration_ns,
        capacity_ns=account.capacity_ns,
        cost=None if tick_cost_ns is None and account.interrupts else cost,
        cpus=[_message(*each) for each in sorted(_joined(account.ledgers, blocks.ledgers).items())],
        truncated=account.quality.truncated,
        incomplete=account.quality.incomplete,
        quality=account.quality.message() if account.quality.samples else None,
        frequency_hz=account.frequency_hz,
        target_cpu_ns=blocks.target_cpu_ns if blocks.one_in else account.target_cpu_ns,
        stacks=account.stacks,
        peak_ratio=account.peak_ratio,
        off_cpu=_off_cpu(blocks) if blocks.one_in else None,
    )


def _off_cpu(blocks: BlockAccount) -> agent_pb2.OffCpu:
    return agent_pb2.OffCpu(
        blocks=_message(0, blocks.ledger),
        one_in=blocks.one_in,
        blocked_ns=min(blocks.blocked_ns, (1 << 64) - 1),
        hook_ns=blocks.filter_ns,
        hook_on_targets_ns=blocks.filter_on_targets_ns,
        stacks_ns=blocks.sample_ns,
    )


def _message(cpu: int, ledger: Ledger) -> agent_pb2.CpuLedger:
    return agent_pb2.CpuLedger(cpu=cpu, **{name: getattr(ledger, name) for name in _OUTCOMES})
