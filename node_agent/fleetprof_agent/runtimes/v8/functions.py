"""Reads the functions and the compiled code that the kernel has pointed out.

That happens a moment after the sample, while the process runs. So an object must still have the
serial number that the kernel saw, before it is read and after, and its script must still list it.
One that has moved is pointed out anew by the next sample that meets it.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.v8.builds import Build
from fleetprof_agent.runtimes.v8.heap import Fields, Heap, small_integer, strong
from fleetprof_agent.runtimes.v8.owners import Owners
from fleetprof_agent.runtimes.v8.positions import NOWHERE, BaselineOffsets, Position, Positions
from fleetprof_agent.runtimes.v8.scopes import read_scope
from fleetprof_agent.runtimes.v8.scripts import SCRIPT_BYTES, SCRIPT_FUNCTIONS, Script

JAVASCRIPT = FrameKind("javascript")
UNREAD = Frame("[javascript]", JAVASCRIPT, "[javascript]")
"""For a function that was collected, or whose process ended, before it could be read."""

_SHARED_BYTES, _CODE_BYTES, _WRAPPER_SHARED = 72, 64, 8
_DEBUG_INFO_SCRIPT, _INTERPRETER_DATA_BYTECODE = 24, 8
_INLINING = struct.Struct("<Qi4x")
_MAX_INLININGS = 4096
_SCRIPTS_PER_JOB, _CHARACTERS_PER_JOB = 256, 4 << 20
_BYTES_PER_OBJECT = 400
# What a table may take once it is decoded, for each of its bytes.
_DECODED_BYTES = 6


class Code(Protocol):
    def frames(self, position: int) -> list[Frame]:
        """Leaf first, for a frame's second word."""


class Function(NamedTuple):
    name: str
    script: Script
    start: int
    """Of its source, in its script."""
    positions: Positions
    bytecode_data: int

    def frame_at(self, offset: int) -> Frame:
        """For a place in its script. Without one, it has its first line."""
        line = self.script.line_at(offset if offset >= 0 else self.start)
        return Frame(self.name, JAVASCRIPT, file=self.script.file, line=line)

    def frame_at_bytecode(self, offset: int) -> Frame:
        return self.frame_at(self.positions.at(offset).offset if offset >= 0 else -1)

    def frames(self, position: int) -> list[Frame]:
        return [self.frame_at_bytecode(position + 1 - self.bytecode_data)]


class Owner(NamedTuple):
    """The function that now has a frame's bytecode. If the frame's own has been collected since the
    sample, it is another, and seldom makes a call just where the frame stood."""

    function: Function

    def frames(self, position: int) -> list[Frame]:
        fits = self.function.positions.may_call_at(position + 1 - self.function.bytecode_data)
        return self.function.frames(position) if fits else [UNREAD]


class Baseline(NamedTuple):
    function: Function
    offsets: BaselineOffsets

    def frames(self, position: int) -> list[Frame]:
        offset, is_return = divmod(position, 2)
        return [self.function.frame_at_bytecode(self.offsets.bytecode_at(offset - is_return))]


class Optimized(NamedTuple):
    function: Function
    positions: Positions
    inlined: Sequence[tuple[Function, Position]]
    """Each call that was inlined: of which function, and from where."""
    exits: int
    """Where its calls of the deoptimizer begin."""
    is_maglev: bool

    def frames(self, position: int) -> list[Frame]:
        offset, is_return = divmod(position, 2)
        # A frame that is to be deoptimized returns to the start of its exit, after no call.
        offset -= is_return and offset < self.exits
        # Maglev gives no positions to the slow paths that follow its last.
        is_unknown = self.is_maglev and self.positions.is_past_last(offset)
        at = NOWHERE if is_unknown else self.positions.at(offset)
        frames: list[Frame] = []
        while 0 <= at.inlining < len(self.inlined) and len(frames) < len(self.inlined):
            function, call = self.inlined[at.inlining]
            frames.append(function.frame_at(at.offset))
            at = call
        return [*frames, self.function.frame_at(at.offset if at.inlining < 0 else -1)]


