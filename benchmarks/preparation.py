"""What building a table costs, against finding it on disk; and what reading a perf map costs."""

import mmap
import os
import queue
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.bench import Row
from fleetprof.errors import FleetprofError
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.perfmap.reader import PERF_MAP
from fleetprof_agent.symbols.loader import SYMBOLS
from fleetprof_agent.worker.disk import DiskCache
from fleetprof_agent.worker.jobs import Outcome
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import Callback, Search

MAP_ENTRIES = 100_000


def _row(label: str, ask: Callable[[Callback], bool]) -> Row:
    outcomes = queue.SimpleQueue[Outcome]()
    ask(outcomes.put)
    outcome = outcomes.get(timeout=80)
    if outcome.content is None:
        raise FleetprofError(f"could not {label}: {outcome.problem}")
    functions, size_kb = len(SymbolTable(outcome.content)), len(outcome.content) / 1e3
    figure = f"{outcome.cpu_ns / 1e6:.0f} ms, {functions:,} functions, {size_kb:,.0f} kB"
    return Row(label + (", from the disk cache" if outcome.was_cached else ""), figure)


def _node(scheduler: JobScheduler, path: str) -> Iterator[Row]:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_EXEC):
        image = read_process(os.getpid(), scheduler.binaries)
    assert image is not None
    binaries = {each.binary.path: each.binary for each in image.mappings}
    yield _row(
        "start the worker", lambda done: scheduler.request(binaries["[vdso]"], SYMBOLS, done)
    )
    for _ in range(2):
        yield _row(
            "read and demangle `node`",
            lambda done: scheduler.request(binaries[path], SYMBOLS, done),
        )


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        scheduler = JobScheduler(BinaryCache(), disk=DiskCache(Path(scratch, "cache")))
        try:
            if node := shutil.which("node"):
                yield from _node(scheduler, os.path.realpath(node))
            line = "{0:x} 100 JS:*handler{0} /app/routes/module{1}.js:{1}:17\n"
            lines = (line.format(number << 8, number % 977) for number in range(MAP_ENTRIES))
            Path(scratch, "map").write_text("".join(lines))
            folder = Descriptor(os.open(scratch, os.O_PATH))
            search = Search(folder, 0, (b"map",), arguments=(0, 0, 0, 0))
            yield _row("read a perf map", lambda done: scheduler.search(search, PERF_MAP, done))
        finally:
            scheduler.close()
