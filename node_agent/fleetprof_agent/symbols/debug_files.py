"""Looks for a binary's separate debug file, once a stack has an address that it leaves unnamed.

It tries the process's own root, then the host's configured folders, then debuginfod. A table is
kept for the binary *and the root*, so what one container holds never names another's frames.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from fleetprof_agent.process.anchors import Anchor
from fleetprof_agent.process.binaries import Binary, TableKey
from fleetprof_agent.process.files import Descriptor, path_of
from fleetprof_agent.process.mappings import Owner
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.symbols import causes
from fleetprof_agent.symbols.awaited import Awaited
from fleetprof_agent.symbols.clues import Clues, unpack_clues
from fleetprof_agent.symbols.downloads import Downloads
from fleetprof_agent.system.problems import Problem
from fleetprof_agent.system.recent import remember
from fleetprof_agent.worker.products import JobKind, Outcome
from fleetprof_agent.worker.scheduler import JobScheduler
from fleetprof_agent.worker.tasks import Search

DEBUG_SYMBOLS = JobKind("debug", 1, "fleetprof_agent.symbols.elf:debug_table")
MISS_RETRY_S = 600.0
FAILURE_RETRY_S = 120.0

_DEBUG_FOLDER = b"/usr/lib/debug"
_BY_BUILD_ID = -1
_NOT_DOWNLOADED = Problem(
    "DebuginfodFailed",
    f"Some of its functions have no names: debuginfod failed, and is asked again. {causes.LATER}",
)


@dataclass(frozen=True)
class DebugSources:
    folders: tuple[Path, ...] = ()
    debuginfod_urls: tuple[str, ...] = ()


@dataclass
class _Hunt:
    key: TableKey
    owners: dict[int, Owner]
    """By cgroup. Whoever asked first may have to wait long for its turn."""
    searches: list[Search]
    arguments: tuple[int | str, ...]
    """For the product, of a file that is found by build ID."""
    retry_s: float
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
        awaited: Awaited,
        keep: Callable[[TableKey, str, SymbolTable], None],
    ) -> None:
        self._scheduler, self._awaited, self._keep = scheduler, awaited, keep
        self._folders = sources.folders
        urls = sources.debuginfod_urls
        self._downloads = Downloads(urls, scheduler, DEBUG_SYMBOLS) if urls else None
        self._lock = threading.Lock()
        self._retry_at: dict[TableKey, float] = {}
        self._problems: dict[TableKey, Problem | None] = {}
        self._hunts: dict[TableKey, _Hunt] = {}
        self.late_finds = 0
        """Tables found after an earlier look had failed, and frames were left unnamed."""

    def was_missed(self, binary: Binary) -> bool:
        return binary.debug_key in self._retry_at

    def problem_of(self, binary: Binary, policy: str) -> Problem | None:
        """None if its debug file was read, or there is none."""
        if binary.debug_key in self._awaited:
            return causes.waiting(self._scheduler, policy)
        return self._problems.get(binary.debug_key)

    def request(self, binary: Binary, table: SymbolTable, owner: Owner) -> None:
        """Its key is awaited until a table is kept, or none is found."""
        key = binary.debug_key
        if (hunt := self._hunts.get(key)) and hunt.current:
            hunt.owners = hunt.owners | {owner.cgroup_id: owner}
            self._scheduler.want_search(hunt.current, DEBUG_SYMBOLS, owner)
        if time.monotonic() < self._retry_at.get(key, 0) or not self._awaited.add(key):
            return
        clues = unpack_clues(table.clues)
        build_id = table.build_id if len(table.build_id) >= 4 and clues.code else ""
        arguments: tuple[int | str, ...] = (
            build_id,
            _BY_BUILD_ID,
            *chain.from_iterable(clues.code),
        )
        searches = list(self._searches(binary, clues, arguments)) if clues.code else []
        hunt = self._hunts[key] = _Hunt(
            key, {owner.cgroup_id: owner}, searches, arguments, MISS_RETRY_S
        )
        self._go_on(hunt)

    def close(self) -> None:
        if self._downloads:
            self._downloads.close()

    def _searches(
        self, binary: Binary, clues: Clues, arguments: tuple[int | str, ...]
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
                    "DebugFileUnusable",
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
            if clues.link:
                paths = (each + b"/" + clues.link for each in dict.fromkeys(link_folders))
                if others := tuple(each for each in paths if each != itself):
                    yield search(others, arguments=(build_id, clues.link_checksum, *bounds))

    def _go_on(self, hunt: _Hunt) -> None:
        while hunt.searches:
            search = hunt.current = hunt.searches.pop(0)
            done = partial(self._searched, hunt, search)
            if self._scheduler.search(search, DEBUG_SYMBOLS, done, hunt.owner):
                for owner in hunt.owners.values():
                    self._scheduler.want_search(search, DEBUG_SYMBOLS, owner)
                return
        if self._downloads and hunt.arguments[0]:
            self._downloads.request(hunt.arguments, hunt.owner, partial(self._downloaded, hunt))
        else:
            self._end(hunt, None)

    def _searched(self, hunt: _Hunt, search: Search, outcome: Outcome) -> None:
        if outcome.content is not None:
            self._end(hunt, outcome.content)
            return
        if 0 <= outcome.path_index < len(search.paths):
            found = os.fsdecode(search.paths[outcome.path_index])
            remedy = "Install the debug file of the very build that is running."
            hunt.problem = Problem(
                "DebugFileUnusable",
                f"Some of its functions have no names: {found[-120:]!a} is not used, since "
                f"{outcome.problem}. {remedy if outcome.is_final else causes.LATER}",
            )
            if rest := search.paths[outcome.path_index + 1 :]:
                hunt.searches.insert(0, search._replace(paths=rest))
        self._go_on(hunt)

    def _downloaded(self, hunt: _Hunt, outcome: Outcome) -> None:
        if not outcome.is_final:
            hunt.retry_s, hunt.problem = FAILURE_RETRY_S, _NOT_DOWNLOADED
        self._end(hunt, outcome.content)

    def _end(self, hunt: _Hunt, content: bytes | None) -> None:
        try:
            namespace = self._scheduler.namespace_of(hunt.owner.cgroup_id)
            self._keep(hunt.key, namespace, SymbolTable(content or b""))
            with self._lock:
                self._problems.pop(hunt.key, None)
                self.late_finds += self._retry_at.pop(hunt.key, None) is not None
        except ValueError:
            with self._lock:
                remember(self._retry_at, hunt.key, time.monotonic() + hunt.retry_s)
                remember(self._problems, hunt.key, hunt.problem)
        finally:
            del self._hunts[hunt.key]
            self._awaited.discard(hunt.key)


def _home_of(binary: Binary) -> bytes:
    """The binary's folder, as its process sees it. After a chroot, maps gives a longer path."""
    home = os.path.dirname(binary.raw_path).rstrip(b"/")
    jail = _jail_of(binary.root)
    return home.removeprefix(jail) if (home + b"/").startswith(jail + b"/") else home


def _jail_of(root: Anchor | None) -> bytes:
    return ((root and path_of(root.descriptor)) or b"").rstrip(b"/")
