"""What the agent's store costs: writing an interval, merges, queries, and a day's disk.

A day is too long to sample. So one hour is written and merged, and its files of each level are then
linked under the names that a store has for the rest of the day, just before a round of merges.
"""

import asyncio
import gc
import io
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import cycle, groupby
from pathlib import Path

from benchmarks.bench import Row
from benchmarks.varied_stacks import Node
from fleetprof.api import agent_pb2
from fleetprof.api.protocol import MAX_FETCH_S, MAX_UPLOAD_BYTES
from fleetprof.coverage.stored import Stored
from fleetprof.errors import FleetprofError
from fleetprof.profiles import pprof
from fleetprof.profiles.kinds import ProfileKind
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import Interval, Profile
from fleetprof.profiles.packed.writer import encode
from fleetprof_agent.store.child import MERGE, in_child
from fleetprof_agent.store.folders import Source
from fleetprof_agent.store.jobs import MergeJob
from fleetprof_agent.store.profile_store import ProfileStore
from fleetprof_agent.store.queries import Queries
from fleetprof_cli.options.profile_disk import default_bytes

_HZ, _INTERVAL_S, _HOUR_S, _DAY_S = 19, 10, 3600, 86_400
_LENGTHS_S = (_INTERVAL_S, 300, _HOUR_S)
_OLDEST_S = (90 * 60, 5 * _HOUR_S, _DAY_S)
"""By level, with hourly merges. A large node's come sooner, so it needs less."""
_DISK_BYTES = 100 << 30
_CORES = (4, 64)


def run() -> Iterator[Row]:
    for cores in _CORES:
        with tempfile.TemporaryDirectory() as folder:
            for row in asyncio.run(_measure(Path(folder), cores)):
                yield row._replace(what=f"{cores} busy cores: {row.what}")


async def _measure(root: Path, cores: int) -> list[Row]:
    node, hour = Node(cores), root / "hour"
    hour.mkdir()
    gc.freeze()  # Or collections would be charged for the made-up programs.
    rows, files = _write_an_hour(hour, node, cores * _HZ * _INTERVAL_S)
    levels, costs_ns = [files], list[int]()
    for level in (1, 2):
        levels.append(await _merged(hour, levels[-1], level, costs_ns))
    rows.append(Row("merging", f"{sum(costs_ns) / 1e6 / _HOUR_S:.1f} millicores"))
    for level, own in enumerate(levels):
        size = sum(os.path.getsize(each.path) for each in own)
        rows.append(
            Row(f"an hour at level {level}", f"{size / (cores * _HZ * _HOUR_S):.1f} B a sample")
        )

    _link_a_day(root / "profiles" / "p", levels)
    allowed = default_bytes(cores, _DISK_BYTES)
    store = ProfileStore(root / "profiles", "node", allowed)
    used, _, oldest_s = store.usage
    held = f"{oldest_s / _HOUR_S:.1f} hours in {used >> 20} MiB"
    rows.append(Row("the disk", held, f"a day in {allowed >> 20} MiB", oldest_s >= _DAY_S))
    for what, since_s, pod in (
        ("5 minutes", 300, ""),
        ("a day", _DAY_S, ""),
        ("a day of the least busy pod", _DAY_S, node.pods[-1].name),
    ):
        rows.append(await _query(store, f"a query of {what}", since_s, pod))
    return rows


