"""What the default depth costs stacks that have no need of it, beside a depth of 64."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import Row, build_workload
from benchmarks.sampler import bare_sampler, plan_for
from benchmarks.solo import Ground, SoloAgent
from fleetprof.api.policy import DEFAULT_STACK_DEPTH
from fleetprof.profiles.kinds import ProfileKind
from fleetprof_agent.collectors.oncpu.settings import OnCpuSettings
from fleetprof_agent.collectors.plan import Plan

_DEPTHS = (64, DEFAULT_STACK_DEPTH)
_HZ, _MOST = 997, 1.10
_TURNS, _SHORT_TURNS, _SHORT_TURN_S = 12, 80, 0.05
_SHAPE = ("many", 24)
"""Nearly every sample is a new stack, which is where a depth could cost most."""


def run() -> Iterator[Row]:
    with Ground() as ground:
        program = build_workload(Path("tests/workloads/shapes.c"), ground.folder)
        with ground.running([program, *_SHAPE], "target"):
            yield from (_bpf_time(ground, unwind) for unwind in ("Auto", "FramePointer"))
            yield _agent_time(ground)
            yield from _memory(ground)


def _in_turns(turns: int, measure: Callable[[int], float]) -> list[float]:
    """The median for each depth. Each comes first as often as the other."""
    figures: dict[int, list[float]] = {depth: [] for depth in _DEPTHS}
    for depth in (_DEPTHS + _DEPTHS[::-1]) * (turns // 2):
        figures[depth].append(measure(depth))
    return [statistics.median(each) for each in figures.values()]


def _bpf_time(ground: Ground, unwind: str) -> Row:
    """In short turns, since its cost drifts by more than the target within seconds."""
    with bare_sampler() as sampler:

        def sample_us(depth: int) -> float:
            plan = plan_for(ground, ProfileKind.ON_CPU, OnCpuSettings(_HZ), depth, unwind=unwind)
            sampler.swap(plan)
            time.sleep(_SHORT_TURN_S)
            reading = sampler.swap(plan).policies["bench"][ProfileKind.ON_CPU]
            return reading.sample_ns / max(sum(reading.counts.values()), 1) / 1e3

        _in_turns(_SHORT_TURNS // 4, sample_us)  # For the unwind tables.
        return _ratio(f"BPF time for a sample, {unwind}", _in_turns(_SHORT_TURNS, sample_us), "µs")


def _agent_time(ground: Ground) -> Row:
    with contextlib.ExitStack() as stack:
        agent = SoloAgent(ground, stack, "100%")

        def sample_us(depth: int) -> float:
            agent.assign(sampling={"frequencyHz": _HZ, "stackDepth": depth})
            measurement = [agent.next_report() for _ in range(3)][-1].measurement
            samples = sum(cpu.recorded for cpu in measurement.cpus)
            return float(measurement.cost.agent_work_ns / samples / 1e3)

        sample_us(_DEPTHS[0])
        agent.wait_until_prepared()
        return _ratio("the agent's time for a sample", _in_turns(_TURNS, sample_us), "µs")


def _memory(ground: Ground) -> Iterator[Row]:
    maps_kb, ring_bytes = [], []
    for depth in _DEPTHS:
        with bare_sampler() as sampler:
            sampler.swap(plan_for(ground, ProfileKind.ON_CPU, OnCpuSettings(_HZ), depth))
            time.sleep(2)
            maps_kb.append(sampler.map_bytes / 1024)
            (ring,) = sampler._buffers.rings
            sent_bytes = ring.positions()[1]
            ring_bytes.append(
                sent_bytes / len(sampler.swap(Plan()).policies["bench"][ProfileKind.ON_CPU].counts)
            )
    yield _ratio("map memory", maps_kb, "KB")
    yield _ratio("the ring's room for a new stack", ring_bytes, "bytes")


def _ratio(what: str, figures: list[float], unit: str) -> Row:
    shallow, default = figures
    return Row(
        f"{what}, at a depth of {_DEPTHS[1]} over {_DEPTHS[0]}",
        f"{default / shallow:.2f}: {default:.1f} {unit} against {shallow:.1f}",
        f"at most {_MOST:.2f}",
        default <= _MOST * shallow,
    )
