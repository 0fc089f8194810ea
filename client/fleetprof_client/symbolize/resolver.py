"""Gives frames the names, lines and inlined calls that the files at hand have for them."""

import contextlib
from collections.abc import Callable, Sequence
from itertools import chain
from pathlib import Path
from typing import BinaryIO

from fleetprof.profiles.model import Frame, FrameKind, Profile
from fleetprof.symbols.debuginfod import DebuginfodError
from fleetprof_agent.process.symbol_table import SymbolTable
from fleetprof_agent.runtimes.binaries import symbol_table
from fleetprof_agent.symbols.elf import debug_table
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.jobs import UnusableError
from fleetprof_client.symbolize.dwarf import Dwarf, Place
from fleetprof_client.symbolize.files import DebugFileFinder

_PF_X, _PF_W = 1, 2

Segment = tuple[int, int, int]
"""The first address of some code, the address past it, and its offset in the binary."""


class Resolver(contextlib.ExitStack):
    """`warn` hears why a file could not be used. Its frames then stay as they were."""

    def __init__(self, shelf: DebugFileFinder, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._shelf, self._warn = shelf, warn
        self._binaries: dict[str, _Binary] = {}
        self._known: dict[tuple[Frame, bool], tuple[Frame, ...]] = {}

    def resolve(self, profile: Profile) -> Profile:
        def frames_for(frame: Frame) -> tuple[Frame, ...]:
            key = (frame, profile.exact_offsets)
            if key not in self._known:
                self._known[key] = self._frames_for(*key)
            return self._known[key]

        return profile.rewritten(
            lambda stack: stack._replace(
                frames=tuple(chain.from_iterable(map(frames_for, stack.frames)))
            )
        )

    def warn_of_unused(self) -> None:
        for place in self._shelf.places_without(self._binaries):
            self._warn(f"--symbols {place} has none of the build IDs that the profile needs")

    def _frames_for(self, frame: Frame, is_exact: bool) -> tuple[Frame, ...]:
        if frame.kind is not FrameKind.NATIVE or not frame.build_id or frame.line:
            return (frame,)
        if frame.is_named and not is_exact:
            return (frame,)
        if frame.build_id not in self._binaries:
            self._binaries[frame.build_id] = self._open(frame.build_id, frame.binary)
        binary = self._binaries[frame.build_id]
        name = frame.name if frame.is_named else binary.name_at(frame.offset) or frame.name
        try:
            places = binary.places_at(frame.offset)
        except Exception as error:  # See Dwarf.
            self._warn(f"no lines for {frame.binary}: its DWARF can't be read ({error!r:.200})")
            binary.dwarf, places = None, []
        return tuple(
            frame._replace(name=inlined or name, file=file, line=line)
            for inlined, file, line in places or [Place("", "", 0)]
        )

    def _open(self, build_id: str, recorded_path: str) -> "_Binary":
        files = [self._read(path) for path in self._shelf.local_files(build_id, recorded_path)]
        if not any(file and file[1].section(".debug_info") for file in files):
            try:
                if path := self._shelf.download(build_id):
                    files.append(self._read(path))
            except (DebuginfodError, OSError) as error:
                self._warn(f"no debug file for {recorded_path}: {error}")
        try:
            return _Binary(build_id, list(filter(None, files)))
        except Exception as error:  # See Dwarf.
            self._warn(f"the files for {recorded_path} can't be read ({error!r:.200})")
            return _Binary(build_id, [])

    def _read(self, path: Path) -> tuple[BinaryIO, ElfFile] | None:
        try:
            stream = self.enter_context(path.open("rb"))
            elf = ElfFile(stream)
            elf.section(".text")
        except (OSError, UnusableError) as error:
            self._warn(f"{path} is not used: {error}")
            return None
        return stream, elf


class _Binary:
    def __init__(self, build_id: str, files: Sequence[tuple[BinaryIO, ElfFile]]) -> None:
        whole = [(stream, elf) for stream, elf in files if elf.section(".text")]
        self._code = whole[0][1].code if whole else _code_by_layout(files[0][1]) if files else []
        self._tables = [SymbolTable(symbol_table(stream)) for stream, _ in whole]
        for stream, elf in files:
            if elf.section(".symtab") and not elf.section(".text"):
                bounds = chain.from_iterable(self._code)
                self._tables.insert(0, SymbolTable(debug_table(stream, build_id, -1, *bounds)))
        with_dwarf = (stream for stream, elf in files if elf.section(".debug_info"))
        self.dwarf = next(map(Dwarf, with_dwarf), None)

    def name_at(self, offset: int) -> str:
        return next((found[0] for table in self._tables if (found := table.find(offset))), "")

    def places_at(self, offset: int) -> list[Place]:
        for start, end, code_offset in self._code:
            if self.dwarf and 0 <= offset - code_offset < end - start:
                return self.dwarf.places(offset - code_offset + start)
        return []


def _code_by_layout(debug_file: ElfFile) -> list[Segment]:
    """A debug file keeps the binary's addresses, and not its offsets. A linker puts each segment
    at the first offset that has its address's alignment. Past data, that can't be retraced.
    """
    code, offset = [], 0
    for segment in debug_file.segments:
        if segment.p_type == "PT_LOAD":
            if segment.p_flags & _PF_W:
                break
            offset += (segment.p_vaddr - offset) % max(segment.p_align, 1)
            if segment.p_flags & _PF_X:
                code.append((segment.p_vaddr, segment.p_vaddr + segment.p_memsz, offset))
            offset += segment.p_memsz
    return code
