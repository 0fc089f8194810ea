"""The Python side of one table of stacks. Its code objects go when that table does."""

from collections.abc import Sequence
from typing import Any

from fleetprof.profiles.model import Frame
from fleetprof_agent.process.mappings import ProcessImage
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes.cpython.codes import Codes
from fleetprof_agent.runtimes.cpython.finder import Interpreters
from fleetprof_agent.runtimes.cpython.interleave import weave


class PythonTable:
    def __init__(self, interpreters: Interpreters) -> None:
        self.interpreters = interpreters
        self.codes = Codes()

    def note_process(self, header: Any, image: ProcessImage) -> None:
        key = ProcessKey(header.pid, header.start_ns, header.exec_count, header.start_stack)
        self.interpreters.note(key, image)

    def add_record(self, _runtime: int, code_id: int, content: bytes) -> int:
        return self.codes.add(code_id, content)

    def interleave(
        self, image: ProcessImage | None, native: Sequence[Frame], words: Sequence[int]
    ) -> tuple[Frame, ...]:
        interpreter = self.interpreters.interpreter_of(image)
        is_loop = interpreter.is_loop if interpreter else lambda _frame: False
        words = list(words)
        del words[::3]
        flags = [position >> 32 for position in words[1::2]]
        return weave(native, is_loop, self.codes.frames(words), flags)

    def has_code_of(self, words: Sequence[int]) -> bool:
        """False while a later sample may bring a name that is missing."""
        return self.codes.has_all(words[1::3])
