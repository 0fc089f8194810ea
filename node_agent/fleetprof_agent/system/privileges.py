"""The system calls that lower the calling thread's privileges, which Python lacks."""

import ctypes
import os
import struct

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)


def prctl(option: int, value: int) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))), f"prctl {option}")


def forbid_new_privileges() -> None:
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def set_capabilities(effective: int, permitted: int) -> None:
    """Takes bit masks. It empties the inheritable set, and with it the ambient one."""
    header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITY_VERSION_3, 0))
    halves = [
        (mask >> shift) % (1 << 32) for shift in (0, 32) for mask in (effective, permitted, 0)
    ]
    _check(_libc.capset(header, struct.pack("=6I", *halves)), "setting capabilities")


def _check(result: int, action: str) -> None:
    if result:
        code = ctypes.get_errno()
        raise OSError(code, f"{action}: {os.strerror(code)}")
