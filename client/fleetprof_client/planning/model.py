"""From a fleet, a policy and the costs to what the agent would report. Pure.

Kernel time follows ticks and samples. The agent's time and the profiles' size follow distinct
stacks instead: each sample is taken to be drawn evenly from `Fleet.stacks` of them.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fleetprof.api.policy import DEFAULT_STACK_DEPTH, MAX_FREQUENCY_HZ, PolicySpec
from fleetprof.verdict.fitting import coldness
from fleetprof.verdict.remedies import highest_rate_up_to
from fleetprof_client.planning.costs import Costs

Unwinder = Literal["FramePointer", "Dwarf"]
Export = Literal["pprof", "otlp"]

NODE_CEILING = 0.05
"""The default of the agent's --max-node-tax."""
MAX_POLICIES = 32
RESEND_S = 300.0
"""The agent forgets its stacks this often, and each is new again."""
FUNCTIONS = 2000
USUAL_FRAMES = 64
"""The default depth is room for the deepest stacks, and says nothing of the usual one."""
_ADDRESS_BYTES = 8


@dataclass(frozen=True)
class Fleet:
    nodes: int = 1
    cores: int = 16
    busy: float = 1.0
    target_share: float = 1.0
    """Of the busy time, for each policy that doesn't target everything."""
    stacks: float = 1000
    """Distinct stacks among a policy's targets on one host. May be infinite."""
    frames: int | None = None
    """How deep stacks are. None: as deep as each policy keeps, or else USUAL_FRAMES."""
    unwinder: Unwinder | None = None
    """None: as each policy asks."""
    export: Export = "pprof"


class Load(NamedTuple):
    """What one policy finds on one host."""

    hz: int
    frames: int
    share: float
    streams: bool
    interval_s: float
    lasts_s: float
    by_table: bool

    @classmethod
    def of(cls, spec: PolicySpec, fleet: Fleet) -> "Load":
        depth, lasts_s = spec.sampling.stack_depth, spec.duration_s or math.inf
        unless_told = USUAL_FRAMES if depth == DEFAULT_STACK_DEPTH else depth
        exclude = spec.target.exclude
        everything = spec.target.all and not (exclude.cgroups or exclude.namespaces)
        return cls(
            spec.sampling.frequency_hz,
            min(depth, fleet.frames or unless_told),
            1.0 if everything else fleet.target_share,
            spec.collection.mode == "Stream",
            min(spec.collection.interval_s, lasts_s),
            lasts_s,
            (fleet.unwinder or spec.sampling.unwind) != "FramePointer",
        )


class Tax(NamedTuple):
    """Shares of one host's CPU capacity."""

    interrupt: float
    bpf: float
    agent: float
    fixed: float

    @property
    def total(self) -> float:
        return sum(self)


class Traffic(NamedTuple):
    """Each second, on one host."""

    samples: float
    raw_bytes: float
    compressed_bytes: float


def distinct(draws: float, population: float) -> float:
    """How many different things so many even draws are expected to find."""
    if math.isinf(population):
        return draws
    return population * -math.expm1(-draws / population)


def samples_per_s(load: Load, fleet: Fleet) -> float:
    return load.hz * fleet.cores * fleet.busy * load.share


def stacks_per_interval(load: Load, fleet: Fleet) -> float:
    return distinct(samples_per_s(load, fleet) * load.interval_s, fleet.stacks)


def traffic(loads: Sequence[Load], fleet: Fleet, costs: Costs) -> Traffic:
    samples = raw = compressed = 0.0
    otlp = fleet.export == "otlp"
    for load in loads:
        rate = samples_per_s(load, fleet)
        samples += rate
        raw += rate * load.frames * _ADDRESS_BYTES
        size = _file_per_s(load, fleet, costs.stack_bytes, costs.frame_bytes, costs.function_bytes)
        compressed += size * (costs.otlp_size_ratio if otlp else 1)
        if load.streams:
            compressed += rate * (costs.otlp_timestamp_bytes if otlp else costs.timestamp_bytes)
    return Traffic(samples, raw, compressed)


