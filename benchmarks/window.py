"""What the agent's window costs: writing an interval, an hour's merges, and a query."""

import asyncio
import random
import resource
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from benchmarks.bench import Row
from fleetprof.api import agent_pb2
from fleetprof.errors import FleetprofError
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Frame, Interval, Pod, Stack
from fleetprof_agent.window.keeper import Keeper
from fleetprof_agent.window.queries import Queries
from fleetprof_agent.window.store import Window

_HOUR_S, _INTERVAL_S, _HZ, _DEPTH = 3600, 10, 19, 24
_HOURS = 2
_NODES = (("2 busy CPUs, 8 stacks", 2, 8), ("4 busy CPUs, 20,000 stacks", 4, 20_000))


def run() -> Iterator[Row]:
    for what, cpus, distinct in _NODES:
        with tempfile.TemporaryDirectory() as folder:
            for name, figure in asyncio.run(_measure(Path(folder), cpus, distinct)):
                yield Row(f"{what}: {name}", figure)


def _stacks(distinct: int, chance: random.Random) -> list[Stack]:
    """A call tree: each stack leaves an earlier one a few frames from its leaf."""
    frames = [
        Frame(f"service::module_{n % 97}::function_{n}", binary="/app/server", offset=64 * n)
        for n in range(distinct // 4 + _DEPTH)
    ]
    paths = [tuple(frames[:_DEPTH])]
    while len(paths) < distinct:
        own = chance.randint(1, 4)
        paths.append((*chance.sample(frames, own), *chance.choice(paths)[own:]))
    pods = [Pod("shop", f"web-{n}", "server", "web:1", "Deployment", "web", "a") for n in range(4)]
    return [Stack("server", 100 + n % 4, path, pods[n % 4]) for n, path in enumerate(paths)]


async def _measure(root: Path, cpus: int, distinct: int) -> list[tuple[str, str]]:
    chance = random.Random(1)
    stacks, samples = _stacks(distinct, chance), cpus * _HZ * _INTERVAL_S
    weights = [1 / rank for rank in range(1, distinct + 1)]
    window = Window(root / "profiles", "node", 128 << 20)
    keeper = Keeper(window, lambda *_: None)
    count = _HOURS * _HOUR_S // _INTERVAL_S
    start_ns, writing_ns = time.time_ns() - _HOURS * _HOUR_S * 10**9, 0
    for number in range(count):
        counts = Counter(chance.choices(stacks, weights, k=samples))
        at_ns, ledger = start_ns + number * _INTERVAL_S * 10**9, Ledger(samples, 0, samples)
        began_ns = time.thread_time_ns()
        window.add("p", Interval(at_ns, _INTERVAL_S * 10**9, _HZ, ledger, counts))
        writing_ns += time.thread_time_ns() - began_ns
    window.tidy()
    raw_bytes, began_ns = window.figures.used_bytes, time.process_time_ns()
    await keeper.look_after()
    merging_ns = keeper.merge_cpu_ns + time.process_time_ns() - began_ns
    merged_s = (_HOURS - 0.5) * _HOUR_S
    figures = [
        ("writing an interval", f"{writing_ns / count / 1e6:.2f} ms"),
        (f"merging {_HOURS} hours at once", f"{merging_ns / 1e6 / merged_s:.3f} millicores"),
        ("their disk", f"{raw_bytes / 1e6:.1f} MB, merged {window.figures.used_bytes / 1e6:.1f}"),
    ]
    for span, since_s in (("5 minutes", 300), (f"{_HOURS} hours", (_HOURS + 1) * _HOUR_S)):
        figures.append((f"a query of {span}", await _query(keeper, since_s)))
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
    return [*figures, ("the largest child so far", f"{peak_mb:.0f} MB")]


async def _query(keeper: Keeper, since_s: int) -> str:
    flushed: Future[None] = Future()
    flushed.set_result(None)
    queries, sent = Queries(keeper, lambda _: flushed, lambda *_: None), []

    async def send(_: bytes, end: agent_pb2.UploadEnd) -> None:
        sent.append(end)

    await queries.answer(agent_pb2.Fetch(policy="p", kind="OnCPU", from_age_s=since_s), send)
    if not sent[0].bytes:
        raise FleetprofError(f"the query found nothing: {sent[0]}")
    return f"{queries.cpu_ns / 1e9:.2f} CPU seconds, {sent[0].bytes / 1e3:,.0f} KB"
