"""Where each version of V8 keeps what is read. Offsets are in bytes from an object's start.

A build states some of these in its `v8dbg_*` symbols, which must agree with the table. The rest
are in V8's `src/objects/*.tq`. The tests compare what they lead to with V8's own stack traces.
"""

from collections.abc import Mapping
from typing import NamedTuple

ARRAY_DATA = 16
"""Of any array's elements."""
PAGE_BYTES = 256 << 10


class Layout(NamedTuple):
    node: int
    """The release of Node.js that has this version."""

    function_shared: int
    vector_slot: int
    """Of the feedback vector in a baseline frame, in words below its frame pointer."""
    baseline_kind: int
    regexp_kind: int
    regexp_frame: int

    shared_scope: int
    shared_script: int
    shared_literal_id: int
    shared_unique_id: int
    """Zero if it has none."""
    scope_has_positions_first: bool
    """Before, its flags were a small integer, and its positions came after its names."""

    bytecode_positions: int
    bytecode_data: int
    positions_have_flags: bool
    """An entry's first number has two bits of flags, where it had a sign."""

    stream_bytes: int
    """Of the header before a piece of compiled code."""
    code_data: int
    """Baseline code's bytecode, or optimized code's deoptimization data."""
    code_positions: int
    code_flags: int
    code_size: int

    deopt_literals: int
    """The members that follow are at fixed distances from it."""
    shared_is_wrapped: bool
    has_maglev: bool
    """Node.js uses it, and its tables are as `maglev.py` has them."""
    builtin_entry_bytes: int
    way_to_heap: tuple[int, ...]
    """From the start of a page to the Heap that owns it: the offset of each pointer to follow."""

    @property
    def deopt_loop(self) -> int:
        return self.deopt_literals + 8

    @property
    def deopt_serial(self) -> int:
        return self.deopt_literals + 24

    @property
    def deopt_shared(self) -> int:
        return self.deopt_literals + 32

    @property
    def deopt_inlinings(self) -> int:
        return self.deopt_literals + 40

    @property
    def deopt_exits(self) -> int:
        return self.deopt_literals + 48

    def agrees_with(self, stated: Mapping[str, int]) -> bool:
        """`stated` has the values of a build's `v8dbg_*` symbols, without that prefix."""
        expected = {
            "TaggedSize": 8,
            "class_JSFunction__shared__SharedFunctionInfo": self.function_shared,
            "class_SharedFunctionInfo__flags__int": self.shared_literal_id - 4,
            "class_BytecodeArray__data__uintptr_t": self.bytecode_data,
            "class_InstructionStream__instruction_start__uintptr_t": self.stream_bytes,
            "CodeKindBaseline": self.baseline_kind,
            "frametype_IrregexpFrame": self.regexp_frame,
            "DeoptimizationDataLiteralArrayIndex": (self.deopt_literals - ARRAY_DATA) // 8,
            "DeoptimizationDataInliningPositionsIndex": (self.deopt_inlinings - ARRAY_DATA) // 8,
            "off_fp_bytecode_offset": -40,
        }
        return all(stated.get(name) == value for name, value in expected.items())


_11_3 = Layout(
    node=20,
    function_shared=24,
    vector_slot=5,
    baseline_kind=11,
    regexp_kind=3,
    regexp_frame=27,
    shared_scope=16,
    shared_script=32,
    shared_literal_id=52,
    shared_unique_id=0,
    scope_has_positions_first=False,
    bytecode_positions=32,
    bytecode_data=54,
    positions_have_flags=False,
    stream_bytes=16,
    code_data=16,
    code_positions=24,
    code_flags=48,
    code_size=56,
    deopt_literals=32,
    shared_is_wrapped=False,
    has_maglev=False,
    builtin_entry_bytes=32,
    way_to_heap=(16,),
)
_12_4 = _11_3._replace(
    node=22,
    function_shared=32,
    vector_slot=6,
    baseline_kind=10,
    regexp_frame=29,
    shared_unique_id=56,
    bytecode_positions=24,
    bytecode_data=64,
    stream_bytes=32,
    code_data=8,
    code_positions=16,
    code_size=52,
    builtin_entry_bytes=12,
    way_to_heap=(8, 24),
)
_13_6 = _12_4._replace(
    node=24,
    regexp_frame=31,
    shared_scope=24,
    shared_script=40,
    shared_literal_id=60,
    shared_unique_id=64,
    scope_has_positions_first=True,
    code_flags=52,
    code_size=56,
    deopt_literals=40,
    shared_is_wrapped=True,
    has_maglev=True,
    way_to_heap=(8, 64),
)
_14_6 = _13_6._replace(
    node=26, baseline_kind=11, regexp_kind=4, regexp_frame=23, positions_have_flags=True
)

LAYOUTS = {(11, 3): _11_3, (12, 4): _12_4, (13, 6): _13_6, (14, 6): _14_6}
"""By V8's major and minor version."""

TYPES = {
    "bytecode": "BytecodeArray__BYTECODE_ARRAY_TYPE",
    "bytes": "ByteArray__BYTE_ARRAY_TYPE",
    "code": "Code__CODE_TYPE",
    "debug_info": "DebugInfo__DEBUG_INFO_TYPE",
    "interpreter_data": "InterpreterData__INTERPRETER_DATA_TYPE",
    "scope": "ScopeInfo__SCOPE_INFO_TYPE",
    "script": "Script__SCRIPT_TYPE",
    "shared": "SharedFunctionInfo__SHARED_FUNCTION_INFO_TYPE",
    "weak_list": "WeakArrayList__WEAK_ARRAY_LIST_TYPE",
    "trusted_bytes": "TrustedByteArray__TRUSTED_BYTE_ARRAY_TYPE",
}
"""The members of `heap.Types`, and the symbols that give them, after `v8dbg_type_`."""
