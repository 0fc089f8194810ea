"""The code objects that the kernel has sent, by id, and the frames that are made of them.

CPython reuses their addresses, so an id is made of more: from 3.12 a serial number, and before that
a hash of the name, the file and the lines. Names, files and line tables are cut to a fixed size.
"""

import struct
from collections.abc import Sequence
from ctypes import c_int32
from typing import NamedTuple

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.cpython.lines import Lines
from fleetprof_agent.runtimes.interface import FrameNamer

PYTHON = FrameKind("python")
UNREAD = Frame("[python]", PYTHON, "[python]")
"""For a code object that was not in memory, or found no room in the ring buffer."""

MAX_FRAMES_KEPT = 20_000
_BYTES_PER_ID, _BYTES_PER_CODE = 120, 600
_TEXT = f"III4x{shared.PYTHON_TEXT_ROOM}s"
_CODE = struct.Struct(f"=II{_TEXT}{_TEXT}")
# From 3.13 a call to a class may put a frame of this name and file below its __init__.
_TRAMPOLINE = "__init__"


class _Text(NamedTuple):
    data: bytes
    width: int
    was_cut: int

    def __str__(self) -> str:
        return "..." * bool(self.was_cut) + _decode(self.data, self.width)


class _Code(NamedTuple):
    minor: int
    first_line: int
    name: _Text
    file: _Text
    lines: bytes


class Codes(FrameNamer):
    def __init__(self) -> None:
        self._by_id: dict[int, _Code] = {}
        # Forked workers have the same code under ids of their own.
        self._distinct: dict[_Code, _Code] = {}
        self._decoded: dict[_Code, tuple[str, str, Lines]] = {}
        self._frames: dict[tuple[int, int], list[Frame]] = {}

    def add_record(self, code_id: int, payload: bytes) -> int:
        minor, first_line, *texts = _CODE.unpack_from(payload)
        name, file = (
            _Text(data[:length], width, was_cut)
            for length, width, was_cut, data in (texts[:4], texts[4:])
        )
        code = _Code(minor, first_line, name, file, payload[_CODE.size :])
        size = _BYTES_PER_ID * (code_id not in self._by_id)
        if code not in self._distinct:
            size += _BYTES_PER_CODE + 2 * (len(name.data) + len(file.data) + len(code.lines))
        self._by_id[code_id] = self._distinct.setdefault(code, code)
        return size

    def is_final(self, words: Sequence[tuple[int, int]]) -> bool:
        """A later sample may bring a code object that is missing."""
        return all(code_id in self._by_id for code_id, _ in words)

    def frames(
        self, image: ProcessImage | None, words: Sequence[tuple[int, int]]
    ) -> list[list[Frame]]:
        """The words are a code object's id and a position in it."""
        known = self._frames
        return [known.get(each) or self._frame(*each) for each in words]

    def _frame(self, code_id: int, position: int) -> list[Frame]:
        code = self._by_id.get(code_id)
        if code is None:
            return [UNREAD]
        if len(self._frames) >= MAX_FRAMES_KEPT:
            self._frames.clear()
        if code not in self._decoded:
            lines = Lines(code.minor, code.first_line, code.lines)
            self._decoded[code] = (str(code.name), str(code.file), lines)
        name, file, lines = self._decoded[code]
        line = lines.shown_at(c_int32(position).value)
        frame = Frame(name, PYTHON, file=file, line=line) if name else UNREAD
        shown = [] if name == file == _TRAMPOLINE else [frame]
        self._frames[code_id, position] = shown
        return shown


def _decode(data: bytes, width: int) -> str:
    """A str holds code points, not UTF-16: a surrogate in it is never half of a pair."""
    if width == 1:
        return data.decode("latin-1")
    if width not in (2, 4):
        return ""
    points = memoryview(data[: len(data) // width * width]).cast("H" if width == 2 else "I")
    text = "".join(chr(point) if point <= 0x10FFFF else "\ufffd" for point in points)
    return text.encode(errors="backslashreplace").decode()
