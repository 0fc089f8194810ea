"""A snapshot of a process's executable mappings, taken on the sampling thread.

It is made from the kernel's listing, or here from /proc. That parses no file and waits for no
filesystem. It only takes hold of what is mapped, to name the process after it has gone.
"""

import contextlib
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from fleetprof_agent.process.binaries import ANONYMOUS, VDSO, VDSO_PATH, Binary, BinaryCache
from fleetprof_agent.process.files import (
    Descriptor,
    Held,
    Identity,
    MappedFile,
    describe,
    hold,
    hold_link,
    hold_under,
    own_root,
    path_of,
)
from fleetprof_agent.process.held_paths import HeldPath
from fleetprof_agent.process.moved_code import FilePart, Program, overlaps
from fleetprof_agent.process.stat import ProcessKey, parse_stat
from fleetprof_agent.process.symbol_table import text
from fleetprof_agent.system.host import CLOCK_TICK_NS

MAX_MAPPINGS = 2048
MAX_MAPS_BYTES = 8 << 20
_MAX_PATH_BYTES = _MAX_STAT_BYTES = 4096
_MAX_THREADS_TRIED = 8
_MAPPING_BYTES = 200
_VSYSCALL = 0xFFFFFFFFFF600000
# Shared memory, which a runtime maps twice so that no page is both writable and executable.
SHARED_MEMORY = (b"/memfd:", b"/dev/zero", b"/dev/shm/")

# Starts at the permissions, since a search for "xp" skips other lines far faster than one that
# has to try each line. The kernel escapes newlines in paths, but a path can look like these fields.
_EXECUTABLE = re.compile(rb"x([ps]) ([0-9a-f]+) ([0-9a-f]+):([0-9a-f]+) (\d+) *(.*)\n")
_RANGE = re.compile(rb"([0-9a-f]+)-([0-9a-f]+) [r-][w-]")
_ANY_MAPPING = rb"(?m)^([0-9a-f]+)-([0-9a-f]+) .(.).. ([0-9a-f]+) \S+ \d+ +%b$"
_start = attrgetter("start")


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    """Of `start` in the file. Anonymous code has no file, and is known by its address."""
    binary: Binary


@dataclass(slots=True, eq=False)
class Owner:
    """On whose turn, and at whose cost, a process's files are prepared."""

    cgroup_id: int = 0
    policies: frozenset[str] = frozenset()
    """The UIDs of those that have sampled it."""

    def add(self, policies: Iterable[str]) -> None:
        self.policies = self.policies.union(policies)


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class ProcessImage:
    pid: int
    name: str
    mappings: tuple[Mapping, ...]
    starts: tuple[int, ...]
    root: HeldPath | None = None
    has_generated_code: bool = False
    owner: Owner = field(default_factory=Owner)
    runtime_state: dict[object, Any] = field(default_factory=dict)
    """What each runtime has learnt of the process. Like the owner, it passes to the next image."""

    @property
    def size_bytes(self) -> int:
        """About the memory that it keeps alive, for whoever bounds a collection of images."""
        return sum(_MAPPING_BYTES + 2 * len(mapping.binary.path) for mapping in self.mappings)

    def mapping_at(self, address: int) -> Mapping | None:
        index = bisect_right(self.starts, address) - 1
        if index >= 0 and address < self.mappings[index].end:
            return self.mappings[index]
        return None

    def address_of(self, binary: Binary, offset: int) -> int | None:
        """Where the process has the code at this offset of a file."""
        for start, end, first, mapped in self.mappings:
            if mapped is binary and first <= offset < first + end - start:
                return start + offset - first
        return None

    def covers(self, address: int) -> bool:
        return self.mapping_at(address) is not None


def read_process(
    pid: int, binaries: BinaryCache, previous: ProcessImage | None = None
) -> ProcessImage | None:
    """None when the process is gone. `previous` is an earlier image from the same exec."""
    name = None
    try:
        leader = _open_proc(pid)
        name = text(_read(leader, "comm", 256).removesuffix(b"\n"))
        task, maps = _task_with_memory(leader)
        if not maps and not _is_kernel_thread(leader):
            return None
    except PermissionError:
        return None if name is None else ProcessImage(pid, name, (), ())
    except OSError:
        return None
    root = root_of(task, binaries)
    listed = list(islice(_executable(maps), MAX_MAPPINGS))
    moved = _moved_code(task, root, maps, [mapped for mapped, _ in listed], binaries)
    mappings = [
        moved.get(mapped.start) or _mapping(task, root, mapped, offset, binaries, previous)
        for mapped, offset in listed
    ]
    return image_of(pid, name, mappings, root, previous)