def _write_an_hour(folder: Path, node: Node, samples: int) -> tuple[list[Row], list[Source]]:
    files, distinct, frames = [], 0, 0
    spent_ns, sizes = {encode: 0, pprof.encode: 0}, {encode: 0, pprof.encode: 0}
    compared = range(0, _HOUR_S // _INTERVAL_S, 30)
    for number in range(_HOUR_S // _INTERVAL_S):
        start_ns, length_ns = number * _INTERVAL_S * 10**9, _INTERVAL_S * 10**9
        counts = node.sample(samples)
        profile = Profile(
            "p", "node", [Interval(start_ns, length_ns, _HZ, Ledger(samples, 0, samples), counts)]
        )
        distinct += len(counts)
        frames += sum(len(stack.frames) for stack in counts)
        for encoder in (pprof.encode, encode) if number in compared else (encode,):
            began_ns = time.thread_time_ns()
            content = encoder(profile)
            if number in compared:
                spent_ns[encoder] += time.thread_time_ns() - began_ns
                sizes[encoder] += len(content)
        stored = Stored(ProfileKind.ON_CPU, start_ns, start_ns + length_ns, number, number)
        files.append(_saved(folder, stored, content))
    ratio = spent_ns[encode] / spent_ns[pprof.encode]
    shape = f"{distinct / len(files) / samples:.0%} distinct, of {frames / distinct:.0f} frames"
    writing = f"{spent_ns[encode] / len(compared) / 1e6:.0f} ms, {ratio:.2f}x pprof's"
    return [
        Row("an interval's stacks", shape),
        Row("writing an interval", writing),
        Row("its size", f"{sizes[encode] / sizes[pprof.encode]:.2f}x pprof's"),
    ], files


async def _merged(
    folder: Path, files: list[Source], level: int, costs_ns: list[int]
) -> list[Source]:
    blocks = groupby(files, lambda each: each.stored.start_ns // (_LENGTHS_S[level] * 10**9))
    jobs, merged = [MergeJob("p", level, list(own), "node", 0) for _, own in blocks], []
    async with in_child(MERGE, jobs, costs_ns.append) as next_result:
        while result := await next_result():
            if result.stored:
                merged.append(_saved(folder, result.stored, result.content))
            else:
                merged += [each for each in files if each.stored in result.sources]
    if sum(each.stored.end_ns - each.stored.start_ns for each in merged) != _HOUR_S * 10**9:
        raise FleetprofError(f"the merges to level {level} did not fit their limits")
    return merged


def _saved(folder: Path, stored: Stored, content: bytes) -> Source:
    (folder / stored.name).write_bytes(content)
    return Source(str(folder / stored.name), stored)


def _link_a_day(folder: Path, levels: list[list[Source]]) -> None:
    folder.mkdir(parents=True)
    now_ns, number = time.time_ns() // 1000 * 1000, 0
    at_ns = now_ns - _DAY_S * 10**9
    for level in (2, 1, 0):
        files = cycle(levels[level])
        while now_ns - at_ns > (_OLDEST_S[level - 1] * 10**9 if level else 0):
            path, stored = next(files)
            end_ns = at_ns + stored.end_ns - stored.start_ns
            os.link(path, folder / Stored(stored.kind, at_ns, end_ns, number, number, level).name)
            at_ns, number = end_ns, number + 1


async def _query(store: ProfileStore, what: str, since_s: int, pod: str) -> Row:
    flushed: Future[None] = Future()
    flushed.set_result(None)
    queries, sent = Queries(store, lambda _: flushed, lambda *_: None), []

    async def send(content: bytes, end: agent_pb2.UploadEnd) -> None:
        sent.append((content, end))

    await queries.answer(
        agent_pb2.Fetch(policy="p", kind="OnCPU", from_age_s=since_s, pod=pod), send
    )
    [(content, end)], limits = sent, f"{MAX_FETCH_S:.0f} s, {MAX_UPLOAD_BYTES >> 20} MiB"
    if not content:
        return Row(what, end.failure.reason or "nothing", limits, met=False)
    profile = pprof.decode(io.BytesIO(content), what)
    stacks = sum(len(each.counts) for each in profile.intervals)
    figure = f"{queries.cpu_ns / 1e9:.1f} CPU seconds, {len(content) / (1 << 20):.1f} MiB"
    return Row(what, f"{figure}: {profile.ledger.recorded:,} samples as {stacks:,} stacks", limits)
