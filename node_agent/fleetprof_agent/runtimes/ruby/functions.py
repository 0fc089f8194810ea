"""The functions that the kernel has sent, by id, and the frames that are made of them.

Names are those of Ruby 3.4's backtraces, in every version. But a method that `define_method` made
has its own name, and not that of its block.
"""

import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.runtimes.interface import FrameNamer
from fleetprof_agent.runtimes.ruby.lines import line_at

RUBY = FrameKind("ruby")
UNREAD = Frame("[ruby]", RUBY, "[ruby]")
"""For a function whose objects were not in memory, or found no room in the ring buffer."""

MAX_FRAMES_KEPT = 20_000
_BYTES_PER_ID, _BYTES_PER_FUNCTION = 200, 400
_POSITION_MASK = 0xFFFFFFFF
_HEAD = struct.Struct("=IIII")
_TEXT = struct.Struct(f"=II{shared.MAX_RUBY_TEXT_BYTES}s")
_TABLES_AT = _HEAD.size + shared.RUBY_TEXTS * _TEXT.size
_STATIC_LABELS = {len(each): each for each in ("<main>", "<top (required)>")}
_HANDLER = re.compile(r"^(?:(?:rescue|ensure) in )+")
_BLOCK = re.compile(r"^block(?: \(\d+ levels\))? in ")
_NOT_A_METHOD = re.compile(r"<[a-z]|singleton class$")
# How Ruby writes an anonymous class in the name of one that is inside it.
_ANONYMOUS = "#<"


class Function(NamedTuple):
    name: str
    file: str
    code_words: int
    ranks: bytes
    lines: bytes

    def frame_at(self, code_bytes: int) -> Frame:
        """The program counter is past its instruction. One that is not set gives the first line."""
        is_set = 0 < code_bytes <= 8 * self.code_words
        line = line_at(self.ranks, self.lines, (code_bytes - 1) // 8 if is_set else 0)
        return Frame(self.name, RUBY, file=self.file, line=line) if self.name else UNREAD


class Functions(FrameNamer):
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[Function, int]] = {}
        # Forked workers have the same functions under ids of their own.
        self._distinct: dict[Function, Function] = {}
        self._handlers: set[int] = set()
        self._frames: dict[tuple[int, int], list[Frame]] = {}

    def add_record(self, function_id: int, payload: bytes) -> int:
        flags, first_position, code_words, rank_bytes = _HEAD.unpack_from(payload)
        texts = _TEXT.iter_unpack(payload[_HEAD.size : _TABLES_AT])
        label, path, owner, method = (_text_of(*each) for each in texts)
        name, tables = name_of(label, owner, method, flags), payload[_TABLES_AT:]
        function = Function(name, path, code_words, tables[:rank_bytes], tables[rank_bytes:])
        if _HANDLER.match(label):
            self._handlers.add(function_id)
        if function_id in self._by_id and self._by_id[function_id][0] != function:
            self._frames.clear()  # It came without its lines before.
        size = _BYTES_PER_ID * (function_id not in self._by_id)
        if function not in self._distinct:
            size += _BYTES_PER_FUNCTION + 2 * (len(name) + len(path)) + len(tables)
        self._by_id[function_id] = self._distinct.setdefault(function, function), first_position
        return size

    def is_final(self, words: Sequence[tuple[int, int]]) -> bool:
        """A later sample may bring a function that is missing."""
        return all(not function_id or function_id in self._by_id for function_id, _ in words)

    def frames(
        self, image: ProcessImage | None, words: Sequence[tuple[int, int]]
    ) -> list[list[Frame]]:
        """The words are a function's id and a position in it.

        A `rescue` or an `ensure` has a frame of its own, which only gives its line to the next.
        """
        known = self._frames
        chain = [known.get(each) or self._frame(*each) for each in words]
        for at, (function_id, _) in enumerate(words[:-1] if self._handlers else ()):
            if function_id in self._handlers:
                (handler,), (handled,) = chain[at : at + 2]
                line = handler.line if handled.is_named else 0
                chain[at : at + 2] = [], [handled._replace(line=line)]
        return chain

    def without_stale_line(self, words: tuple[int, int], is_running: bool) -> tuple[int, int]:
        """For the innermost frame of compiled code, which sets its program counter only for a call.

        Until then the counter is an earlier call's, or an earlier frame's: mostly its last
        instruction. Such a frame gets its function's first line.
        """
        function_id, position = words
        if function_id not in self._by_id:
            return words
        function, first = self._by_id[function_id]
        is_at_end = (position - first) & _POSITION_MASK == 8 * function.code_words
        return (function_id, first) if is_running or is_at_end else words

    def _frame(self, function_id: int, position: int) -> list[Frame]:
        if function_id not in self._by_id:
            return [UNREAD]
        if len(self._frames) >= MAX_FRAMES_KEPT:
            self._frames.clear()
        function, first_position = self._by_id[function_id]
        shown = [function.frame_at((position - first_position) & _POSITION_MASK)]
        self._frames[function_id, position] = shown
        return shown


def _text_of(length: int, size: int, data: bytes) -> str:
    if not size:
        return _STATIC_LABELS.get(length, "")
    return "..." * (length > size) + data[:size].decode(errors="replace")


def name_of(label: str, owner: str, method: str, flags: int) -> str:
    """`method` is given for a C function, which has no label, and for what `define_method` made."""
    label = _HANDLER.sub("", label, count=1)
    bare = _BLOCK.sub("", label, count=1)
    within = label.removesuffix(bare)
    if method and label:
        within = "" if flags & shared.RUBY_DEFINED_BY_IT else "block in "
    elif _NOT_A_METHOD.match(bare):
        return label
    if not owner or owner.startswith(_ANONYMOUS):
        return within + (method or bare)
    return f"{within}{owner}{'.' if flags & shared.RUBY_SINGLETON else '#'}{method or bare}"
