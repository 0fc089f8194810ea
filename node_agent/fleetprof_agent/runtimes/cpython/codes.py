"""The code objects that the kernel has sent, by id, and the frames that are made of them."""

import struct
from collections.abc import Iterator, Sequence
from ctypes import c_int32
from typing import NamedTuple

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.cpython.lines import Lines

UNREAD = Frame("[python]", FrameKind.PYTHON, "[python]")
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


class Codes:
    """One thread adds, and another names."""

    def __init__(self) -> None:
        self._by_id: dict[int, _Code] = {}
        # Forked workers have the same code under ids of their own.
        self._distinct: dict[_Code, _Code] = {}
        self._decoded: dict[_Code, tuple[str, str, Lines]] = {}
        self._frames: dict[tuple[int, int], Frame | None] = {}

    def add(self, code_id: int, record: bytes) -> int:
        """Returns about how much memory that took."""
        minor, first_line, *texts = _CODE.unpack_from(record)
        name, file = (
            _Text(data[:length], width, was_cut)
            for length, width, was_cut, data in (texts[:4], texts[4:])
        )
        code = _Code(minor, first_line, name, file, record[_CODE.size :])
        size = _BYTES_PER_ID * (code_id not in self._by_id)
        if code not in self._distinct:
            size += _BYTES_PER_CODE + 2 * (len(name.data) + len(file.data) + len(code.lines))
        self._by_id[code_id] = self._distinct.setdefault(code, code)
        return size

    def has_all(self, code_ids: Sequence[int]) -> bool:
        return all(map(self._by_id.__contains__, code_ids))

    def frames(self, words: Sequence[int]) -> Iterator[Frame | None]:
        """One for each pair of words. None stands for a frame that CPython itself hides."""
        for key in zip(words[::2], words[1::2], strict=True):
            try:
                yield self._frames[key]
            except KeyError:
                yield self._frame(*key)

    def _frame(self, code_id: int, position: int) -> Frame | None:
        code = self._by_id.get(code_id)
        if code is None:
            return UNREAD
        if len(self._frames) >= MAX_FRAMES_KEPT:
            self._frames.clear()
        if code not in self._decoded:
            lines = Lines(code.minor, code.first_line, code.lines)
            self._decoded[code] = (str(code.name), str(code.file), lines)
        name, file, lines = self._decoded[code]
        line = lines.shown_at(c_int32(position).value)
        frame = Frame(name, FrameKind.PYTHON, file=file, line=line) if name else UNREAD
        shown = None if name == file == _TRAMPOLINE else frame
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
