"""A sample of 100 frames of each language, beside one of 100 native frames.

One agent samples the programs in turns, since costs drift within seconds. All but one are
stopped at any time. Each ratio is the median over the rounds.
"""

import contextlib
import os
import signal
import statistics
import subprocess
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.bench import Row
from benchmarks.runtimes.chains import chain_command
from benchmarks.solo import Ground, SoloAgent
from benchmarks.truth import CPUS, spinners
from tools.shops import commands
from tools.shops.builds import USUAL

_FRAMES, _MOST, _ROUNDS = 100, 2.0, 5
_OUTSIDE_THE_RECURSION = 4
_SAMPLING = {"frequencyHz": 997, "kernelStacks": False}
_NATIVE = "native"


class _Sample(NamedTuple):
    bpf_us: float
    whole_us: float
    """With the interrupt, and the agent's work."""
    frames: float
    complete: float


def run(ground: Ground) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        pids = _start_stopped(ground, stack)
        agent = SoloAgent(ground, stack, "100%")
        for pid in pids.values():
            with _going(pid):
                agent.assign(sampling=_SAMPLING)
                agent.wait_until_prepared()
        rounds = [{name: _turn(agent, pid) for name, pid in pids.items()} for _ in range(_ROUNDS)]
    for name in pids:
        own = _Sample(*map(statistics.median, zip(*(each[name] for each in rounds), strict=True)))
        what = f"a sample of {_FRAMES} frames: {name}"
        figure = f"{own.bpf_us:.1f} µs in BPF, {own.whole_us:.1f} in all, {own.frames:.0f} frames"
        if name == _NATIVE:
            yield Row(what, figure)
            continue
        bpf = statistics.median(each[name].bpf_us / each[_NATIVE].bpf_us for each in rounds)
        whole = statistics.median(each[name].whole_us / each[_NATIVE].whole_us for each in rounds)
        # A walk that stops early is cheap, and must not pass for that.
        is_met = bpf <= _MOST and own.frames >= _FRAMES and own.complete >= 0.99
        figure += f": {bpf:.2f} times native in BPF, {whole:.2f} in all"
        yield Row(what, figure, f"all frames, in at most {_MOST:g} times the BPF time", is_met)


def _start_stopped(ground: Ground, stack: contextlib.ExitStack) -> dict[str, int]:
    depth = _FRAMES - _OUTSIDE_THE_RECURSION
    stack.enter_context(spinners(ground, "target", CPUS[-1:], depth - 4))
    pids = {_NATIVE: int(ground.pids("target")[0])}
    os.kill(pids[_NATIVE], signal.SIGSTOP)
    for build in USUAL:
        commands.write_cart(build, ground.folder)
        for shape, argv in (
            ("recursive", commands.cart_command(build, ground.folder, depth)),
            ("all distinct", chain_command(build, ground.folder, _FRAMES - 1)),
        ):
            running = stack.enter_context(ground.running(argv, "target", stdout=subprocess.PIPE))
            assert running.stdout and running.stdout.readline() == b"ready\n"
            running.send_signal(signal.SIGSTOP)
            pids[f"{build.language}, {shape}"] = running.pid
    return pids


@contextlib.contextmanager
def _going(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGCONT)
    yield
    os.kill(pid, signal.SIGSTOP)


def _turn(agent: SoloAgent, pid: int) -> _Sample:
    with _going(pid):
        agent.assign(sampling=_SAMPLING)
        while not (measured := agent.next_report().measurement).quality.samples:
            pass
    samples, cost = sum(cpu.recorded for cpu in measured.cpus), measured.cost
    return _Sample(
        cost.bpf_ns / samples / 1e3,
        (cost.bpf_ns + cost.interrupt_ns + cost.agent_work_ns) / samples / 1e3,
        measured.quality.frames / measured.quality.samples,
        1 - measured.incomplete / samples,
    )
