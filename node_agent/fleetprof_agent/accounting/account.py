"""What a span of time cost and counted, and the measurement that several of them make.

    tax = (interrupts + BPF time + the agent's time) / (time x online CPUs)

Interrupts are usually the largest part, and no kernel counter shows them: they are the ticks times
a calibrated cost. The programs time themselves, since the kernel's BPF statistics would slow every
program on the node. The tax cannot see caches that refill after a tick, the waking of an idle CPU,
or kernel work that runs later for the agent, such as writing its files back to disk.
"""

import functools
import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace

from fleetprof.api import agent_pb2
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof_agent.accounting.quality import Quality
from fleetprof_agent.collectors.plan import Settings
from fleetprof_agent.collectors.usage import Usage, add_ledgers
from fleetprof_agent.system.meter import AgentTime

WINDOW_INTERVALS = 6
_OUTCOMES = [each.name for each in fields(Ledger)]
_UNUSED = Usage()


@dataclass
class Account:
    duration_ns: int = 0
    capacity_ns: int = 0
    kinds: dict[ProfileKind, Usage] = field(default_factory=dict)
    settings: Mapping[ProfileKind, Settings] = field(default_factory=dict)
    """The last in force for each kind. None in the node's accounts."""
    interrupt_ns: int = 0
    """At what a tick cost when each interval was settled. For counters, which can't fall."""
    agent: AgentTime = field(default_factory=AgentTime)
    stacks: int = 0
    """How many the agent had to handle: the distinct ones of each read, or streamed samples."""
    peak_ratio: float = 0.0
    """For a window: how many times its mean tax one interval's can be, by their spread."""
    quality: Quality = field(default_factory=Quality)

    def usage(self, kind: ProfileKind) -> Usage:
        return self.kinds.get(kind, _UNUSED)

    @property
    def rates_hz(self) -> dict[ProfileKind, float]:
        return {kind: settings.rate_hz for kind, settings in self.settings.items()}

    @property
    def interrupts(self) -> int:
        return sum(usage.interrupts for usage in self.kinds.values())

    @property
    def bpf_ns(self) -> int:
        return sum(usage.bpf_ns for usage in self.kinds.values())

    @property
    def ledgers(self) -> dict[int, Ledger]:
        """By CPU, of all kinds together."""
        return functools.reduce(add_ledgers, (each.ledgers for each in self.kinds.values()), {})

    @property
    def ledger(self) -> Ledger:
        return sum((usage.ledger for usage in self.kinds.values()), Ledger())

    def work_ns(self, kind: ProfileKind) -> int:
        """The agent's work is timed by policy, so its kinds split it as they do the BPF time."""
        if sample_ns := sum(usage.sample_ns for usage in self.kinds.values()):
            return self.agent.work_ns * self.usage(kind).sample_ns // sample_ns
        return self.agent.work_ns // len(self.kinds)

    def tax(self, tick_cost_ns: int) -> float:
        """Without preparation."""
        kernel_ns = self.interrupts * tick_cost_ns + self.bpf_ns
        return (kernel_ns + self.agent.work_ns + self.agent.fixed_ns) / (self.capacity_ns or 1)

    def on_one_cpu(self) -> "Account":
        """With one ledger for all CPUs."""
        kinds = {kind: replace(each, ledgers={0: each.ledger}) for kind, each in self.kinds.items()}
        return replace(self, kinds=kinds)

    def add_usage(self, kind: ProfileKind, usage: Usage) -> None:
        self.kinds[kind] = self.usage(kind).plus(usage)

    def add(self, other: "Account") -> None:
        self.duration_ns += other.duration_ns
        self.capacity_ns += other.capacity_ns
        self.interrupt_ns += other.interrupt_ns
        self.stacks += other.stacks
        for kind, usage in other.kinds.items():
            self.add_usage(kind, usage)
        self.settings = {**self.settings, **other.settings}
        self.agent = self.agent.plus(other.agent)
        self.quality = self.quality.plus(other.quality)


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
    tick_ns = tick_cost_ns or 0
    cost = agent_pb2.Cost(
        interrupt_ns=account.interrupts * tick_ns,
        bpf_ns=account.bpf_ns,
        agent_work_ns=account.agent.work_ns,
        agent_fixed_ns=account.agent.fixed_ns + account.agent.preparation_ns,
        preparation_ns=account.agent.preparation_ns,
        on_targets_ns=sum(usage.on_targets_ns(tick_ns) for usage in account.kinds.values()),
    )
    result = agent_pb2.Measurement(
        window_ns=account.duration_ns,
        capacity_ns=account.capacity_ns,
        cost=None if tick_cost_ns is None and account.interrupts else cost,
        cpus=[_message(*each) for each in sorted(account.ledgers.items())],
        truncated=account.quality.truncated,
        incomplete=account.quality.incomplete,
        quality=account.quality.message() if account.quality.samples else None,
        stacks=account.stacks,
        peak_ratio=account.peak_ratio,
    )
    for kind in filter(account.settings.__contains__, ProfileKind):
        account.settings[kind].measure(account.usage(kind), result)
    return result


def _message(cpu: int, ledger: Ledger) -> agent_pb2.CpuLedger:
    return agent_pb2.CpuLedger(cpu=cpu, **{name: getattr(ledger, name) for name in _OUTCOMES})
