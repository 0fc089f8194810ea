"""What the readers add to an agent, beside one that lacks them and samples the same processes."""

import contextlib
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.bench import Row, build_workload
from benchmarks.solo import Ground, SoloAgent
from tools import languages
from tools.shops.commands import compile_java

_PLAIN_AGENT = (sys.executable, str(Path(__file__).with_name("plain_agent.py")))
_HZ, _INTERVAL_S = 97, 5
_LAYERS, _WIDTH = 25, 200
_MOST_FOR_JVM_MB, _MOST_FOR_NONE_MB = 20, 1


class _Use(NamedTuple):
    resident_mb: float
    maps_mb: float
    millicores: float
    start_s: float
    """CPU time up to the steady state."""
    named: float


def without_runtimes(ground: Ground) -> Iterator[Row]:
    program = build_workload(Path("tests/workloads/shapes.c"), ground.folder)
    with ground.running([program, "many", 4], "target"):
        ours, plain = _side_by_side(ground, intervals=1)
    memory_mb, maps_mb = ours.resident_mb - plain.resident_mb, ours.maps_mb - plain.maps_mb
    yield Row(
        "a node with none of these runtimes",
        f"{memory_mb:+.1f} MB, {maps_mb:+.2f} MB of BPF maps; {_cpu(ours, plain)}",
        f"no maps, and under {_MOST_FOR_NONE_MB} MB",
        maps_mb <= 0 and memory_mb < _MOST_FOR_NONE_MB,
    )


def large_jvm(ground: Ground) -> Iterator[Row]:
    (source := ground.folder / "Large.java").write_text(_large_program())
    compile_java(source, ground.folder)
    argv = [languages.find_java(), "-cp", ground.folder, "Large"]
    with ground.running(argv, "target", stdout=subprocess.PIPE) as java:
        assert java.stdout and java.stdout.readline()
        ours, plain = _side_by_side(ground, intervals=3)
    more_mb = ours.resident_mb + ours.maps_mb - plain.resident_mb - plain.maps_mb
    what = f"a JVM with {_LAYERS * _WIDTH:,} hot methods, at {_HZ} Hz"
    yield Row(
        f"{what}: memory",
        f"{more_mb:+.1f} MB, of which BPF maps {ours.maps_mb - plain.maps_mb:+.1f}; "
        f"{ours.named:.1%} of all frames named",
        f"at most {_MOST_FOR_JVM_MB} MB more",
        more_mb <= _MOST_FOR_JVM_MB,
    )
    yield Row(f"{what}: the agent's CPU", _cpu(ours, plain))


def _resident_mb(pid: int) -> float:
    """Without the worker, which comes and goes."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split()[0]) * 1.024e-3


def _cpu(ours: _Use, plain: _Use) -> str:
    return (
        f"{ours.millicores:.1f} millicores against {plain.millicores:.1f}, "
        f"after {ours.start_s:.1f} CPU seconds against {plain.start_s:.1f}"
    )


def _side_by_side(ground: Ground, intervals: int) -> list[_Use]:
    """Each settles for so many intervals and one, and is then measured for as long."""
    window_s = (intervals + 1) * _INTERVAL_S
    with contextlib.ExitStack() as stack:
        agents = [SoloAgent(ground, stack, "100%")]
        agents.append(SoloAgent(ground, stack, "100%", command=_PLAIN_AGENT))
        for agent in agents:
            agent.assign(sampling={"frequencyHz": _HZ}, collection={"interval": f"{_INTERVAL_S}s"})
        time.sleep(window_s)
        starts_ns, sizes = [agent.cpu_ns for agent in agents], []
        for _ in range(window_s):
            time.sleep(1)
            sizes.append([_resident_mb(agent.pid) for agent in agents])
        spent_ns = [agent.cpu_ns - ns for agent, ns in zip(agents, starts_ns, strict=True)]
        uses = []
        for at, agent in enumerate(agents):
            agent.skip_reports()
            quality = agent.next_report().measurement.quality
            uses.append(
                _Use(
                    statistics.median(each[at] for each in sizes),
                    agent.map_bytes / 1e6,
                    spent_ns[at] / 1e6 / window_s,
                    starts_ns[at] / 1e9,
                    quality.named_frames / max(quality.frames, 1),
                )
            )
        return uses


def _large_program() -> str:
    """A class for each layer. Each method calls one of two in the next, so few stacks repeat."""
    choose = random.Random(1).randrange
    lines = []
    for layer in range(_LAYERS):
        lines.append(f"class OrderProcessingStage{layer} {{")
        for number in range(_WIDTH):
            following = f"OrderProcessingStage{layer + 1}.handleStep"
            calls = f"x < 0 ? {following}{number}(x) : {following}{choose(_WIDTH)}(x)"
            lines += [
                f"  static long handleStep{number}(long x) {{",
                "    for (int i = 0; i < 8; i++) x = x * 6364136223846793005L + 1;",
                f"    return 1 + ({calls if layer + 1 < _LAYERS else 'x'});",
                "  }",
            ]
        lines.append("}")
    first = (f"x = OrderProcessingStage0.handleStep{n}(x);" for n in range(_WIDTH))
    return "\n".join(lines) + (
        "\npublic class Large { public static void main(String[] arguments) {"
        f" for (long x = 1, round = 0; ; round++) {{ x = round(x);"
        ' if (round == 10000) System.out.println("ready"); } }'
        f" static long round(long x) {{ {' '.join(first)} return x; }} }}"
    )