def mapped_paths(pid: int) -> set[bytes]:
    """Of a process's code. It is cheap, and raises OSError."""
    return {mapped.path for mapped, _ in _executable(_task_with_memory(_open_proc(pid))[1])}


def image_of_files(paths: Iterable[str], binaries: BinaryCache) -> ProcessImage:
    """For files that the agent sees, as if a process had mapped them one after another."""
    mappings = []
    for at, path in enumerate(map(os.fsencode, paths)):
        if held := hold_under(own_root(), path):
            binary = binaries.binary(path, held[1])
            binaries.offer(binary, held[0])
            mappings.append(Mapping(at << 32, at + 1 << 32, 0, binary))
    return image_of(0, "", mappings, None, None)


def image_of(
    pid: int,
    name: str,
    current: Iterable[Mapping],
    root: HeldPath | None,
    previous: ProcessImage | None,
) -> ProcessImage:
    """It keeps those mappings of `previous` whose place nothing has taken."""
    mappings = sorted(current, key=_start)
    if previous is not None:
        mappings += islice(_unmapped_since(previous, mappings), MAX_MAPPINGS - len(mappings))
        mappings.sort(key=_start)
    return ProcessImage(
        pid,
        name,
        tuple(mappings),
        tuple(map(_start, mappings)),
        root,
        any(map(is_generated, mappings)),
        previous.owner if previous else Owner(),
        previous.runtime_state if previous else {},
    )


def reopen(image: ProcessImage, mapping: Mapping, binaries: BinaryCache) -> Descriptor | None:
    """Gets back a descriptor that was let go, if the process or the path still has that file."""
    binary = mapping.binary
    if binary.identity is None:
        return None
    for held in filter(None, _ways_back(image, mapping, binary.identity)):
        if held[1].same_content(binary.identity):
            binaries.offer(binary, held[0])
            return held[0]
    return None


def _ways_back(image: ProcessImage, mapping: Mapping, identity: Identity) -> Iterator[Held | None]:
    path, root = mapping.binary.raw_path, mapping.binary.root
    mapped = MappedFile(mapping.start, mapping.end, identity.device, identity.inode, path)
    if (pathless := mapping.binary.pathless) and (facts := describe(pathless.descriptor)):
        yield pathless.descriptor, facts.identity
    with contextlib.suppress(OSError):
        leader = _open_proc(image.pid)
        yield hold(leader.fd, mapped)
        task = _task_with_memory(leader)[0]
        yield hold(task.fd, mapped)
        yield hold_link(task.fd, "exe")
    if root:
        yield hold_under(root.descriptor, path)
    yield hold_under(own_root(), path)


def open_process(pid: int, started_by_ns: int) -> Descriptor | None:
    """Its folder in /proc. None if it has gone, and if a later process has its PID."""
    try:
        folder = _open_proc(pid)
        stat = parse_stat(_read(folder, "stat", _MAX_STAT_BYTES))
    except OSError:
        return None
    return folder if stat and stat.start_ticks <= started_by_ns // CLOCK_TICK_NS else None


def open_memory(key: ProcessKey) -> Descriptor | None:
    """It stays with this exec of this process. None if that has gone, or may not be read."""
    try:
        task = _open_proc(key.pid)
        stat = parse_stat(_read(task, "stat", _MAX_STAT_BYTES))
        if not (stat and key.matches(stat)):
            return None
        task = task if stat.start_stack else _task_with_memory(task)[0]
        memory = Descriptor(os.open("mem", os.O_RDONLY, dir_fd=task.fd))
        stat = parse_stat(_read(task, "stat", _MAX_STAT_BYTES))
    except OSError:
        return None
    return memory if stat and stat.start_stack == key.start_stack else None


def is_generated(mapping: Mapping) -> bool:
    return mapping.binary.raw_path == ANONYMOUS and mapping.start != _VSYSCALL


def _open_proc(pid: int | str) -> Descriptor:
    """All reads go through this one folder, so they can't reach a later owner of the PID."""
    return Descriptor(os.open(f"/proc/{pid}", os.O_RDONLY | os.O_DIRECTORY))


def _read(folder: Descriptor, name: str, limit: int) -> bytes:
    file = Descriptor(os.open(name, os.O_RDONLY, dir_fd=folder.fd))
    content = bytearray()
    while len(content) < limit and (chunk := os.read(file.fd, min(limit, 1 << 16))):
        content += chunk
    return bytes(content)


def root_of(task: Descriptor, binaries: BinaryCache) -> HeldPath | None:
    try:
        root = Descriptor(os.open("root", os.O_PATH, dir_fd=task.fd))
    except OSError:
        return None
    return binaries.held_paths.share(root, by_mount=True)


