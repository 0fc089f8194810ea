"""Takes hold of a file that another process has mapped, without entering its filesystem.

A process can map a file from a FUSE server that never answers, hold a lease on it, or put a FIFO
at its path. So files are held by O_PATH descriptors, which open nothing; paths are walked only
through the kernel's cache; and attributes are the cached ones. The worker does the real open.

/proc/PID/map_files gives the file that is really mapped, even if it was deleted or replaced. That
takes CAP_SYS_ADMIN or CAP_CHECKPOINT_RESTORE; without them the path is tried under the process's
root, and only the same device and inode will do.
"""

import ctypes
import errno
import os
import stat
import struct
import sys
from typing import NamedTuple

_libc = ctypes.CDLL(None, use_errno=True)

_AT_EMPTY_PATH = 0x1000
_AT_STATX_DONT_SYNC = 0x4000
_STATX_WANTED = 0x17FF  # The basic ones, and the mount's id.
# Of struct statx: mode, inode, size, ctime, mtime, the device's major and minor, and the mount.
_STATX = struct.Struct("=28xH2xQQ48xqI4xqI4x8xIIQ104x")

_SYS_OPENAT2 = 437  # The same on x86-64 and aarch64.
_RESOLVE_NO_MAGICLINKS = 0x02
_RESOLVE_NO_SYMLINKS = 0x04
_RESOLVE_IN_ROOT = 0x10
_RESOLVE_CACHED = 0x20
_MAX_WALKS = 8
# proc, sysfs, debugfs, tracefs, securityfs, bpf, and both cgroup versions.
_KERNEL_FILESYSTEMS = frozenset(
    {0x9FA0, 0x62656572, 0x64626720, 0x74726163, 0x73636673, 0xCAFE4A11, 0x27E0EB, 0x63677270}
)


class Identity(NamedTuple):
    """One version of one file, as the kernel tells it. A build ID is only what a file claims."""

    device: int
    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    def same_content(self, other: "Identity") -> bool:
        """Leaves out `changed_ns`, which also moves when the file is deleted or renamed."""
        return self[:4] == other[:4]


class Facts(NamedTuple):
    identity: Identity
    mode: int
    mount_id: int


class Descriptor:
    """Closes with its last reference, so no thread can close it under another that uses it."""

    __slots__ = ("fd",)

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __del__(self, close=os.close) -> None:  # type: ignore[no-untyped-def]
        close(self.fd)


class MappedFile(NamedTuple):
    """What a line of /proc/PID/maps says of a file."""

    start: int
    end: int
    device: int
    inode: int
    path: bytes


Held = tuple[Descriptor, Identity]


def hold(proc_fd: int, mapped: MappedFile) -> Held | None:
    """The regular file behind a mapping of the process whose /proc folder is `proc_fd`."""
    found = hold_link(proc_fd, link_to(mapped.start, mapped.end))
    if found is None:
        return _hold_by_path(proc_fd, mapped)
    # The range may have been mapped anew since it was listed. On overlayfs, maps and stat can
    # give different numbers for one file, and then the path has to agree.
    if found[1].inode != mapped.inode and path_of(found[0]) != mapped.path:
        return None
    return found


def _hold_by_path(proc_fd: int, mapped: MappedFile) -> Held | None:
    """For an agent that may not follow map_files, and a process that has just gone."""
    # A process that is chrooted in our own mount namespace has its paths listed from our root.
    for root_path in ("root", "/"):
        try:
            root = Descriptor(os.open(root_path, os.O_PATH, dir_fd=proc_fd))
        except OSError:
            continue
        found = hold_under(root, mapped.path)
        if found and found[1][:2] == (mapped.device, mapped.inode):
            return found
    return None


def link_to(start: int, end: int) -> str:
    return f"map_files/{start:x}-{end:x}"


def hold_link(proc_fd: int, link: str) -> Held | None:
    """The regular file that one of a process's links leads to."""
    try:
        return _if_regular(Descriptor(os.open(link, os.O_PATH, dir_fd=proc_fd)))
    except OSError:
        return None


def hold_under(root: Descriptor, path: bytes) -> Held | None:
    """Whichever regular file is at this path now."""
    try:
        return _if_regular(open_inside(root, path, only_cached=True))
    except OSError:
        return None


def own_root() -> Descriptor:
    return Descriptor(os.open("/", os.O_PATH))


def open_inside(
    root: Descriptor, path: bytes, follows_links: bool = False, only_cached: bool = False
) -> Descriptor:
    """An O_PATH descriptor, as if `root` were "/". A link that is not followed is itself held.

    Unless `only_cached`, it waits for the filesystem, which only the worker's child may do.
    """
    flags = os.O_PATH | os.O_CLOEXEC | (0 if follows_links else os.O_NOFOLLOW)
    resolve = _RESOLVE_IN_ROOT | (_RESOLVE_NO_MAGICLINKS if follows_links else _RESOLVE_NO_SYMLINKS)
    how = struct.pack("=QQQ", flags, 0, resolve | (_RESOLVE_CACHED if only_cached else 0))
    for _ in range(_MAX_WALKS):
        fd = _libc.syscall(
            ctypes.c_long(_SYS_OPENAT2),
            ctypes.c_long(root.fd),
            path,
            how,
            ctypes.c_size_t(len(how)),
        )
        if fd >= 0:
            return Descriptor(fd)
        # The kernel gives up if anything on the host was renamed or mounted meanwhile.
        if ctypes.get_errno() != errno.EAGAIN:
            break
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def describe(held: Descriptor) -> Facts | None:
    buffer = ctypes.create_string_buffer(_STATX.size)
    flags = _AT_EMPTY_PATH | _AT_STATX_DONT_SYNC
    if _libc.statx(held.fd, b"", flags, _STATX_WANTED, buffer) != 0:
        return None
    mode, inode, size, ctime_s, ctime_ns, mtime_s, mtime_ns, *device, mount = _STATX.unpack(buffer)
    times_ns = (mtime_s * 10**9 + mtime_ns, ctime_s * 10**9 + ctime_ns)
    return Facts(Identity(os.makedev(*device), inode, size, *times_ns), mode, mount)


def is_on_kernel_filesystem(held: Descriptor) -> bool:
    """Such as /proc and /sys, where reading a "regular file" can do anything. It may wait."""
    buffer = ctypes.create_string_buffer(256)
    if _libc.fstatfs(held.fd, buffer) != 0:
        return False
    return int.from_bytes(buffer.raw[:4], sys.byteorder) in _KERNEL_FILESYSTEMS


def _if_regular(held: Descriptor) -> Held | None:
    facts = describe(held)
    return (held, facts.identity) if facts and stat.S_ISREG(facts.mode) else None


def path_of(held: Descriptor) -> bytes | None:
    try:
        return os.readlink(b"/proc/self/fd/%d" % held.fd)
    except OSError:
        return None
