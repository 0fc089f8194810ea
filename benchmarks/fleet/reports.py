"""What simulated agents report, with every field that a real one fills in.

Parts are serialised once and shared. Messages that follow each other on the wire are merged, so a
report is made by joining bytes, and costs its sender a few microseconds.
"""

import random
from collections.abc import Iterable
from functools import lru_cache

from fleetprof.api import agent_pb2
from fleetprof.api.protocol import State

CPUS = 16
LEVELS = 8
"""Nodes differ in how busy they are: the busiest has twice the ticks of the quietest."""
_VARIANTS = 8
_NOISE = 0.05
_WINDOW_NS = 60 * 10**9
_FREQUENCY_HZ = 19
_TICK_COST_NS = 9_000
_OVER_BUDGET = 200
"""How many times dearer a tick is on a node that is told to go over its budget."""

_HOST = agent_pb2.Host(
    kernel="6.1.0-40-cloud-amd64",
    architecture="x86_64",
    online_cpus=CPUS,
    features=["BPF", "BTF", "CgroupV2", "Pods", "Fetch"],
    tick_cost_ns=_TICK_COST_NS,
    map_bytes=40 << 20,
    max_tax=0.05,
)


def report(level: int, timers: int, parts: Iterable[bytes]) -> bytes:
    """An AgentMessage."""
    return _field(2, _head(level, random.randrange(_VARIANTS), timers) + b"".join(parts))


def part(uid: str, generation: int, level: int, age_s: float | None, over: bool = False) -> bytes:
    """One policy's part. Without an age, it has not been measured yet."""
    if age_s is None:
        return _part(uid, generation, None, 0, False, 0)
    return _part(uid, generation, level, random.randrange(_VARIANTS), over, round(age_s))


@lru_cache(maxsize=1 << 10)
def _head(level: int, variant: int, timers: int) -> bytes:
    total = _measurement(level, variant, over=False)
    total.ClearField("cpus")
    total.ClearField("quality")
    head = agent_pb2.Report(host=_HOST, total=total)
    head.host.timers = timers
    return head.SerializeToString()


@lru_cache(maxsize=1 << 16)
def _part(
    uid: str, generation: int, level: int | None, variant: int, over: bool, age_s: int
) -> bytes:
    policy = agent_pb2.PolicyReport(
        uid=uid,
        generation=generation,
        state=State.PROFILING,
        frequency_hz=_FREQUENCY_HZ,
        stack_depth=64,
        max_stacks=16384,
        targets=4,
    )
    if level is not None:
        policy.measurement.CopyFrom(_measurement(level, variant, over))
        policy.measurement.age_s += age_s
        if over:
            breach = policy.last_breach
            breach.reason, breach.budget, breach.generation = "CPUTax", "1%", generation
            breach.measurement.CopyFrom(policy.measurement)
    return _field(2, policy.SerializeToString())


@lru_cache(maxsize=2 * LEVELS * _VARIANTS)
def _shared_measurement(level: int, variant: int, over: bool) -> bytes:
    noise = random.Random(level * _VARIANTS + variant)
    busy = 0.4 * (1 + level / (LEVELS - 1)) * noise.uniform(1 - _NOISE, 1 + _NOISE)
    measured = agent_pb2.Measurement(
        age_s=0.05, window_ns=_WINDOW_NS, capacity_ns=CPUS * _WINDOW_NS, frequency_hz=_FREQUENCY_HZ
    )
    for cpu in range(CPUS):
        ticks = round(60 * _FREQUENCY_HZ * busy * noise.uniform(0.9, 1.1))
        measured.cpus.add(cpu=cpu, ticks=ticks, filtered=ticks - ticks // 20, recorded=ticks // 20)
    ticks = sum(cpu.ticks for cpu in measured.cpus)
    samples = sum(cpu.recorded for cpu in measured.cpus)
    cost = measured.cost
    cost.interrupt_ns = ticks * _TICK_COST_NS * (_OVER_BUDGET if over else 1)
    cost.bpf_ns = ticks * 400 + samples * 9_000
    cost.agent_work_ns, cost.agent_fixed_ns = samples * 14_000, 90_000_000
    cost.on_targets_ns = samples * (_TICK_COST_NS + 9_000)
    measured.target_cpu_ns = samples * 10**9 // _FREQUENCY_HZ
    measured.truncated = measured.incomplete = samples // 100
    quality = measured.quality
    quality.samples, quality.frames, quality.named_frames = samples, 24 * samples, 23 * samples
    quality.stops.add(cause="NoTable", samples=measured.incomplete)
    quality.culprits.add(
        binary="/usr/local/bin/server",
        reason="Stripped",
        samples=samples // 10,
        message="It has no symbols. Keep them, or serve its debug file from a debuginfod server.",
    )
    return measured.SerializeToString()


def _measurement(level: int, variant: int, over: bool) -> agent_pb2.Measurement:
    return agent_pb2.Measurement.FromString(_shared_measurement(level, variant, over))


def _field(number: int, body: bytes) -> bytes:
    """A length-delimited protobuf field."""
    head, size = bytearray([number << 3 | 2]), len(body)
    while size >= 0x80:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes(head) + bytes([size]) + body