def _task_with_memory(leader: Descriptor) -> tuple[Descriptor, bytes]:
    """A leader that has exited lists no mappings, though its other threads run on."""
    if maps := _read(leader, "maps", MAX_MAPS_BYTES):
        return leader, maps
    tasks = Descriptor(os.open("task", os.O_RDONLY | os.O_DIRECTORY, dir_fd=leader.fd))
    with os.scandir(tasks.fd) as entries:
        for entry in islice(entries, _MAX_THREADS_TRIED):
            try:
                # Unlike /proc/PID/task/TID, /proc/TID has map_files.
                task = _open_proc(entry.name)
                if maps := _read(task, "maps", MAX_MAPS_BYTES):
                    return task, maps
            except OSError:
                continue
    return leader, b""


def _is_kernel_thread(leader: Descriptor) -> bool:
    stat = parse_stat(_read(leader, "stat", _MAX_STAT_BYTES))
    return stat is not None and stat.is_kernel_thread


def _executable(maps: bytes) -> Iterator[tuple[MappedFile, int]]:
    for line in _EXECUTABLE.finditer(maps):
        span = _RANGE.fullmatch(maps, maps.rfind(b"\n", 0, line.start()) + 1, line.start())
        if span is None:
            continue
        sharing, offset, major, minor, inode, path = line.groups()
        if sharing == b"s" and path.startswith(SHARED_MEMORY):
            inode = b"0"
        device = os.makedev(int(major, 16), int(minor, 16))
        start, end = int(span[1], 16), int(span[2], 16)
        yield MappedFile(start, end, device, int(inode), path[-_MAX_PATH_BYTES:]), int(offset, 16)


def _mapping(
    task: Descriptor,
    root: HeldPath | None,
    mapped: MappedFile,
    offset: int,
    binaries: BinaryCache,
    previous: ProcessImage | None,
) -> Mapping:
    start, end = mapped.start, mapped.end
    if mapped.path == VDSO_PATH:
        # Names come from the worker's own vDSO. A 32-bit process has a different one.
        return Mapping(start, end, 0, binaries.binary(VDSO_PATH, VDSO if start >> 32 else None))
    if not mapped.inode:
        return Mapping(start, end, start, binaries.binary(ANONYMOUS, None))
    if held := hold(task.fd, mapped):
        descriptor, identity = held
        binary = binaries.binary(mapped.path, identity, root)
        binaries.offer(binary, descriptor)
        return Mapping(start, end, offset, binary)
    # The process may have exited since its mappings were listed.
    known = previous.mapping_at(start) if previous else None
    if known and known[:3] == (start, end, offset) and known.binary.raw_path == mapped.path:
        return known
    return Mapping(start, end, offset, binaries.binary(mapped.path, None))


def _moved_code(
    task: Descriptor,
    root: HeldPath | None,
    maps: bytes,
    executable: list[MappedFile],
    binaries: BinaryCache,
) -> dict[int, Mapping]:
    """The copies of the program's code, by start. On hugetlbfs a copy is in a deleted file."""
    suspects = [
        each
        for each in executable
        if each.path.endswith(b" (deleted)") or not (each.inode or each.path.startswith(b"[v"))
    ]
    try:
        stat = parse_stat(_read(task, "stat", _MAX_STAT_BYTES)) if suspects else None
    except OSError:
        return {}
    suspects = [each for each in suspects if stat and overlaps(each.start, each.end, stat.code)]
    held = hold_link(task.fd, "exe") if suspects else None
    if not (stat and held and (path := path_of(held[0]))):
        return {}
    listed_as = path.replace(b"\n", b"\\012")
    parts = [
        FilePart(int(start, 16), int(end, 16), int(offset, 16), writes == b"w")
        for start, end, writes, offset in re.findall(_ANY_MAPPING % re.escape(listed_as), maps)
    ]
    program, moved = Program(stat.code, stat.data, parts), {}
    for start, end, _, inode, own_path in suspects:
        is_on_hugetlbfs = bool(inode) and not own_path.startswith(SHARED_MEMORY)
        offset = program.offset_of_copy(start, end, is_on_hugetlbfs)
        if offset is not None and own_path != listed_as:
            binary = binaries.binary(listed_as, held[1], root)
            binaries.offer(binary, held[0])
            moved[start] = Mapping(start, end, offset, binary)
    return moved


def _unmapped_since(previous: ProcessImage, current: list[Mapping]) -> list[Mapping]:
    """Samples that are not yet read may point into a library that has been unloaded."""
    ends = [mapping.end for mapping in current]
    return [
        old
        for old in previous.mappings
        if (index := bisect_right(ends, old.start)) == len(ends) or current[index].start >= old.end
    ]
