"""Keeps the kernel told of each sampled process's mappings, and has their tables loaded.

Mappings are filed under a process's PID, start time and exec count, so they can apply to no other
process or exec, however late they are removed. A table is built when a stack first needs it: most
of the libraries that a process maps are never on a sampled stack.

The kernel can also find a mapping by itself, and its table by the file's version: see versions.py.
That serves a process until the agent has heard of it, and a young one, which is likely to end
before pages would pay. Pages make a sample cheaper. They are written again when the size of the
process's code changes, or a stack leads outside them: see bpf/unwind/announce.h.
"""

import contextlib
import logging
import re
import time
from collections.abc import Collection
from ctypes import create_string_buffer
from dataclasses import dataclass
from typing import Any, NamedTuple

from fleetprof.api.reasons import NoticeReason
from fleetprof_agent.bpfload.layout import layout_of, shared
from fleetprof_agent.process.binaries import Binary
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.system.host import CLOCK_TICK_NS
from fleetprof_agent.system.meter import Meter
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.unwind.loaded_tables import RETRY_S, LoadedTables
from fleetprof_agent.unwind.maps import BYTES_PER_PAGE, MAX_PAGES, UnwindMaps
from fleetprof_agent.unwind.pages import entries_of, pages_of
from fleetprof_agent.unwind.versions import KnownVersions, Version
from fleetprof_agent.worker.scheduler import JobScheduler

_CHECKED_PER_NEW_PROCESS, _CHECKED_PER_REVIEW = 2, 32
_TABLE_NOTICE = layout_of(shared.table_notice)
_ON_EVERY_STACK = re.compile(rb"/(libc[.-]|ld-musl-|ld-linux)[^/]*$")

logger = logging.getLogger(__name__)


class Followed(NamedTuple):
    image: ProcessImage
    announced_ns: int
    versions: list[Version]
    """Those of its files that the kernel has listed. `follow` empties it."""
    is_young: bool
    awaits_runtime: bool = False
    """It then has no pages, for which the kernel keeps those stacks that have generated code."""


@dataclass(slots=True)
class _Process:
    key: ProcessKey
    image: ProcessImage
    announced_ns: int
    files: list[int]
    """The key of each of the image's mappings."""
    pages: list[bytes]


