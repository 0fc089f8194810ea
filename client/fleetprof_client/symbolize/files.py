"""Finds the binaries and debug files that have a profile's build IDs."""

import os
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Protocol

from fleetprof.errors import BadInputError
from fleetprof.symbols.debuginfod import Debuginfod

MAX_FILES_SEARCHED = 100_000
SYSTEM_FOLDER = Path("/usr/lib/debug")
_BUILD_ID = re.compile(r"([0-9a-f]{2}){2,64}")


class Symbols(Protocol):
    def name_at(self, offset: int) -> str:
        """Empty where no symbol covers this offset in the binary."""

    def address_at(self, offset: int) -> int | None:
        """As DWARF has it. None outside the code."""


class ElfReader(Protocol):
    """The caller gives the agent's own, so that a frame gets the name that a node would give it."""

    def build_id_of(self, path: Path) -> str:
        """Empty for whatever is not an ELF file with one."""

    def has_dwarf(self, stream: BinaryIO) -> bool:
        """Raises ValueError for a file that is of no use."""

    def symbols_in(self, build_id: str, streams: Sequence[BinaryIO]) -> Symbols:
        """Takes binaries and debug files of one build."""


class DebugFileFinder:
    """A file is used only if it has the build ID, whatever its name and place."""

    def __init__(self, places: Sequence[str], servers: Sequence[str], elf: ElfReader) -> None:
        self.elf = elf
        self._places = [Path(place) for place in places]
        self._servers = Debuginfod(servers) if servers else None
        for place in self._places:
            if not os.access(place, os.R_OK):
                raise BadInputError(f"--symbols {place} does not exist, or cannot be read.")
            if not place.is_dir() and not elf.build_id_of(place):
                raise BadInputError(
                    f"--symbols {place} is not an ELF file with a build ID, so it can't be "
                    "matched to a profile. Link with -Wl,--build-id."
                )

    def local_files(self, build_id: str, recorded_path: str) -> list[Path]:
        if not _BUILD_ID.fullmatch(build_id):
            return []
        candidates = [SYSTEM_FOLDER / ".build-id" / build_id[:2] / f"{build_id[2:]}.debug"]
        candidates.append(_download_folder() / build_id)
        if recorded_path.startswith("/"):
            candidates.append(Path(recorded_path))
        found = [path for path in candidates if self.elf.build_id_of(path) == build_id]
        return [*self._index.get(build_id, ()), *found]

    def places_without(self, build_ids: Iterable[str]) -> list[Path]:
        """Those that were named, and hold none of these builds."""
        used = [path for each in build_ids for path in self._index.get(each, ())]
        return [place for place in self._places if not any(p.is_relative_to(place) for p in used)]

    def download(self, build_id: str) -> Path | None:
        """Raises DebuginfodError, or OSError where the cache can't be written."""
        if self._servers is None or not _BUILD_ID.fullmatch(build_id):
            return None
        path = _download_folder() / build_id
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as file:
            partial = Path(file.name)
            if not self._servers.fetch(
                build_id, file, lambda: self.elf.build_id_of(partial) == build_id
            ):
                return None
            path.unlink(missing_ok=True)
            path.hardlink_to(partial)
        return path

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for count, path in enumerate(self._files()):
            if count == MAX_FILES_SEARCHED:
                raise BadInputError(
                    f"--symbols covers more than {MAX_FILES_SEARCHED:,} files. Name a smaller "
                    "folder, or the files themselves."
                )
            index[self.elf.build_id_of(path)].append(path)
        return index

    def _files(self) -> Iterator[Path]:
        for place in self._places:
            if place.is_dir():
                for folder, _, names in os.walk(place):
                    yield from (Path(folder, name) for name in sorted(names))
            else:
                yield place


def _download_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "fleetprof", "debuginfod")
