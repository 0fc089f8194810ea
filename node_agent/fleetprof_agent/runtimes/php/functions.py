"""The functions that the kernel has sent, by id, and the frames that are made of them.

A name is the same in every version and after any edit, so it leaves out the files, lines and
counters that PHP puts in the names of closures, anonymous classes and evaluated code.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.interface import FrameNamer

PHP = FrameKind("php")
UNREAD = Frame("[php]", PHP, "[php]")
"""For a function whose names were not in memory, or found no room in the ring buffer."""

MAX_FRAMES_KEPT = 20_000
LINE_MASK, FLAGS_SHIFT = 0xFFFFFFFF, 32
_TOP_LEVEL, _CLOSURE = "{main}", "{closure}"
_BYTES_PER_FUNCTION = 400
_TEXT = f"II{shared.MAX_PHP_TEXT_BYTES}s"
_FUNCTION = struct.Struct(f"=Q{_TEXT * 3}")
_PLACE_OF_EVAL = re.compile(r"\(\d+\)(?= : (?:eval\(\)'d code|runtime-created function))")


class _Function(NamedTuple):
    name: str
    file: str
    first_line: int


class Functions(FrameNamer):
    def __init__(self) -> None:
        self._by_id: dict[int, _Function] = {}
        self._frames: dict[tuple[int, int], list[Frame]] = {}

    def add_record(self, function_id: int, payload: bytes) -> int:
        if function_id in self._by_id:
            return 0
        first_line, *texts = _FUNCTION.unpack_from(payload)
        name, class_name, file = (
            (data[:length].decode(errors="backslashreplace"), "..." * bool(was_cut))
            for length, was_cut, data in (texts[:3], texts[3:6], texts[6:])
        )
        function = _Function(
            name_of("".join(class_name), "".join(name)),
            _PLACE_OF_EVAL.sub("", "".join(reversed(file))),
            first_line,
        )
        self._by_id[function_id] = function
        return _BYTES_PER_FUNCTION + len(function.name) + len(function.file)

    def is_final(self, words: Sequence[tuple[int, int]]) -> bool:
        """A later sample may bring a function that is missing."""
        return all(function_id in self._by_id for function_id, _ in words if function_id)

    def frames(
        self, image: ProcessImage | None, words: Sequence[tuple[int, int]]
    ) -> list[list[Frame]]:
        """The words are a function's id and a position. With no line, it has its declaration's."""
        known = self._frames
        return [known.get(each) or self._frame(*each) for each in words]

    def _frame(self, function_id: int, position: int) -> list[Frame]:
        if (function := self._by_id.get(function_id)) is None:
            return [UNREAD]
        if len(self._frames) >= MAX_FRAMES_KEPT:
            self._frames.clear()
        line = position & LINE_MASK or function.first_line
        shown = [Frame(function.name, PHP, file=function.file, line=line)]
        self._frames[function_id, position] = shown
        return shown


def name_of(class_name: str, function: str) -> str:
    if not function:
        # A file has the class of the method that included it.
        return _TOP_LEVEL
    # `Shop\{closure}`, and from 8.4 `{closure:Shop\Cart::total():12}`.
    if "{closure" in function:
        function = _CLOSURE
    # An anonymous class has its file, its line and a counter behind a null byte.
    class_name = class_name.partition("\0")[0]
    return f"{class_name}::{function}" if class_name else function
