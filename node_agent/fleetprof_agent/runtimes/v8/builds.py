"""One build of V8, from what the worker found in its file."""

import re
from array import array
from bisect import bisect_right
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.adoption import UnsupportedError
from fleetprof_agent.runtimes.v8.heap import Types
from fleetprof_agent.runtimes.v8.layouts import LAYOUTS

# Their time is that of the function which they run, as the time in its compiled code would be.
_PART_OF_FUNCTION = re.compile(
    "InterpreterEntryTrampoline.*|BaselineOutOfLinePrologue|BaselineLeaveFrame"
)


class Build:
    """Raises UnsupportedError, or any error of a malformed `inspected`."""

    def __init__(self, inspected: dict[str, Any]) -> None:
        major, minor = map(int, inspected["version"])
        if (major, minor) not in LAYOUTS:
            raise UnsupportedError(f"V8 {major}.{minor}")
        if "builtins" not in inspected:
            raise UnsupportedError(f"a build of V8 {major}.{minor} with an unknown layout")
        self.layout = LAYOUTS[major, minor]
        self.types = Types(**{name: int(it) for name, it in inspected["types"].items()})
        self.bytecode_sizes = [bytes.fromhex(inspected["bytecode_sizes"][at]) for at in range(3)]

        builtins = inspected["builtins"]
        self.builtins_start, self.builtins_bytes = int(builtins["start"]), int(builtins["bytes"])
        self.builtins_sample = bytes.fromhex(builtins["sample"])
        """Their first bytes, by which a copy is known."""
        self._first_handler = int(builtins["first_handler"])
        self._prologues = [
            shared.v8_prologue(*builtins[name]) for name in ("interpreter", "baseline")
        ]
        self._offsets = array("I", builtins["offsets"])
        self._names = builtins["names"]

    def for_kernel(self, pid: int, salt: int, bias: int) -> Any:
        """A struct v8_build."""
        layout = (getattr(self.layout, name, 0) for name, _ in shared.v8_layout._fields_)
        builtins = shared.v8_builtins(
            self.builtins_start + bias, self.builtins_bytes, self._first_handler, *self._prologues
        )
        return shared.v8_build(pid, salt, shared.v8_layout(*layout), builtins)

    def builtin_at(self, offset: int) -> str | None:
        """As its symbol has it. None for the interpreter's own code."""
        index = bisect_right(self._offsets, offset) - 1
        if offset >= self._first_handler or not 0 <= index < len(self._names):
            return None
        name = str(self._names[index])
        return None if _PART_OF_FUNCTION.fullmatch(name) else f"Builtins_{name}"
