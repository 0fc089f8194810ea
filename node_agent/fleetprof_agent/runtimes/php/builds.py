"""What the worker says of a file that holds PHP."""

from enum import IntEnum
from typing import Any, NamedTuple

MAX_PARTS = 16
LOOP_CALLERS = ("zend_execute", "zend_call_function", "zend_generator_resume")
"""The functions that start the VM's loop, execute_ex."""

Range = tuple[int, int]


class Vm(IntEnum):
    """How one handler of an opcode leads to the next, as zend_vm_kind() has it."""

    CALL = 1
    HYBRID = 4
    TAIL_CALL = 5


class Build(NamedTuple):
    """Addresses are the file's own."""

    version: str
    api: int = 0
    vm: int = 0
    """Zero if the file does not say."""
    is_thread_safe: bool = False
    globals: int = 0
    """Of executor_globals, or if it is thread-safe, of executor_globals_offset."""
    sapi_globals: int = 0
    """Likewise."""
    loop: Range = (0, 0)
    """The code of execute_ex."""
    loop_parts: tuple[Range, ...] = ()
    """The same and its cold parts, as offsets in the file."""
    loop_body: int = 0
    """An address in it at which it has its whole frame."""
    loop_frame_bytes: int = 0
    """With the return address. Zero if it is not known."""
    loop_callers: tuple[Range, ...] = ()

    @property
    def series(self) -> str:
        return ".".join(self.version.split(".")[:2])

    def in_loop(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self.loop_parts)


def unpack_build(stated: Any) -> Build:
    """The worker has read an untrusted file, so nothing is taken as it comes."""
    build = Build(**stated)
    return Build(
        str(build.version)[:32],
        int(build.api),
        int(build.vm),
        bool(build.is_thread_safe),
        int(build.globals),
        int(build.sapi_globals),
        _ranges([build.loop])[0],
        _ranges(build.loop_parts),
        int(build.loop_body),
        int(build.loop_frame_bytes),
        _ranges(build.loop_callers),
    )


def _ranges(stated: Any) -> tuple[Range, ...]:
    return tuple((int(start), int(end)) for start, end in stated[:MAX_PARTS])
