"""An isolate's list of its scripts, which says what is alive and whose a piece of bytecode is.

An object that has been collected may look whole for long, while what it points to has been
replaced. But the collector clears its place in that list at once. The list is one of the isolate's
roots, and the page that an object lies on leads to its isolate.
"""

from array import array
from collections import deque
from contextlib import suppress

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.v8.heap import Heap, is_object, strong, weak
from fleetprof_agent.runtimes.v8.layouts import ARRAY_DATA, PAGE_BYTES, Layout
from fleetprof_agent.runtimes.v8.scripts import SCRIPT_BYTES, SCRIPT_FUNCTIONS

# An isolate holds its Heap this far in, and one of the Heap's first words points back.
_HEAP_IN_ISOLATE, _HEAP_WORDS = range(32 << 10, 128 << 10), 16
_ROOTS, _LIST_LENGTH, _LIST_DATA = 1536, 16, 24
_MAX_ISOLATES, _MAX_SCRIPTS, _MAX_FUNCTIONS = 256, 1 << 17, 200_000
_FUNCTIONS_PER_JOB, _SCRIPTS_PER_JOB = 4096, 1024
_BYTES_PER_FUNCTION = 100


class Isolate:
    """For the reader's thread. Every method raises ReadError."""

    def __init__(self, heap: Heap, layout: Layout, address: int) -> None:
        self._layout = layout
        self._root = _root_of_scripts(heap, address)
        self._indexes: dict[int, int] = {}
        """Where scripts were last seen in the list."""
        self._scripts: deque[int] | None = None
        self._functions = deque[int]()
        """Those of each that have yet to be listed."""
        self._functions_left = _MAX_FUNCTIONS
        self._owners: dict[int, int] = {}

    def check_alive(self, heap: Heap, script: int) -> None:
        data, count = _extent(heap, heap.memory.number(self._root))
        index = self._indexes.get(script, count)
        if index < count and heap.memory.number(data + 8 * index) == weak(script):
            return
        try:
            self._indexes[script] = _words(heap, data, count).index(weak(script))
        except ValueError:
            raise ReadError("a script has been collected") from None

    @property
    def is_listed(self) -> bool:
        return self._scripts is not None and not self._scripts and not self._functions

    def owner_of(self, bytecode: int) -> int:
        """The SharedFunctionInfo that had it when they were listed, or zero."""
        return self._owners.get(bytecode, 0)

    def list_more(self, heap: Heap) -> int:
        """Bytecode points to no function, so all are listed, once. This does as much as suits one
        job, and returns the memory that it takes."""
        if self._scripts is None:
            self._scripts = deque()
            self._scripts += _objects(heap, *_extent(heap, heap.memory.number(self._root)))
        for _ in range(_SCRIPTS_PER_JOB):
            if not self._scripts or len(self._functions) >= _FUNCTIONS_PER_JOB:
                break
            with suppress(ReadError):
                self._add_functions(heap, self._scripts.popleft())
        before = len(self._owners)
        for _ in range(min(len(self._functions), _FUNCTIONS_PER_JOB)):
            with suppress(ReadError):
                self._add_bytecode(heap, self._functions.popleft())
        return _BYTES_PER_FUNCTION * (len(self._owners) - before)

    def _add_functions(self, heap: Heap, script: int) -> None:
        listed = heap.fields(script, SCRIPT_BYTES, heap.types.script).word(SCRIPT_FUNCTIONS)
        count = min(heap.length_of(listed), self._functions_left)
        self._functions_left -= count
        self._functions += _objects(heap, listed - 1 + ARRAY_DATA, count)

    def _add_bytecode(self, heap: Heap, function: int) -> None:
        data = heap.fields(function, 16, heap.types.shared).word(shared.V8_SHARED_DATA)
        if bytecode := heap.bytecode_in(data, self._layout):
            self._owners[bytecode] = function


class Isolates:
    """Those of one process."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._by_address: dict[int, Isolate] = {}

    def of(self, heap: Heap, pointer: int) -> Isolate:
        """Raises ReadError."""
        at = pointer - pointer % PAGE_BYTES
        for offset in self._layout.way_to_heap:
            at = heap.memory.number(at + offset)
        words = _words(heap, at, _HEAP_WORDS)
        address = next((word for word in words if at - word in _HEAP_IN_ISOLATE), None)
        if address is None:
            raise ReadError("a page has been freed")
        if address not in self._by_address:
            if len(self._by_address) >= _MAX_ISOLATES:
                self._by_address.clear()
            self._by_address[address] = Isolate(heap, self._layout, address)
        return self._by_address[address]


def _root_of_scripts(heap: Heap, isolate: int) -> int:
    """The address of the one root that is a weak list of scripts. It is among the last."""
    for index, root in reversed(list(enumerate(_words(heap, isolate, _ROOTS)))):
        with suppress(ReadError):
            data, count = _extent(heap, root)
            scripts = _objects(heap, data, min(count, 64))
            if scripts and heap.type_of(scripts[0]) == heap.types.script:
                return isolate + 8 * index
    raise ReadError("an isolate has no scripts")


def _extent(heap: Heap, weak_list: int) -> tuple[int, int]:
    """Where its elements begin, and their number."""
    count = heap.fields(weak_list, _LIST_DATA, heap.types.weak_list).small_integer(_LIST_LENGTH)
    return weak_list - 1 + _LIST_DATA, min(count, _MAX_SCRIPTS)


def _words(heap: Heap, address: int, count: int) -> "array[int]":
    return array("Q", heap.memory.read(address, 8 * count))


def _objects(heap: Heap, address: int, count: int) -> list[int]:
    """Without small integers, and weak pointers that have been cleared."""
    words = map(strong, _words(heap, address, count))
    return [word for word in words if is_object(word) and word >> 32]
