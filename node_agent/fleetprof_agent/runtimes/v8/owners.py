"""Finds the function that has a piece of bytecode, for the first stacks of a process.

Those are walked late, when their frames' closures have moved. The bytecode has not, but it points
to no function. So all functions are listed, once: an isolate's roots have a list of its scripts,
and each script a list of its functions.
"""

from array import array
from collections import deque
from contextlib import suppress

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.v8.heap import Heap, is_object, strong
from fleetprof_agent.runtimes.v8.layouts import ARRAY_DATA, Layout
from fleetprof_agent.runtimes.v8.scripts import SCRIPT_BYTES, SCRIPT_FUNCTIONS

_ROOTS_BYTES, _LIST_LENGTH, _LIST_DATA = 12 << 10, 16, 24
_MAX_ROOTS, _MAX_SCRIPTS, _MAX_FUNCTIONS = 16, 16_384, 200_000
_FUNCTIONS_PER_JOB, _SCRIPTS_PER_JOB = 4096, 1024
_BYTES_PER_FUNCTION = 100


class Owners:
    """Those of one process. For the reader's thread."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._noted: set[int] = set()
        self._roots, self._scripts, self._functions = deque[int](), deque[int](), deque[int]()
        """What has yet to be listed."""
        self._functions_left = _MAX_FUNCTIONS
        self._has_roots = False
        self._by_bytecode: dict[int, int] = {}

    @property
    def has_more(self) -> bool:
        return bool(self._roots or self._scripts or self._functions)

    @property
    def is_complete(self) -> bool:
        return self._has_roots and not self.has_more

    def note_roots(self, address: int) -> None:
        """Takes what was in the register for them, which may be anything."""
        if address and address not in self._noted and len(self._noted) < _MAX_ROOTS:
            self._noted.add(address)
            self._roots.append(address)

    def owner_of(self, bytecode: int) -> int:
        """A SharedFunctionInfo that had it when they were listed, or zero."""
        return self._by_bytecode.get(bytecode, 0)

    def list_more(self, heap: Heap) -> int:
        """Does as much as suits one job. Returns the memory that this takes."""
        before = len(self._by_bytecode)
        if self._roots:
            with suppress(ReadError):
                self._scripts += _scripts_by(heap, self._roots.popleft())
            self._has_roots |= bool(self._scripts)
        for _ in range(_SCRIPTS_PER_JOB):
            if not self._scripts or len(self._functions) >= _FUNCTIONS_PER_JOB:
                break
            with suppress(ReadError):
                self._add_functions(heap, self._scripts.popleft())
        for _ in range(min(len(self._functions), _FUNCTIONS_PER_JOB)):
            with suppress(ReadError):
                self._add_bytecode(heap, self._functions.popleft())
        return _BYTES_PER_FUNCTION * (len(self._by_bytecode) - before)

    def _add_functions(self, heap: Heap, script: int) -> None:
        listed = heap.fields(script, SCRIPT_BYTES, heap.types.script).word(SCRIPT_FUNCTIONS)
        count = min(heap.length_of(listed), self._functions_left)
        self._functions_left -= count
        self._functions += _objects(heap, listed - 1 + ARRAY_DATA, count)

    def _add_bytecode(self, heap: Heap, function: int) -> None:
        data = heap.fields(function, 16, heap.types.shared).word(shared.V8_SHARED_DATA)
        kind = heap.type_of(data)
        if kind == heap.types.code:
            self._by_bytecode[heap.word(data, self._layout.code_data)] = function
        elif kind == heap.types.bytecode:
            self._by_bytecode[data] = function


def _scripts_by(heap: Heap, roots: int) -> list[int]:
    """Their list is the one root that is a weak list of scripts."""
    for root in _objects(heap, roots, _ROOTS_BYTES // 8):
        with suppress(ReadError):
            head = heap.fields(root, _LIST_DATA, heap.types.weak_list)
            count = min(head.small_integer(_LIST_LENGTH), _MAX_SCRIPTS)
            scripts = _objects(heap, root - 1 + _LIST_DATA, count)
            if scripts and heap.type_of(scripts[0]) == heap.types.script:
                return scripts
    return []


def _objects(heap: Heap, address: int, count: int) -> list[int]:
    """Without small integers, and weak pointers that have been cleared."""
    words = map(strong, array("Q", heap.memory.read(address, 8 * count)))
    return [word for word in words if is_object(word) and word >> 32]
