"""Names the code that the JVM generates for itself, as the JVM does."""

import re
import struct

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.process.memory import ProcessMemory, ReadError

_MAX_STUBS = 1024
# The next of a StubCodeDesc, its name, start and end. Java 8 has an index among them.
_DESCRIPTION, _OLD_DESCRIPTION = struct.Struct("<Q8xQQQ"), struct.Struct("<Q8xQ8xQQ")
# What later releases have put around the names of the same stubs.
_DECORATION = re.compile(r"^(C[12]|Shared) Runtime |_blob$| \(.*\)$|^_+")


class StubNames:
    """One JVM's. A blob has a name, but some hold many routines, which are named in a list."""

    def __init__(self, list_at: int | None, version: int, call_stub_return: int) -> None:
        self._list_at, self._layout = list_at, _OLD_DESCRIPTION if version == 8 else _DESCRIPTION
        self._first, self._call_stub_return = 0, call_stub_return
        self._routines: list[tuple[int, int, int]] = []

    def frame_at(self, memory: ProcessMemory, address: int, blob_name_at: int) -> Frame:
        """Raises ReadError."""
        if address == self._call_stub_return:  # Every thread has it, so it must not need the list.
            return _frame("call_stub")
        self._read_routines(memory)
        names = (name for name, start, end in self._routines if start <= address < end)
        name = memory.c_string(next(names, 0) or memory.number(blob_name_at)).decode("latin-1")
        if not (name := _DECORATION.sub("", name)) or not name.isprintable():
            raise ReadError("a stub has no name")
        return _frame(name)

    def _read_routines(self, memory: ProcessMemory) -> None:
        """The list grows at its head: some routines are made only once a compiler has started."""
        if not self._list_at or (first := memory.number(self._list_at)) == self._first:
            return
        routines, following = list[tuple[int, int, int]](), first
        while following and len(routines) < _MAX_STUBS:
            following, name, start, end = memory.unpack(self._layout, following)
            routines.append((name, start, end))
        # The newest has no end until it is finished.
        self._first, self._routines = first * all(end for *_, end in routines[:1]), routines


def _frame(name: str) -> Frame:
    return Frame(name, FrameKind.NATIVE, "[jvm]")
