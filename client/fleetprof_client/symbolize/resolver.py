"""Gives frames the names, lines and inlined calls that the files at hand have for them.

Split DWARF (.dwo) and the files that dwz shares out are not read.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from fleetprof.profiles.model import Frame, FrameKind, Profile
from fleetprof.symbols.debuginfod import DebuginfodError
from fleetprof_client.progress import Warn
from fleetprof_client.symbolize.dwarf import Dwarf, Place
from fleetprof_client.symbolize.files import DebugFileFinder, Symbols


@dataclass
class _Binary:
    symbols: Symbols
    dwarf: Dwarf | None = None

    def places_at(self, offset: int) -> list[Place]:
        address = self.symbols.address_at(offset)
        return self.dwarf.places(address) if self.dwarf and address is not None else []


def resolved(profiles: Iterable[Profile], finder: DebugFileFinder, warn: Warn) -> Iterator[Profile]:
    with Resolver(finder, warn) as resolver:
        yield from map(resolver.resolve, profiles)
        resolver.warn_of_unused()


class Resolver(contextlib.ExitStack):
    """`warn` hears why a file could not be used. Its frames then stay as they were."""

    def __init__(self, finder: DebugFileFinder, warn: Warn) -> None:
        super().__init__()
        self._finder, self._warn = finder, warn
        self._binaries: dict[str, _Binary] = {}
        self._known: dict[tuple[Frame, bool], tuple[Frame, ...]] = {}

    def resolve(self, profile: Profile) -> Profile:
        def frames_for(frame: Frame) -> tuple[Frame, ...]:
            key = (frame, profile.exact_offsets)
            if key not in self._known:
                self._known[key] = self._frames_for(frame.untagged, profile.exact_offsets)
            return self._known[key]

        return profile.rewritten(
            lambda stack: stack._replace(
                frames=tuple(chain.from_iterable(map(frames_for, stack.frames)))
            )
        )

    def warn_of_unused(self) -> None:
        for place in self._finder.places_without(self._binaries):
            self._warn(f"--symbols {place} has none of the build IDs that the profile needs")

    def _frames_for(self, frame: Frame, is_exact: bool) -> tuple[Frame, ...]:
        if frame.kind is not FrameKind.NATIVE or not frame.build_id or frame.line:
            return (frame,)
        if frame.is_named and not is_exact:
            return (frame,)
        if frame.build_id not in self._binaries:
            self._binaries[frame.build_id] = self._open(frame.build_id, frame.binary)
        binary = self._binaries[frame.build_id]
        if not frame.is_named and (name := binary.symbols.name_at(frame.offset)):
            frame = frame._replace(name=name, size=0)
        try:
            places = binary.places_at(frame.offset)
        except Exception as error:  # See Dwarf.
            self._warn(f"no lines for {frame.binary}: its DWARF can't be read ({error!r:.200})")
            binary.dwarf, places = None, []
        return tuple(
            frame._replace(name=inlined or frame.name, file=file, line=line)
            for inlined, file, line in places or [Place("", "", 0)]
        )

    def _open(self, build_id: str, recorded_path: str) -> _Binary:
        files = dict(self._read(self._finder.local_files(build_id, recorded_path)))
        if not any(files.values()):
            try:
                files.update(self._read(filter(None, [self._finder.download(build_id)])))
            except (DebuginfodError, OSError) as error:
                self._warn(f"no debug file for {recorded_path}: {error}")
        try:
            symbols = self._finder.elf.symbols_in(build_id, list(files))
            return _Binary(symbols, next(map(Dwarf, filter(files.get, files)), None))
        except Exception as error:  # See Dwarf.
            self._warn(f"the files for {recorded_path} can't be read ({error!r:.200})")
            return _Binary(self._finder.elf.symbols_in(build_id, []))

    def _read(self, paths: Iterable[Path]) -> Iterator[tuple[BinaryIO, bool]]:
        """Those that are of use, each with whether it has DWARF."""
        for path in paths:
            try:
                stream = self.enter_context(path.open("rb"))
                yield stream, self._finder.elf.has_dwarf(stream)
            except (OSError, ValueError) as error:
                self._warn(f"{path} is not used: {error}")
