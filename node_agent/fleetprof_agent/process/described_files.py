"""Takes hold of a file that the kernel has described, though the process that mapped it has gone.

It is looked for behind the mapping, in the process and in the parent that it may have been forked
from. Then its path is tried under the root that the process had, which its ancestors or another
process of its cgroup may still have. The care of files.py applies.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetprof_agent.process import files
from fleetprof_agent.process.binaries import ANONYMOUS, Binary, BinaryCache
from fleetprof_agent.process.files import Descriptor, Identity
from fleetprof_agent.process.held_paths import HeldPath
from fleetprof_agent.process.mappings import open_process, read_process, root_of


class Described(NamedTuple):
    path: bytes
    """From the process's root."""
    identity: Identity
    """Of the inode that holds its bytes."""

    def is_this(self, found: Identity) -> bool:
        """On overlayfs and btrfs, stat has another device, and either another inode number or
        another time of change. To forge the rest takes a filesystem under the process's root."""
        own = self.identity
        return (found.size, found.modified_ns) == (own.size, own.modified_ns) and (
            found.inode == own.inode or found.changed_ns == own.changed_ns
        )


class Family:
    """A process, its parent and its oldest ancestor with the same root. A PID of zero is none."""

    def __init__(self, pid: int, parent: int, elder: int, start_ns: int, cgroup_id: int) -> None:
        self.pids, self.start_ns, self.cgroup_id = (pid, parent, elder), start_ns, cgroup_id

    @cached_property
    def living(self) -> dict[int, Descriptor]:
        """Their folders in /proc."""
        folders = {pid: open_process(pid, self.start_ns) for pid in dict.fromkeys(self.pids) if pid}
        return {pid: folder for pid, folder in folders.items() if folder}


class DescribedFiles:
    def __init__(self, binaries: BinaryCache) -> None:
        self._binaries = binaries
        self._latest_roots = WeakValueDictionary[int, HeldPath]()

    def hold(self, file: Described, start: int, end: int, family: Family) -> Binary | None:
        """`start` and `end` are those of its mapping."""
        root = self._root_of(family)
        by_path = next(
            (each for each in self._at_path(file, family, root) if file.is_this(each[1])), None
        )
        links = (
            files.hold_link(folder.fd, link)
            for folder in family.living.values()
            for link in (files.link_to(start, end), "exe")
        )
        mapped = next(((*each, root) for each in links if each and file.is_this(each[1])), None)
        if not (found := mapped or by_path):
            return None
        held, identity, root = found
        binary = self._binaries.binary(files.path_of(held) or file.path, identity, root)
        self._binaries.offer(binary, held)
        if not by_path:
            binary.pathless = self._binaries.held_paths.share(held)
        return binary

    def hold_moved(
        self, file: Described, start: int, end: int, family: Family
    ) -> tuple[Binary, int] | None:
        """For what may be a copy of this program's code: what it is, and at which offset."""
        for pid in family.living:
            image = read_process(pid, self._binaries)
            mapping = image.mapping_at(start) if image else None
            if mapping and mapping[:2] == (start, end):
                identity = mapping.binary.identity
                if file.is_this(identity) if identity else mapping.binary.raw_path == ANONYMOUS:
                    held = self.hold(file, start, end, family) if identity else None
                    return held or mapping.binary, mapping.offset
        return None

    def _root_of(self, family: Family) -> HeldPath | None:
        roots = (root_of(folder, self._binaries) for folder in family.living.values())
        return next(filter(None, roots), None)

    def _at_path(
        self, file: Described, family: Family, own: HeldPath | None
    ) -> Iterator[tuple[Descriptor, Identity, HeldPath | None]]:
        latest = self._latest_roots.get(family.cgroup_id)
        if own:
            self._latest_roots[family.cgroup_id] = own
        for root in filter(None, (own, latest)):
            if found := files.hold_under(root.descriptor, file.path):
                yield *found, root
        # Our root may not be the process's, so only the very same file will do.
        found = files.hold_under(files.own_root(), file.path)
        if found and found[1][:2] == file.identity[:2]:
            yield *found, own
