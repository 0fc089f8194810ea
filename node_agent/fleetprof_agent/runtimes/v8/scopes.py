"""Finds a function's name and start in its ScopeInfo, whose flags say which members it has."""

from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.v8.heap import Fields, Heap
from fleetprof_agent.runtimes.v8.layouts import Layout

_MAX_NAME_CHARACTERS = 256
_FLAGS, _LOCAL_COUNT, _FIXED_BYTES, _POSITIONS_BYTES = 8, 24, 32, 16
_HAS_CLASS_VARIABLE, _HAS_NAME, _HAS_INFERRED_NAME = 1 << 10, 3 << 12, 1 << 14
# From this many on, the names of its variables are in one hash table.
_MANY_LOCALS = 75
_NAMES_BYTES = 40


def read_scope(heap: Heap, layout: Layout, scope: int, literal_id: int) -> tuple[str, int]:
    """The name is empty if it has none and V8 has inferred none. The start is -1 if unknown.

    `scope` is only its name while a function is not compiled.
    """
    if not literal_id:  # A whole script.
        return "", 0
    if heap.is_string(scope):
        if name := heap.text(scope, _MAX_NAME_CHARACTERS):
            return name, -1
        raise ReadError("a function has been flushed")
    head = heap.fields(scope, _FIXED_BYTES + _POSITIONS_BYTES, heap.types.scope)
    is_new = layout.scope_has_positions_first
    flags = head.word(_FLAGS, 4) if is_new else head.small_integer(_FLAGS)
    count = head.small_integer(_LOCAL_COUNT)
    words = (count if count < _MANY_LOCALS else 1) + count + bool(flags & _HAS_CLASS_VARIABLE)
    names_at = _FIXED_BYTES + _POSITIONS_BYTES * is_new + 8 * words
    names, at = Fields(heap.memory.read_up_to(scope - 1 + names_at, _NAMES_BYTES)), 0
    name = ""
    if flags & _HAS_NAME:
        name, at = heap.text(names.word(at), _MAX_NAME_CHARACTERS), at + 16
    if flags & _HAS_INFERRED_NAME:
        name, at = name or heap.text(names.word(at), _MAX_NAME_CHARACTERS), at + 8
    return name, head.small_integer(_FIXED_BYTES) if is_new else names.small_integer(at)
