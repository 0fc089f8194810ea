"""The image of each process that stacks come from, made anew when its mappings have changed.

It is made from the kernel's listing, which comes ahead of the stack and so is right though the
process has gone or has run another program since. /proc is read where the kernel lists nothing, or
not everything.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.collectors.listings import Listing, Listings, unpack_listing
from fleetprof_agent.process.binaries import BinaryCache
from fleetprof_agent.process.mappings import (
    Mapping,
    ProcessImage,
    image_of,
    is_generated,
    open_process,
    read_process,
    root_of,
)
from fleetprof_agent.process.stat import ProcessKey, read_stat
from fleetprof_agent.process.symbol_table import text
from fleetprof_agent.runtimes.registry import RuntimeTable
from fleetprof_agent.unwind.unwinder import Followed

MAX_PROCESSES = 4096
_MAX_FUTILE_READS = 3
_BYTES_PER_LISTED = 200

Follow = Callable[[Any, Followed, int], None]
"""Takes a stack's header, its process, and the stack's leaf."""
_Key = tuple[int, int, int]


class _Process(NamedTuple):
    followed: Followed | None = None
    announced_ns: int = -1
    futile_reads: int = 0


class Processes:
    """Lives as long as one table of stacks. `follow` hears of each stack unwound by table."""

    def __init__(self, binaries: BinaryCache, follow: Follow, runtimes: RuntimeTable) -> None:
        self._binaries, self._follow, self._runtimes = binaries, follow, runtimes
        self._listings = Listings(binaries)
        self._processes: dict[_Key, _Process] = {}
        self._unused: dict[_Key, list[Listing]] = {}
        """The listings that no stack has followed yet."""
        self._bytes = 0

    @property
    def size_bytes(self) -> int:
        return self._bytes + self._listings.bytes

    @property
    def is_full(self) -> bool:
        return len(self._processes) > MAX_PROCESSES

    def add_record(self, record: bytes) -> None:
        """Takes a RECORD_LISTING or a RECORD_FILE."""
        if record[0] == shared.RECORD_FILE:
            self._listings.add_file(record)
            return
        header = unpack_listing(record)
        listing = self._listings.read(header, record)
        unused = self._unused.setdefault((header.pid, header.start_ns, header.exec_count), [])
        # All are kept: one may have a library that has gone by the next.
        unused.append(listing)
        self._bytes += _BYTES_PER_LISTED * (1 + len(listing.mappings))

    def image_for(
        self, header: Any, leaf: int, uids_in: Callable[[int], Sequence[str]]
    ) -> ProcessImage | None:
        """For a new stack that has user frames."""
        key = (header.pid, header.start_ns, header.exec_count)
        known = self._processes.get(key) or _Process()
        process = self._processes[key] = self._update(
            known, self._unused.pop(key, []), header, leaf
        )
        if (followed := process.followed) is None:
            return None
        image = followed.image
        if not known.followed or image is not known.followed.image:
            self._bytes += image.size_bytes
            image.owner.cgroup_id = header.cgroup_id
            image.owner.add(uids_in(header.policies))
            self._runtimes.note_process(header, image)
        if header.flags & shared.STACK_BY_TABLES:
            awaits_runtime = self._runtimes.node.may_get_frames(image)
            self._follow(header, followed._replace(awaits_runtime=awaits_runtime), leaf)
        return image

    def _update(self, known: _Process, listings: list[Listing], header: Any, leaf: int) -> _Process:
        image = known.followed.image if known.followed else None
        for listing in listings:
            image = self._with_listing(image, listing, header)
        is_announced = header.announced_ns > known.announced_ns
        futile_reads = 0 if is_announced else known.futile_reads
        # The kernel is slow to announce a process that keeps mapping code, so an address that
        # must be code and isn't in the image is a reason to look too.
        is_lacking = not (image and image.covers(leaf)) and futile_reads < _MAX_FUTILE_READS
        if is_lacking or (is_announced and not any(each.is_whole for each in listings)):
            image = self._read(header, image) or image
            futile_reads += not (image and image.covers(leaf))
        elif not listings and not is_announced:
            return known
        announced_ns = max(header.announced_ns, known.announced_ns)
        if image is None:
            return _Process(None, announced_ns, futile_reads)
        versions = [version for each in listings for version in each.versions]
        was_young = bool(known.followed and known.followed.is_young) and not is_announced
        is_young = listings[-1].is_young if listings else was_young
        return _Process(
            Followed(image, announced_ns, versions, is_young), announced_ns, futile_reads
        )

    def _read(self, header: Any, previous: ProcessImage | None) -> ProcessImage | None:
        image = read_process(header.pid, self._binaries, previous)
        process = ProcessKey(header.pid, header.start_ns, header.exec_count, header.start_stack)
        # Without BTF nothing tells whether the PID has been reused, or through an exec.
        return (
            image
            if image and (not header.start_ns or process.matches(read_stat(header.pid)))
            else None
        )

    def _with_listing(
        self, previous: ProcessImage | None, listing: Listing, header: Any
    ) -> ProcessImage:
        mappings, root = listing.mappings, previous.root if previous else None
        if previous:
            mappings = [_held_before(each, previous) or each for each in mappings]
            if not listing.is_whole and all(previous.mapping_at(m.start) == m for m in mappings):
                return previous
        # The root is for the files that a runtime writes about the code that it generates.
        needs_root = not listing.is_young or any(map(is_generated, mappings))
        if needs_root and (folder := open_process(header.pid, header.start_ns)):
            root = root_of(folder, self._binaries) or root
        name = text(header.name.partition(b"\0")[0])
        return image_of(header.pid, name, mappings, root, previous)


def _held_before(mapping: Mapping, previous: ProcessImage) -> Mapping | None:
    """A file that is deleted has a new version, which can't be had once the process has gone."""
    if mapping.binary.identity or not (known := previous.mapping_at(mapping.start)):
        return None
    is_same = known[:3] == mapping[:3] and known.binary.path.endswith(mapping.binary.path)
    return known if is_same else None
