"""Looks for a binary's separate debug file, once a stack has an address that it leaves unnamed.

It tries the process's own root, then the host's configured folders, then debuginfod: in each by
build ID, and then by .gnu_debuglink. A table is kept for the binary *and the root*, so what one
container holds never names another's frames. But a workload that claims another's build ID gets
that program's names from the host's folders and debuginfod, which must hold nothing secret.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from fleetprof.api.reasons import StackReason
from fleetprof_agent.process.binaries import Binary, TableKey
from fleetprof_agent.process.files import Descriptor, path_of
from fleetprof_agent.process.mappings import Owner
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.downloads import Downloads
from fleetprof_agent.symbols.metadata import Metadata, unpack_metadata
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.jobs import Arguments, JobKind, Outcome
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import Search

DEBUG_SYMBOLS = JobKind("debug", 1, "fleetprof_agent.symbols.elf:debug_table")
MISS_RETRY_S = 600.0
FAILURE_RETRY_S = 120.0

_DEBUG_FOLDER = b"/usr/lib/debug"
_BY_BUILD_ID = -1
_NOT_DOWNLOADED = Problem(
    StackReason.DEBUGINFOD_FAILED,
    f"Some of its functions have no names: debuginfod failed, and is asked again. {causes.LATER}",
)


@dataclass(frozen=True)
class DebugSources:
    folders: tuple[Path, ...] = ()
    debuginfod_urls: tuple[str, ...] = ()


@dataclass
class _Lookup:
    key: TableKey
    path: str
    owners: dict[int, Owner]
    """By cgroup. Whoever asked first may have to wait long for its turn."""
    searches: list[Search]
    arguments: Arguments
    """For the job, of a file that is found by build ID."""
    problem: Problem | None = None
    current: Search | None = None

    @property
    def owner(self) -> Owner:
        return next(iter(self.owners.values()))


class DebugFiles:
    """`keep` is given each table that is found, with its key and its process's namespace."""

    def __init__(
        self,
        scheduler: JobScheduler,
        sources: DebugSources,
        keep: Callable[[TableKey, str, SymbolTable], None],
    ) -> None:
        self._scheduler, self._awaited, self._keep = scheduler, scheduler.awaited, keep
        self._folders = sources.folders
        urls = sources.debuginfod_urls
        self._downloads = Downloads(urls, scheduler, DEBUG_SYMBOLS) if urls else None
        self._lock = threading.Lock()
        self._misses: dict[TableKey, tuple[float, Problem | None]] = {}
        """When to look again, and what went wrong."""
        self._lookups: dict[TableKey, _Lookup] = {}
        self._late_finds: set[str] = set()

    def take_late_finds(self) -> set[str]:
        """The paths of binaries whose debug file was found after an earlier look had failed."""
        with self._lock:
            found, self._late_finds = self._late_finds, set()
        return found

    def was_missed(self, key: TableKey) -> bool:
        return key in self._misses

    def problem_of(self, binary: Binary, policy: str) -> Problem | None:
        """None if its debug file was read, or there is none."""
        if binary.debug_key in self._awaited:
            return causes.waiting(self._scheduler, policy)
        return self._misses.get(binary.debug_key, (0, None))[1]

    def request(self, binary: Binary, table: SymbolTable, owner: Owner) -> None:
        """Its key is awaited until a table is kept, or none is found."""
        key = binary.debug_key
        if (lookup := self._lookups.get(key)) and lookup.current:
            lookup.owners = lookup.owners | {owner.cgroup_id: owner}
            self._scheduler.want_search(lookup.current, DEBUG_SYMBOLS, owner)
        if key in self._awaited or time.monotonic() < self._misses.get(key, (0, None))[0]:
            return
        self._awaited.add(key)
        metadata = unpack_metadata(table.metadata)
        build_id = table.build_id if len(table.build_id) >= 4 and metadata.code else ""
        arguments: Arguments = (build_id, _BY_BUILD_ID, *chain.from_iterable(metadata.code))
        searches = list(self._searches(binary, metadata, arguments)) if metadata.code else []
        lookup = self._lookups[key] = _Lookup(
            key, binary.path, {owner.cgroup_id: owner}, searches, arguments
        )
        self._go_on(lookup)

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()

    def _searches(
        self, binary: Binary, metadata: Metadata, arguments: Arguments
    ) -> Iterator[Search]:
        """Links are followed, as build-ID folders are made of them, but never out of the folder."""
        build_id, _, *bounds = arguments
        digits = str(build_id).encode()
        by_id = b"/.build-id/%s/%s.debug" % (digits[:2], digits[2:])
        home = _home_of(binary)
        places: list[tuple[Descriptor, int, bytes, list[bytes]]] = []
        if root := binary.root:
            beside = [home, home + b"/.debug", _DEBUG_FOLDER + home]
            places.append((root.descriptor, -root.serial, _DEBUG_FOLDER + by_id, beside))
        for path in self._folders:
            try:
                folder = Descriptor(os.open(path, os.O_PATH | os.O_DIRECTORY))
            except OSError as error:
                self._scheduler.report(
                    StackReason.DEBUG_FILE_UNUSABLE,
                    f"Some frames may have no names: --debug-dir {path} cannot be opened "
                    f"({error.strerror}). Mount it, or correct that flag.",
                )
                continue
            places.append((folder, os.fstat(folder.fd).st_dev, by_id, [b"", home]))
        itself = home + b"/" + os.path.basename(binary.raw_path)
        for folder, device, id_path, link_folders in places:
            search = partial(Search, folder, device, follows_links=True)
            if build_id:
                yield search((id_path,), arguments=arguments)
            if metadata.link:
                paths = (each + b"/" + metadata.link for each in dict.fromkeys(link_folders))
                if others := tuple(each for each in paths if each != itself):
                    yield search(others, arguments=(build_id, metadata.link_checksum, *bounds))

    def _go_on(self, lookup: _Lookup) -> None:
        while lookup.searches:
            search = lookup.current = lookup.searches.pop(0)
            done = partial(self._searched, lookup, search)
            if self._scheduler.search(search, DEBUG_SYMBOLS, done, lookup.owner):
                for owner in lookup.owners.values():
                    self._scheduler.want_search(search, DEBUG_SYMBOLS, owner)
                return
        if self._downloads and lookup.arguments[0]:
            self._downloads.request(
                lookup.arguments, lookup.owner, partial(self._downloaded, lookup)
            )
        else:
            self._end(lookup, None)

    def _searched(self, lookup: _Lookup, search: Search, outcome: Outcome) -> None:
        if outcome.content is not None:
            self._end(lookup, outcome.content)
            return
        if 0 <= outcome.path_index < len(search.paths):
            found = os.fsdecode(search.paths[outcome.path_index])
            remedy = "Install the debug file of the very build that is running."
            lookup.problem = Problem(
                StackReason.DEBUG_FILE_UNUSABLE,
                f"Some of its functions have no names: {found[-120:]!a} is not used, since "
                f"{outcome.problem}. {remedy if outcome.is_final else causes.LATER}",
            )
            if rest := search.paths[outcome.path_index + 1 :]:
                lookup.searches.insert(0, search._replace(paths=rest))
        self._go_on(lookup)

    def _downloaded(self, lookup: _Lookup, outcome: Outcome) -> None:
        if not outcome.is_final:
            lookup.problem = _NOT_DOWNLOADED
        self._end(lookup, outcome.content)

    def _end(self, lookup: _Lookup, content: bytes | None) -> None:
        try:
            namespace = self._scheduler.namespace_of(lookup.owner.cgroup_id)
            self._keep(lookup.key, namespace, SymbolTable(content or b""))
            with self._lock:
                if self._misses.pop(lookup.key, None):
                    self._late_finds.add(lookup.path)
        except ValueError:
            retry_s = FAILURE_RETRY_S if lookup.problem is _NOT_DOWNLOADED else MISS_RETRY_S
            with self._lock:
                remember(self._misses, lookup.key, (time.monotonic() + retry_s, lookup.problem))
        finally:
            del self._lookups[lookup.key]
            self._awaited.discard(lookup.key)


def _home_of(binary: Binary) -> bytes:
    """The binary's folder, as its process sees it. After a chroot, maps gives a longer path."""
    home = os.path.dirname(binary.raw_path).rstrip(b"/")
    jail = ((binary.root and path_of(binary.root.descriptor)) or b"").rstrip(b"/")
    return home.removeprefix(jail) if (home + b"/").startswith(jail + b"/") else home
