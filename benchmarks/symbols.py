"""What naming and writing stacks costs in CPU time."""

import mmap
import os
import random
import shutil
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator

from benchmarks.bench import Row
from fleetprof.profiles.labels import process_labels
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval, Profile, Stack
from fleetprof.profiles.pprof import encode
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import read_process
from fleetprof_agent.symbols.symbolizer import Symbolizer
from fleetprof_agent.worker.scheduler import JobScheduler
from tools.waiting import wait_for

STACKS, DEPTH, ADDRESSES = 190, 24, 500


def _median_ms(work: Callable[[], object]) -> float:
    times_ns = []
    for _ in range(21):
        started_ns = time.thread_time_ns()
        work()
        times_ns.append(time.thread_time_ns() - started_ns)
    return statistics.median(times_ns) / 1e6


def _map_as_code(path: str) -> mmap.mmap:
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)


def run() -> Iterator[Row]:
    # Node.js, where it is installed, stands for a binary with very many symbols.
    paths = list(filter(None, [shutil.which("node")]))
    mapped = [_map_as_code(path) for path in paths]
    binaries = BinaryCache()
    symbolizer = Symbolizer(JobScheduler(binaries))
    image = read_process(os.getpid(), binaries)
    assert image is not None
    mappings = {os.path.basename(mapping.binary.path): mapping for mapping in image.mappings}

    def build(label: str, kernel: list[int], user: list[int]) -> Row:
        before_ns, before_bytes = symbolizer.scheduler.worker_cpu_ns, binaries.table_bytes
        wait_for(symbolizer.prepare([(image, kernel, user)]).advance, 300)
        spent_ms = (symbolizer.scheduler.worker_cpu_ns - before_ns) / 1e6
        size_kb = (binaries.table_bytes - before_bytes) / 1e3
        return Row(label, f"{spent_ms:.0f} ms, {size_kb:,.0f} kB")

    yield build("start the worker, and read the vDSO", [], [mappings["[vdso]"].start])
    yield build("read kallsyms", [1], [])
    for name in ("libc.so.6", *(os.path.basename(os.path.realpath(path)) for path in paths)):
        yield build(f"read `{name}`", [], [mappings[name].start])
    spent_ms = _median_ms(lambda: read_process(os.getpid(), binaries))
    yield Row(f"list and hold {len(image.mappings)} mappings", f"{spent_ms:.1f} ms")

    generator, libc = random.Random(1), mappings["libc.so.6"]
    addresses = generator.sample(range(libc.start + 1, libc.end), ADDRESSES)
    stacks = [generator.choices(addresses, k=DEPTH) for _ in range(STACKS)]

    def name_all() -> Counter[Stack]:
        wait_for(symbolizer.prepare((image, (), stack) for stack in stacks).advance, 300)
        return Counter(
            Stack(symbolizer.name(image, (), s, False, True), process_labels("a", 1))
            for s in stacks
        )

    label = f"{STACKS} distinct stacks of {DEPTH} frames, among {ADDRESSES} addresses"
    yield Row(f"name {label}", f"{_median_ms(name_all):.1f} ms")
    profile = Profile("a", "a", [Interval(0, 1, 19, Ledger(STACKS, 0, STACKS), name_all())])
    spent_ms = _median_ms(lambda: encode(profile))
    yield Row("encode them", f"{spent_ms:.1f} ms, {len(encode(profile)) / 1e3:.0f} kB")
    symbolizer.close()
    for mapping in mapped:
        mapping.close()