class Functions:
    """Those of one process. For the reader's thread. Every method raises ReadError."""

    def __init__(self, build: Build) -> None:
        self._build, self._layout, self._types = build, build.layout, build.types
        self._functions: dict[tuple[int, int], Function] = {}
        self._scripts: dict[tuple[int, int], Script] = {}
        self.unindexed: list[Script] = []
        """Scripts whose lines have yet to be read."""
        self.owners = Owners(build.layout)
        self.size_bytes = 0

    def read(self, heap: Heap, kind: int, pointer: int, serial: int) -> Code:
        """For a struct v8_record."""
        self.size_bytes += _BYTES_PER_OBJECT
        if kind == shared.V8_OPTIMIZED:
            return self._optimized(heap, pointer, serial)
        if kind == shared.V8_BYTECODE:
            return self._owner(heap, pointer, serial)
        fields = self._shared(heap, pointer, serial)
        function = self._function(heap, pointer)
        if kind == shared.V8_INTERPRETED:
            self._shared(heap, pointer, serial)
            return function
        code = heap.fields(fields.word(shared.V8_SHARED_DATA), _CODE_BYTES, self._types.code)
        table = self._table(heap, code.word(self._layout.code_positions))
        bytecode = heap.bytes_of(self._bytecode(heap, fields), self._layout.bytecode_data)
        self._shared(heap, pointer, serial)
        return Baseline(function, BaselineOffsets(table, bytecode, self._build.bytecode_sizes))

    def index_scripts(self, heap: Heap) -> None:
        """Reads as many of their lines as suits one job."""
        left = _CHARACTERS_PER_JOB
        for script in self.unindexed[:_SCRIPTS_PER_JOB]:
            before = script.size_bytes
            left -= script.index_more(heap, left)
            self.size_bytes += script.size_bytes - before
            if script.is_indexed:
                self.unindexed.remove(script)
            if left <= 0:
                break

    def _owner(self, heap: Heap, bytecode: int, length: int) -> Owner:
        pointer = self.owners.owner_of(bytecode)
        fields = heap.fields(pointer, _SHARED_BYTES, self._types.shared)
        function = self._function(heap, pointer)
        if (
            self._bytecode(heap, fields) != bytecode
            or heap.word(bytecode, shared.V8_ARRAY_LENGTH) != length
        ):
            raise ReadError("a function's bytecode has moved")
        return Owner(function)

    def _shared(self, heap: Heap, pointer: int, serial: int) -> Fields:
        fields = heap.fields(pointer, _SHARED_BYTES, self._types.shared)
        if self._serial_of(heap, fields) != serial:
            raise ReadError("a function has moved")
        return fields

    def _serial_of(self, heap: Heap, fields: Fields) -> int:
        """As `v8_read_shared` has it."""
        layout = self._layout
        if layout.shared_unique_id:
            return fields.word(layout.shared_unique_id, 4)
        script_id = heap.word(fields.word(layout.shared_script), shared.V8_SCRIPT_ID)
        return script_id + fields.word(layout.shared_literal_id, 4)

    def _function(self, heap: Heap, pointer: int) -> Function:
        fields = heap.fields(pointer, _SHARED_BYTES, self._types.shared)
        serial = self._serial_of(heap, fields)
        if known := self._functions.get((pointer, serial)):
            return known
        layout, literal_id = self._layout, fields.word(self._layout.shared_literal_id, 4)
        script, listed = self._script(heap, fields.word(layout.shared_script))
        name, start = read_scope(heap, layout, fields.word(layout.shared_scope), literal_id)
        name = name or f"<{'anonymous' if start else 'module'} {script.module}>"
        positions = Positions(self._bytecode_table(heap, fields), layout.positions_have_flags)
        self._shared(heap, pointer, serial)
        if strong(heap.element(listed, literal_id)) != pointer:
            raise ReadError("a function has been collected")
        function = Function(name, script, start, positions, layout.bytecode_data)
        self._functions[pointer, serial] = function
        self.size_bytes += _BYTES_PER_OBJECT + len(name)
        return function

    def _script(self, heap: Heap, pointer: int) -> tuple[Script, int]:
        """With its list of functions."""
        if heap.type_of(pointer) == self._types.debug_info:
            pointer = heap.word(pointer, _DEBUG_INFO_SCRIPT)
        fields = heap.fields(pointer, SCRIPT_BYTES, self._types.script)
        key = (pointer, fields.word(shared.V8_SCRIPT_ID))
        if key not in self._scripts:
            script = Script(heap, pointer, fields)
            # A young script's name is young too, and moves at each minor collection.
            again = heap.fields(pointer, SCRIPT_BYTES, self._types.script)
            if Script(heap, pointer, again).file != script.file:
                raise ReadError("a script's name has moved")
            self._scripts[key] = script
            self.unindexed.append(script)
            self.size_bytes += _BYTES_PER_OBJECT + len(script.file)
        return self._scripts[key], fields.word(SCRIPT_FUNCTIONS)

    def _bytecode(self, heap: Heap, fields: Fields) -> int:
        """Zero if it has been flushed."""
        data = fields.word(shared.V8_SHARED_DATA)
        if heap.type_of(data) == self._types.code:
            data = heap.word(data, self._layout.code_data)
        if heap.type_of(data) == self._types.interpreter_data:
            data = heap.word(data, _INTERPRETER_DATA_BYTECODE)
        return data if heap.type_of(data) == self._types.bytecode else 0

    def _bytecode_table(self, heap: Heap, fields: Fields) -> bytes:
        """Empty for a function that V8 has compiled without one, as it does some of Node's."""
        bytecode = self._bytecode(heap, fields)
        table = bytecode and heap.word(bytecode, self._layout.bytecode_positions)
        return self._table(heap, table)

    def _table(self, heap: Heap, pointer: int) -> bytes:
        if heap.type_of(pointer) not in (self._types.bytes, self._types.trusted_bytes):
            return b""
        table = heap.bytes_of(pointer)
        self.size_bytes += _DECODED_BYTES * len(table)
        return table

    def _optimized(self, heap: Heap, pointer: int, serial: int) -> Optimized:
        layout = self._layout
        code, data = self._optimized_code(heap, pointer, serial)
        outer = heap.word(data, layout.deopt_shared)
        outer = heap.word(outer, _WRAPPER_SHARED) if layout.shared_is_wrapped else outer
        function = self._function(heap, outer)
        literals = heap.word(data, layout.deopt_literals)
        calls = self._table(heap, heap.word(data, layout.deopt_inlinings))
        if len(calls) % _INLINING.size or len(calls) > _MAX_INLININGS * _INLINING.size:
            raise ReadError("optimized code has moved")
        callees = {-1: function}
        inlined = []
        for position, index in _INLINING.iter_unpack(calls):
            if index not in callees:
                callees[index] = self._function(heap, strong(heap.element(literals, index)))
            inlined.append((callees[index], Position.unpack(position)))
        table = self._table(heap, code.word(layout.code_positions))
        exits = small_integer(heap.word(data, layout.deopt_exits))
        if self._optimized_code(heap, pointer, serial)[1] != data:
            raise ReadError("optimized code has moved")
        kind = code.word(layout.code_flags, 4) & shared.V8_CODE_KIND_MASK
        positions = Positions(table, layout.positions_have_flags)
        return Optimized(function, positions, inlined, exits, kind == layout.baseline_kind + 1)

    def _optimized_code(self, heap: Heap, pointer: int, serial: int) -> tuple[Fields, int]:
        """With its deoptimization data."""
        code = heap.fields(pointer, _CODE_BYTES, self._types.code)
        data = code.word(self._layout.code_data)
        if heap.word(data, self._layout.deopt_serial) != serial:
            raise ReadError("optimized code has been replaced")
        return code, data
