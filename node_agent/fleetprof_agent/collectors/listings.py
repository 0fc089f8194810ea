"""Reads the kernel's listings of executable mappings: see bpf/unwind/listing.c.

A listing has only a version for each file. The kernel describes a version once for each cgroup and
table of stacks, and its file is taken hold of then. A process of known files costs no system call.
"""

import os
import time
from ctypes import sizeof
from dataclasses import dataclass
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import layout_of, shared, unpacker
from fleetprof_agent.process.binaries import ANONYMOUS, VDSO, VDSO_PATH, Binary, BinaryCache
from fleetprof_agent.process.described_files import Described, DescribedFiles, Family
from fleetprof_agent.process.files import Identity
from fleetprof_agent.process.mappings import SHARED_MEMORY, Mapping
from fleetprof_agent.unwind.versions import Version

_RETRY_S = 0.05
_BYTES_PER_FILE = 800
_MINOR_BITS = 20

unpack_listing = unpacker(shared.listing_header)
_unpack_file = unpacker(shared.file_header)
_LISTING_BYTES, _FILE_BYTES = sizeof(shared.listing_header), sizeof(shared.file_header)
_MAPPING = layout_of(shared.mapping)


class Listing(NamedTuple):
    mappings: list[Mapping]
    """In order, and none overlaps another."""
    versions: list[Version]
    """Of those whose files are held, or that have none."""
    is_whole: bool
    is_young: bool


@dataclass(slots=True)
class _Sought:
    file: Described
    is_moved: bool
    retry_at_s: float = 0.0


class Listings:
    """Lives as long as one table of stacks."""

    def __init__(self, binaries: BinaryCache) -> None:
        self._binaries, self._files = binaries, DescribedFiles(binaries)
        self._anonymous = binaries.binary(ANONYMOUS, None)
        self._stand_ins = {
            shared.VERSION_ANONYMOUS: self._anonymous,
            shared.VERSION_VDSO: binaries.binary(VDSO_PATH, VDSO),
            shared.VERSION_VDSO_32: binaries.binary(VDSO_PATH, None),
        }
        self._known: dict[tuple[int, int], Version] = {}
        self._sought: dict[tuple[int, int], _Sought] = {}
        self.bytes = 0

    def add_file(self, record: bytes) -> None:
        """Takes a RECORD_FILE."""
        header = _unpack_file(record)
        key = (header.cgroup_id, header.version)
        if key in self._known:
            return
        path = b"/" + b"/".join(reversed(record[_FILE_BYTES:].split(b"\0")[:-1]))
        self.bytes += _BYTES_PER_FILE + 2 * len(path)
        if header.flags & shared.FILE_SHARED and path.startswith(SHARED_MEMORY):
            self._known[key] = Version(*key, self._anonymous)
            return
        device = os.makedev(*divmod(header.device, 1 << _MINOR_BITS))
        identity = Identity(
            device, header.inode, header.size, header.modified_ns, header.changed_ns
        )
        self._sought[key] = _Sought(Described(path, identity), header.flags & shared.FILE_MOVED)

    def read(self, header: Any, record: bytes) -> Listing:
        """Takes a RECORD_LISTING."""
        family = Family(header.pid, header.parent, header.elder, header.start_ns, header.cgroup_id)
        is_whole, is_young = (
            header.flags & shared.LISTING_WHOLE,
            header.flags & shared.LISTING_YOUNG,
        )
        mappings: list[Mapping] = []
        versions = []
        for start, length, base, number in _MAPPING.iter_unpack(record[_LISTING_BYTES:]):
            key, end, offset = (
                (header.cgroup_id, number),
                start + length,
                (start - base) % (1 << 64),
            )
            # Mappings can change while they are listed.
            if mappings and start < mappings[-1].end:
                is_whole = False
                continue
            version = self._known.get(key) or self._find(key, start, end, offset, family, is_young)
            if version:
                binary = version.binary
                offset = (
                    start if binary is self._anonymous else (offset + version.shift) % (1 << 64)
                )
                mappings.append(Mapping(start, end, offset, binary))
                versions.append(version)
            elif sought := self._sought.get(key):
                unopened = self._binaries.binary(sought.file.path, None)
                mappings.append(Mapping(start, end, offset, unopened))
            else:
                is_whole = False
        return Listing(mappings, versions, bool(is_whole), bool(is_young))

    def _find(
        self,
        key: tuple[int, int],
        start: int,
        end: int,
        offset: int,
        family: Family,
        may_wait: bool,
    ) -> Version | None:
        """A file that could not be had is tried again, but not for each of many short processes."""
        binary: Binary | None = self._stand_ins.get(key[1])
        sought, shift = self._sought.get(key), 0
        if sought and not (may_wait and time.monotonic() < sought.retry_at_s):
            sought.retry_at_s = time.monotonic() + _RETRY_S
            if not sought.is_moved:
                binary = self._files.hold(sought.file, start, end, family)
            elif found := self._files.hold_moved(sought.file, start, end, family):
                binary, shift = found[0], (found[1] - offset) % (1 << 64)
        if binary is None:
            return None
        self._sought.pop(key, None)
        self._known[key] = Version(*key, binary, shift)
        return self._known[key]
