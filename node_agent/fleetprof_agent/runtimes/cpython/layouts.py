"""Where each version of CPython keeps what cpython.c reads, in a 64-bit build with the GIL.

The figures come from each version's headers, and a test compiles against those to check them.
"""

from typing import NamedTuple


class Layout(NamedTuple):
    """Offsets in bytes, named struct_member, unless said otherwise."""

    thread_id: int
    thread_never_null: int
    """Of a pointer in the state. In 3.10 it is `cframe`, which tells it from older versions."""
    thread_frame: int
    """In 3.11 and 3.12 it points to a _PyCFrame, which points to the frame."""
    frame_previous: int
    frame_code: int
    frame_instruction: int
    code_size: int
    """Of a code object's fixed part. From 3.11 its instructions follow."""
    code_name: int
    code_file: int
    code_lines: int
    code_first_line: int
    ascii_data: int
    compact_data: int
    cframe_frame: int = 0
    frame_entry: int = 0
    """Of `is_entry` in 3.11, and later of `owner`."""
    entry_owner: int = 0
    """The least `owner` of the links that stand for a call from C, and are no frames."""
    code_version: int = 0
    runtime_interpreters: int = 0
    """This and the next two lead to a thread's other states, which is needed only before 3.12."""
    interpreter_runtime: int = 0
    interpreter_threads: int = 0

    @property
    def frame_bytes(self) -> int:
        """No more is read, since a frame may end where its page does."""
        pointers = (self.frame_previous, self.frame_code, self.frame_instruction)
        return max(max(pointers) + 8, self.frame_entry + 1)


_3_10 = Layout(
    runtime_interpreters=32,
    interpreter_runtime=16,
    interpreter_threads=8,
    thread_id=176,
    thread_never_null=48,
    thread_frame=24,
    frame_previous=24,
    frame_code=32,
    frame_instruction=96,
    code_size=176,
    code_name=112,
    code_file=104,
    code_lines=120,
    code_first_line=40,
    ascii_data=48,
    compact_data=72,
)
_3_11 = _3_10._replace(
    runtime_interpreters=40,
    interpreter_runtime=40,
    interpreter_threads=16,
    thread_id=152,
    thread_never_null=16,
    thread_frame=56,
    cframe_frame=8,
    frame_previous=48,
    frame_instruction=56,
    frame_entry=68,
    code_size=184,
    code_name=128,
    code_file=112,
    code_lines=136,
    code_first_line=72,
)
_3_12 = _3_11._replace(
    runtime_interpreters=0,
    interpreter_runtime=0,
    interpreter_threads=0,
    thread_id=136,
    cframe_frame=0,
    frame_previous=8,
    frame_code=0,
    frame_entry=70,
    entry_owner=3,
    code_size=192,
    code_first_line=68,
    code_version=92,
    ascii_data=40,
    compact_data=56,
)
_3_13 = _3_12._replace(thread_id=152, thread_frame=72, code_size=200)
_3_14 = _3_13._replace(frame_entry=74, code_size=208)

LAYOUTS = {10: _3_10, 11: _3_11, 12: _3_12, 13: _3_13, 14: _3_14}
"""By minor version."""

DEBUG_COOKIE = b"xdebugpy"
DEBUG_VERSION, DEBUG_FREE_THREADED = 8, 16
DEBUG_OFFSETS = {
    13: {"thread_frame": 184, "thread_id": 192},
    14: {"thread_frame": 208, "thread_id": 216},
}
"""From 3.13, _PyRuntime begins with a build's own offsets. These say where it has some of ours."""
