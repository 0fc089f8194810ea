"""Reads the functions and the compiled code that the kernel has pointed out.

That happens a moment after the sample, while the process runs. So an object must still have the
serial number that the kernel saw, before it is read and after, and its function must be alive.
One that has moved is pointed out anew by the next sample that meets it.
"""

import struct

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ReadError
from fleetprof_agent.runtimes.v8.anonymous import CONTEXT_CHARACTERS, name_by_context
from fleetprof_agent.runtimes.v8.builds import Build
from fleetprof_agent.runtimes.v8.codes import Baseline, Code, Function, Maglev, Optimized, Owner
from fleetprof_agent.runtimes.v8.exits import read_returns
from fleetprof_agent.runtimes.v8.heap import Fields, Heap, small_integer, strong
from fleetprof_agent.runtimes.v8.isolates import Isolates
from fleetprof_agent.runtimes.v8.maglev import read_points
from fleetprof_agent.runtimes.v8.positions import BaselineOffsets, Position, Positions
from fleetprof_agent.runtimes.v8.scopes import read_scope
from fleetprof_agent.runtimes.v8.scripts import SCRIPT_BYTES, SCRIPT_FUNCTIONS, Script

_SHARED_BYTES, _CODE_BYTES, _WRAPPER_SHARED = 72, 64, 8
_DEBUG_INFO_SCRIPT = 24
# The last kinds of function set a class's fields. Some versions give them the class's name.
_KIND_MASK, _FIRST_INITIALIZER, _INITIALIZER = 31, 24, "<class fields>"
_WEBASSEMBLY = "<wasm>"
_INLINING = struct.Struct("<Qi4x")
_MAX_INLININGS, _MAX_LITERALS = 4096, 4096
_SCRIPTS_PER_JOB, _CHARACTERS_PER_JOB = 256, 4 << 20
# A table of stacks is replaced long before, unless one burst of records asks for this much.
_MAX_BYTES = 64 << 20
_BYTES_PER_OBJECT, _BYTES_PER_RETURN = 400, 100
# What a table may take once it is decoded, for each of its bytes.
_DECODED_BYTES = 6


class UnfinishedError(Exception):
    """The job has done its share towards this record, which is to be read again in the next."""


class Functions:
    """Those of one process. For the reader's thread. Every method raises ReadError."""

    def __init__(self, build: Build) -> None:
        self._build, self._layout, self._types = build, build.layout, build.types
        self._functions: dict[tuple[int, int], Function] = {}
        self._scripts: dict[tuple[int, int], Script] = {}
        self.unindexed: list[Script] = []
        """Scripts whose lines have yet to be read."""
        self._isolates = Isolates(build.layout)
        self.size_bytes = 0

    def read(self, heap: Heap, kind: int, pointer: int, serial: int) -> Code:
        """For a struct v8_record."""
        if self.size_bytes > _MAX_BYTES:
            raise ReadError("it has too much code")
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
        if self.size_bytes > _MAX_BYTES:
            self.unindexed.clear()
        for script in self.unindexed[:_SCRIPTS_PER_JOB]:
            before = script.size_bytes
            left -= script.index_more(heap, left)
            self.size_bytes += script.size_bytes - before
            if script.is_indexed:
                self.unindexed.remove(script)
            if left <= 0:
                break

    def _owner(self, heap: Heap, bytecode: int, length: int) -> Owner:
        isolate = self._isolates.of(heap, bytecode)
        if not isolate.is_listed:
            self.size_bytes += isolate.list_more(heap)
            raise UnfinishedError
        pointer = isolate.owner_of(bytecode)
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
        if script.is_webassembly:
            return Function(_WEBASSEMBLY, script, -1, Positions(b"", False), layout.bytecode_data)
        name, start = read_scope(heap, layout, fields.word(layout.shared_scope), literal_id)
        if fields.word(layout.shared_literal_id - 4) & _KIND_MASK >= _FIRST_INITIALIZER:
            name = _INITIALIZER
        if not name and start:
            before = script.source_before(heap, start, CONTEXT_CHARACTERS)
            name = name_by_context(before, script.module)
        name = name or f"<module {script.module}>"
        positions = Positions(self._bytecode_table(heap, fields), layout.positions_have_flags)
        self._shared(heap, pointer, serial)
        if strong(heap.element(listed, literal_id)) != pointer:
            raise ReadError("a function has been collected")
        self._isolates.of(heap, pointer).check_alive(heap, script.pointer)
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
        return heap.bytecode_in(fields.word(shared.V8_SHARED_DATA), self._layout)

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

    def _optimized(self, heap: Heap, pointer: int, serial: int) -> Code:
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
        positions = Positions(table, layout.positions_have_flags)
        kind = code.word(layout.code_flags, 4) & shared.V8_CODE_KIND_MASK
        is_maglev = kind == layout.baseline_kind + 1
        returns = {} if is_maglev else read_returns(heap, layout, data)
        self.size_bytes += _BYTES_PER_RETURN * len(returns)
        read: Code = Optimized(function, positions, inlined, returns)
        if is_maglev and layout.has_maglev:
            points = read_points(heap, layout, code, data)
            self.size_bytes += points.size_bytes
            own = heap.elements(literals, _MAX_LITERALS)
            callees |= {at: function for at, each in enumerate(own) if strong(each) == outer}
            is_for_loop = small_integer(heap.word(data, layout.deopt_loop)) >= 0
            read = Maglev(Optimized(function, positions, inlined, {}), points, callees, is_for_loop)
        if self._optimized_code(heap, pointer, serial)[1] != data:
            raise ReadError("optimized code has moved")
        return read

    def _optimized_code(self, heap: Heap, pointer: int, serial: int) -> tuple[Fields, int]:
        """With its deoptimization data."""
        code = heap.fields(pointer, _CODE_BYTES, self._types.code)
        data = code.word(self._layout.code_data)
        if heap.word(data, self._layout.deopt_serial) != serial:
            raise ReadError("optimized code has been replaced")
        return code, data
