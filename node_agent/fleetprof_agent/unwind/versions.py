"""Tells the kernel which file a mapping has, for any process of a cgroup.

With that it unwinds a forked child, or a new process of a known program, from its first sample. An
entry may outlast its file's: the kernel then finds no table, as for a file that it has never seen.
"""

from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map
from fleetprof_agent.process.binaries import Binary


class Version(NamedTuple):
    """A file as the kernel tells it from others: see bpf/unwind/listing_shared.h."""

    cgroup_id: int
    number: int
    binary: Binary
    shift: int = 0


class KnownVersions:
    def __init__(self, versions: Map) -> None:
        self._map = versions
        self._written: dict[tuple[int, int], tuple[int, int]] = {}
        """The one that was longest ago seen in a process comes first."""

    def note(self, version: Version, file: int) -> None:
        """Takes the key of its file."""
        key, value = version[:2], (file, version.shift)
        written = self._written.pop(key, None)
        if len(self._written) >= self._map.entries:
            oldest = next(iter(self._written))
            del self._written[oldest]
            self._map.delete(shared.version_key(*oldest))
        if written != value:
            self._map.set(shared.version_key(*key), shared.known_version(*value))
        self._written[key] = value