class Unwinder:
    """For the engine's thread."""

    def __init__(self, maps: UnwindMaps, scheduler: JobScheduler, meter: Meter) -> None:
        self._maps = maps
        self.tables = LoadedTables(maps, scheduler, meter)
        self._versions = KnownVersions(maps.versions)
        self._processes: dict[int, _Process] = {}
        """By PID. The one that was longest ago seen to be alive comes first."""
        self._pages = 0
        self._max_bytes = 0
        self._refused_at_s = float("-inf")

    @property
    def map_bytes(self) -> int:
        return self.tables.bytes + self._pages * BYTES_PER_PAGE

    @property
    def problems(self) -> list[Problem]:
        if time.monotonic() > max(self._refused_at_s, self.tables.refused_at_s) + 2 * RETRY_S:
            return []
        message = (
            f"The unwind tables and mappings in use don't fit in {self._max_bytes / 2**20:.1f} MB, "
            "so some stacks are incomplete. Raise the agent's --max-map-memory, or narrow the "
            "target."
        )
        return [Problem(NoticeReason.UNWIND_MEMORY_FULL, message)]

    def follow(self, header: Any, followed: Followed, leaf: int) -> None:
        """Takes the latest that is known of the process that a stack came from."""
        image, versions = followed.image, followed.versions
        if followed.awaits_runtime:
            if known := self._processes.pop(header.pid, None):
                self._remove(known)
        elif not followed.is_young:
            self._keep_pages(header, followed, leaf)
        if versions:
            files = [self.tables.hold(version.binary) for version in versions]
            for version, file in zip(versions, files, strict=True):
                self._versions.note(version, file)
            by_binary = dict(zip((each.binary for each in versions), files, strict=True))
            self._request_first_tables(image, by_binary, leaf)
            self.tables.release(files)
            versions.clear()

    def _keep_pages(self, header: Any, followed: Followed, leaf: int) -> None:
        known, image, announced_ns = self._processes.get(header.pid), *followed[:2]
        if known and known.image is image and known.announced_ns == announced_ns:
            return
        key = ProcessKey(header.pid, header.start_ns, header.exec_count, header.start_stack)
        if known and key[:3] < known.key[:3]:
            return
        if known is None:
            self._remove_exited(_CHECKED_PER_NEW_PROCESS)
        binaries = [mapping.binary for mapping in image.mappings]
        process = _Process(key, image, announced_ns, list(map(self.tables.hold, binaries)), [])
        self._write_pages(process, known)
        if known:
            self._remove(known, keeping=process.pages)
        self._processes[key.pid] = process
        self._request_first_tables(image, dict(zip(binaries, process.files, strict=True)), leaf)

    def _request_first_tables(
        self, image: ProcessImage, files: dict[Binary, int], leaf: int
    ) -> None:
        """To wait for a stack to ask for these would cost a sample each."""
        for at, (start, end, _, binary) in enumerate(image.mappings):
            is_first = not at or start <= leaf < end or _ON_EVERY_STACK.search(binary.raw_path)
            if is_first and binary in files:
                self.tables.request(files[binary], binary, image)

    def take_notice(self, record: bytes) -> None:
        """Takes a RECORD_TABLE_WANTED."""
        *_, pid, file = _TABLE_NOTICE.unpack(record)
        process = self._processes.get(pid)
        if process and file in process.files:
            binary = process.image.mappings[process.files.index(file)].binary
            self.tables.request(file, binary, process.image)
        else:
            self.tables.ask_again(file)

    def review(self, max_bytes: int) -> None:
        """Call at each swap, with the memory that it may use until the next."""
        self._max_bytes = max_bytes
        if max_bytes:
            self._remove_exited(_CHECKED_PER_REVIEW)
        else:
            while self._processes:
                self._remove(self._processes.popitem()[1])
        # A sixteenth is kept for the mappings of processes to come.
        self.tables.max_bytes = max(max_bytes * 15 // 16 - self._pages * BYTES_PER_PAGE, 0)
        self.tables.review()

    def close(self) -> None:
        self.tables.close()

    def _write_pages(self, process: _Process, earlier: _Process | None) -> None:
        entries = entries_of(process.image, process.files)
        pages = pages_of(process.key, process.announced_ns, entries)
        kept = set(earlier.pages if earlier else ())
        for key, page in pages.items():
            is_new = key not in kept
            if is_new and (
                self._pages >= MAX_PAGES or self.map_bytes + BYTES_PER_PAGE > self._max_bytes
            ):
                self._refused_at_s = time.monotonic()
                return
            try:
                self._maps.pages.set(create_string_buffer(key), create_string_buffer(page))
            except OSError as error:
                logger.debug("the kernel refused a process's mappings", extra={"error": error})
                self._refused_at_s = time.monotonic()
                return
            process.pages.append(key)
            self._pages += is_new

    def _remove(self, process: _Process, keeping: Collection[bytes] = ()) -> None:
        for key in set(process.pages).difference(keeping):
            with contextlib.suppress(FileNotFoundError):
                self._maps.pages.delete(create_string_buffer(key))
            self._pages -= 1
        self.tables.release(process.files)

    def _remove_exited(self, checks: int) -> None:
        """Checking more than are added keeps those that have exited fewer than the rest."""
        for _ in range(min(checks, len(self._processes))):
            process = self._processes.pop(next(iter(self._processes)))
            stat = read_stat(process.key.pid)
            if (
                stat
                and not stat.exited
                and stat.start_ticks == process.key.start_ns // CLOCK_TICK_NS
            ):
                self._processes[process.key.pid] = process
            else:
                self._remove(process)