def tax(loads: Sequence[Load], fleet: Fleet, costs: Costs) -> Tax:
    """What these policies cause together, with shared timers counted once."""
    by_rate = defaultdict[int, list[Load]](list)
    for load in loads:
        by_rate[load.hz].append(load)
    interrupt_ns = bpf_ns = 0.0
    for hz, sharing in by_rate.items():
        ticks = hz * fleet.cores * fleet.busy
        interrupt_ns += ticks * costs.tick_ns
        bpf_ns += ticks * _bpf_ns_per_tick(sharing, costs)
    agent_ns = sum(_agent_ns_per_s(load, fleet, costs) for load in loads)
    fixed_ns = costs.interval_ns / min(load.interval_s for load in loads)
    fixed_ns += costs.start_ns / min(load.lasts_s for load in loads)
    return Tax(*(ns / (fleet.cores * 1e9) for ns in (interrupt_ns, bpf_ns, agent_ns, fixed_ns)))


def node_tax(loads: Sequence[Load], fleet: Fleet, costs: Costs) -> Tax:
    """With the agent's overhead, which no policy is charged."""
    caused = tax(loads, fleet, costs)
    return caused._replace(fixed=caused.fixed + costs.idle_ns_per_s / (fleet.cores * 1e9))


def slowdown(load: Load, costs: Costs) -> float:
    """The kernel's time on the targets' threads, over their own CPU time."""
    on_target = load._replace(share=1.0)
    return load.hz * (costs.tick_ns + _bpf_ns_per_tick([on_target], costs)) / 1e9


def worst_tax(load: Load, fleet: Fleet, costs: Costs) -> float:
    """Were every sample a stack never seen before."""
    return tax([load], replace(fleet, stacks=math.inf), costs).total


def highest_prime(fits: Callable[[int], bool]) -> int | None:
    """`fits` holds up to some rate, and not above it."""
    rates = range(1, MAX_FREQUENCY_HZ + 1)
    highest = bisect.bisect_left(rates, True, key=lambda hz: not fits(hz))
    return highest_rate_up_to(highest) if highest >= 2 else None


def _bpf_ns_per_tick(sharing: Sequence[Load], costs: Costs) -> float:
    """A stack is walked once each way for a timer's policies, whose targets overlap least."""
    spent_ns, unwalked = costs.filter_ns, {False: 1.0, True: 1.0}
    for load in sorted(sharing, key=lambda load: -load.frames):
        walked = min(load.share, unwalked[load.by_table])
        unwalked[load.by_table] -= walked
        spent_ns += walked * load.frames * (costs.frame_ns + load.by_table * costs.table_frame_ns)
        spent_ns += load.share * (costs.sample_ns + load.streams * costs.stream_bpf_ns)
    return spent_ns * (1 + (costs.cold_factor - 1) * coldness(sharing[0].hz))


def _agent_ns_per_s(load: Load, fleet: Fleet, costs: Costs) -> float:
    rate = samples_per_s(load, fleet)
    resend_s = min(RESEND_S, load.lasts_s)
    new = distinct(rate * resend_s, fleet.stacks) / resend_s
    known = max(stacks_per_interval(load, fleet) / load.interval_s - new, 0)
    return (
        new * (costs.new_stack_ns + load.frames * costs.new_frame_ns)
        + known * load.frames * costs.known_frame_ns
        + rate * load.streams * (costs.stream_agent_ns + costs.write_timestamp_ns)
        + _file_per_s(
            load, fleet, costs.write_stack_ns, costs.write_frame_ns, costs.write_function_ns
        )
    )


def _file_per_s(load: Load, fleet: Fleet, stack: float, frame: float, function: float) -> float:
    """The size of the files, or the time to write them, given that of each thing in one."""
    stacks = stacks_per_interval(load, fleet)
    functions = distinct(stacks * load.frames, FUNCTIONS)
    return (stacks * (stack + load.frames * frame) + functions * function) / load.interval_s
