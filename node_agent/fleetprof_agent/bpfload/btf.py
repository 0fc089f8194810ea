"""The offsets of the few kernel struct members that the programs read, from the kernel's BTF."""

import contextlib
import platform
from collections.abc import Iterator, Mapping
from ctypes import c_uint32
from pathlib import Path

from fleetprof_agent.bpfload.libbpf import library

VMLINUX_BTF = Path("/sys/kernel/btf/vmlinux")

_KIND_STRUCT, _KIND_UNION = 4, 5
_THREAD_POINTER = "uw.tp_value" if platform.machine() == "aarch64" else "fsbase"
_MEMBERS = {
    "TASK_GROUP_LEADER": "task_struct.group_leader",
    "TASK_THREAD_PID": "task_struct.thread_pid",
    "TASK_START_BOOTTIME": "task_struct.start_boottime",
    "TASK_SELF_EXEC_ID": "task_struct.self_exec_id",
    "TASK_COMM": "task_struct.comm",
    "TASK_MM": "task_struct.mm",
    "TASK_THREAD_POINTER": f"task_struct.thread.{_THREAD_POINTER}",
    "MM_START_STACK": "mm_struct.start_stack",
    "MM_END_CODE": "mm_struct.end_code",
    "MM_EXEC_VM": "mm_struct.exec_vm",
    "PID_LEVEL": "pid.level",
    "PID_NUMBERS": "pid.numbers",
    "UPID_NR": "upid.nr",
    "UPID_NS": "upid.ns",
    "PID_NAMESPACE_INUM": "pid_namespace.ns.inum",
}
OFFSET_NAMES = (*_MEMBERS, "UPID_SIZE", "HAVE_BTF")


def kernel_offsets() -> dict[str, int]:
    """The constants that task.h needs. Raises LookupError when the kernel cannot give them."""
    with _kernel_btf() as btf:
        offsets = {macro: _offset(btf, path) for macro, path in _MEMBERS.items()}
        return offsets | {"UPID_SIZE": _words(btf, _struct(btf, "upid"), 3)[2], "HAVE_BTF": 1}


def member_offsets(members: Mapping[str, str]) -> dict[str, int]:
    """Likewise for a collector's own: for each constant, the path from a struct to its member."""
    with _kernel_btf() as btf:
        return {macro: _offset(btf, path) for macro, path in members.items()}


@contextlib.contextmanager
def _kernel_btf() -> Iterator[int]:
    btf = library().btf__parse(bytes(VMLINUX_BTF), None) if VMLINUX_BTF.exists() else None
    if not btf:
        raise LookupError(f"{VMLINUX_BTF} is missing or unreadable")
    try:
        yield btf
    finally:
        library().btf__free(btf)


def _struct(btf: int, name: str) -> int:
    type_id: int = library().btf__find_by_name_kind(btf, name.encode(), _KIND_STRUCT)
    if type_id < 0:
        raise LookupError(f"the kernel's BTF has no struct {name}")
    return type_id


def _words(btf: int, type_id: int, count: int) -> list[int]:
    """A type is three words (name, info, size), and so is each member (name, type, offset)."""
    return list((c_uint32 * count).from_address(library().btf__type_by_id(btf, type_id)))


def _offset(btf: int, path: str) -> int:
    struct, *names = path.split(".")
    type_id, total = _struct(btf, struct), 0
    for name in names:
        found = _member(btf, type_id, name.encode())
        if found is None:
            raise LookupError(f"the kernel's BTF has no {path}")
        type_id, offset = found
        total += offset
    return total


def _member(btf: int, type_id: int, name: bytes) -> tuple[int, int] | None:
    """A member's type and byte offset, looking inside anonymous structs and unions too."""
    info = _words(btf, type_id, 3)[1]
    if info >> 24 & 0x1F not in (_KIND_STRUCT, _KIND_UNION):
        return None
    words = _words(btf, type_id, 3 + 3 * (info & 0xFFFF))
    for at in range(3, len(words), 3):
        name_offset, member_type, bits = words[at : at + 3]
        offset = (bits & 0xFFFFFF if info >> 31 else bits) // 8
        if not name_offset:
            if inner := _member(btf, member_type, name):
                return inner[0], offset + inner[1]
        elif library().btf__name_by_offset(btf, name_offset) == name:
            return member_type, offset
    return None
