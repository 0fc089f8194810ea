"""Names a place in a file, from the tables that are at hand.

A frame gets a name only if it lies within that function's stated size. A binary's own table comes
first, then that of its debug file. Failing both it is `file+0xoffset`: of its function's start,
where the file's unwind entries tell that. It always keeps its exact offset and its build ID, so
that names and lines can be added when the profile is read.
"""

from functools import partial
from typing import NamedTuple

from fleetprof.profiles.model import Frame, FrameKind, unnamed
from fleetprof_agent.process.binaries import Binary, BinaryCache, TableKey
from fleetprof_agent.process.files import Identity
from fleetprof_agent.symbols.debug_files import DebugFiles
from fleetprof_agent.symbols.early_frames import EarlyFrames
from fleetprof_agent.symbols.frame_cache import FrameCache
from fleetprof_agent.symbols.loader import Loader


class _File(NamedTuple):
    """What naming needs of a Binary. Unlike that, it keeps no descriptor open."""

    path: str
    identity: Identity
    debug_key: TableKey
    serial: int


class NativeSymbols:
    def __init__(
        self,
        binaries: BinaryCache,
        loader: Loader,
        debug_files: DebugFiles,
        frames: FrameCache,
        early: EarlyFrames,
    ) -> None:
        self._binaries, self._loader, self._debug_files = binaries, loader, debug_files
        self._frames, self._early = frames, early

    def frame_at(self, binary: Binary, offset: int) -> Frame:
        """It is cached, unless it is early."""
        if binary.identity is None:
            frame = Frame(unnamed(binary.path, offset), FrameKind.NATIVE, binary.path, "", offset)
            self._frames.put((binary.serial, offset), frame)
            return frame
        file = _File(binary.path, binary.identity, binary.debug_key, binary.serial)
        return self._frame_in(file, offset)

    def _frame_in(self, file: _File, offset: int) -> Frame:
        if known := self._frames.get((file.serial, offset)):
            return known
        table = self._binaries.table(file.identity)
        found = None if table is None else table.find(offset)
        is_certain = bool(found)
        if table is not None and not found:
            debug_table = self._binaries.table(file.debug_key)
            found = None if debug_table is None else debug_table.find(offset)
            is_certain = debug_table is not None or self._debug_files.was_missed(file.debug_key)
        span = None if found or table is None else table.span(offset)
        start, end = span or (offset, offset)
        name = found[0] if found else unnamed(file.path, start)
        build_id = self._loader.build_id_of(file.identity) if table is None else table.build_id
        frame = Frame(name, FrameKind.NATIVE, file.path, build_id, offset, size=end - start)
        if not is_certain:
            return self._early.tagged(frame, file.serial, partial(self._frame_in, file))
        self._frames.put((file.serial, offset), frame)
        return frame
