"""The offsets of the few kernel struct members that the programs read, from the kernel's BTF."""

import contextlib
import mmap
import platform
from collections.abc import Iterator, Mapping
from ctypes import c_uint32
from pathlib import Path

from fleetprof_agent.bpfload.libbpf import library

VMLINUX_BTF = Path("/sys/kernel/btf/vmlinux")

_KIND_STRUCT, _KIND_UNION = 4, 5
_KINDS_OF_ALIAS = (8, 9, 10)
"""A typedef, volatile and const."""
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
    "MM_START_CODE": "mm_struct.start_code",
    "MM_END_CODE": "mm_struct.end_code",
    "MM_START_DATA": "mm_struct.start_data",
    "MM_END_DATA": "mm_struct.end_data",
    "MM_EXEC_VM": "mm_struct.exec_vm",
    "PID_LEVEL": "pid.level",
    "PID_NUMBERS": "pid.numbers",
    "UPID_NR": "upid.nr",
    "UPID_NS": "upid.ns",
    "PID_NAMESPACE_INUM": "pid_namespace.ns.inum",
}
_TREE_MEMBERS = {
    "TASK_TGID": "task_struct.tgid",
    "TASK_REAL_PARENT": "task_struct.real_parent",
    "TASK_FS": "task_struct.fs",
    "FS_ROOT": "fs_struct.root",
    "MM_TREE_ROOT": "mm_struct.mm_mt.ma_root",
    "MM_EXE_FILE": "mm_struct.exe_file",
    "MM_VDSO": "mm_struct.context.vdso",
    "VMA_START": "vm_area_struct.vm_start",
    "VMA_END": "vm_area_struct.vm_end",
    "VMA_MM": "vm_area_struct.vm_mm",
    "VMA_FLAGS": "vm_area_struct.vm_flags",
    "VMA_PAGE_OFFSET": "vm_area_struct.vm_pgoff",
    "VMA_FILE": "vm_area_struct.vm_file",
    "FILE_INODE": "file.f_inode",
    "FILE_PATH": "file.f_path",
    "FILE_DENTRY": "file.f_path.dentry",
    "FILE_USER_PATH": "backing_file.user_path file.f_path",
    "INODE_SB": "inode.i_sb",
    "INODE_NUMBER": "inode.i_ino",
    "INODE_SIZE": "inode.i_size",
    "INODE_MTIME_S": "inode.i_mtime_sec inode.__i_mtime inode.i_mtime",
    "INODE_MTIME_NS": "inode.i_mtime_nsec inode.__i_mtime.tv_nsec inode.i_mtime.tv_nsec",
    "INODE_CTIME_S": "inode.i_ctime_sec inode.__i_ctime inode.i_ctime",
    "INODE_CTIME_NS": "inode.i_ctime_nsec inode.__i_ctime.tv_nsec inode.i_ctime.tv_nsec",
    "SB_DEVICE": "super_block.s_dev",
    "SB_MAGIC": "super_block.s_magic",
    "DENTRY_PARENT": "dentry.d_parent",
    "DENTRY_SB": "dentry.d_sb",
    "DENTRY_NAME": "dentry.d_name.name",
    "DENTRY_NAME_HASH": "dentry.d_name.hash",
    "VFSMOUNT_ROOT": "vfsmount.mnt_root",
    "VFSMOUNT_SB": "vfsmount.mnt_sb",
    "MOUNT_VFSMOUNT": "mount.mnt",
    "MOUNT_PARENT": "mount.mnt_parent",
    "MOUNT_POINT": "mount.mnt_mountpoint",
}
"""For reading a process's mappings. Of several paths, the first that the kernel has counts."""
_TREE_NODES = {
    "maple_range_64.pivot": 8,
    "maple_range_64.slot": 128,
    "maple_arange_64.pivot": 8,
    "maple_arange_64.slot": 80,
}
"""The layout that vmas.c knows."""
OFFSET_NAMES = (*_MEMBERS, "UPID_SIZE", "HAVE_BTF", *_TREE_MEMBERS, "PAGE_BYTES", "HAVE_VMA_TREE")


def kernel_offsets() -> dict[str, int]:
    """The constants that task.h needs. Raises LookupError when the kernel cannot give them."""
    with _kernel_btf() as btf:
        offsets = {macro: _offset(btf, path) for macro, path in _MEMBERS.items()}
        offsets |= _tree_offsets(btf)
        return offsets | {"UPID_SIZE": _words(btf, _struct(btf, "upid"), 3)[2], "HAVE_BTF": 1}


def member_offsets(members: Mapping[str, str]) -> dict[str, int]:
    """Likewise for a collector's own: for each constant, the path from a struct to its member."""
    with _kernel_btf() as btf:
        return {macro: _offset(btf, path) for macro, path in members.items()}


def _tree_offsets(btf: int) -> dict[str, int]:
    """None at all where the kernel keeps mappings in another way. The agent then reads /proc."""
    with contextlib.suppress(LookupError):
        if all(_offset(btf, path) == offset for path, offset in _TREE_NODES.items()):
            offsets = {macro: _first_offset(btf, paths) for macro, paths in _TREE_MEMBERS.items()}
            return offsets | {"PAGE_BYTES": mmap.PAGESIZE, "HAVE_VMA_TREE": 1}
    return {}


def _first_offset(btf: int, paths: str) -> int:
    *earlier, last = paths.split()
    for path in earlier:
        with contextlib.suppress(LookupError):
            return _offset(btf, path)
    return _offset(btf, last)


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
    _, info, named = _words(btf, type_id, 3)
    if info >> 24 & 0x1F in _KINDS_OF_ALIAS:
        return _member(btf, named, name)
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
