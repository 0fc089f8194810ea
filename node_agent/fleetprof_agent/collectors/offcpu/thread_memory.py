"""Copies pages of a sleeping thread's memory, and does not stop or wake it.

A copy is good if the thread has not run since it was found, which is checked afterwards. Pages that
the kernel would have to ask a file or the process for are passed over. A copy may hang even so:
see `process/reader.py`.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import re
from collections.abc import Collection
from ctypes import c_int, c_ulong, c_void_p
from typing import NamedTuple

from fleetprof_agent.unwind.late.memory import PAGE_BYTES, Pages, SecretMemory
from fleetprof_agent.unwind.stops import Stop, StoppedError

_PRESENT_OR_SWAPPED = 3 << 62
_ADDRESS_LIMIT = 1 << 56
_STATUS_BYTES = 1 << 20
"""It lists the groups, of which there may be 65,536."""
_STATUS = re.compile(
    rb"\nState:\t(.).*\nvoluntary_ctxt_switches:\t(\d+)\nnonvoluntary_ctxt_switches:\t(\d+)",
    re.DOTALL,
)

_Span = ctypes.c_size_t * 2
_read_process = ctypes.CDLL(None, use_errno=True).process_vm_readv
_read_process.restype = ctypes.c_ssize_t
_read_process.argtypes = (c_int, c_void_p, c_ulong, c_void_p, c_ulong, c_ulong)


class SleepingThread(NamedTuple):
    pid: int
    thread: int
    switches: int
    """How often it had left a CPU when it was found."""

    def copy(self, addresses: Collection[int]) -> Pages:
        """Those of these pages that are in memory. It may hang, or raise StoppedError."""
        try:
            pages = dict(filter(None, map(self._copy_page, self._resident(addresses))))
        except OSError as error:
            self._check()
            is_ours = error.errno in (errno.EAGAIN, errno.ENOMEM)
            raise StoppedError(Stop.NO_ROOM_TO_KEEP if is_ours else Stop.MEMORY_NOT_READ) from error
        self._check()
        return pages

    def try_memory(self) -> None:
        """Returns if the process's mappings are not locked. It may hang."""
        with contextlib.suppress(StoppedError):
            self.copy([PAGE_BYTES])

    def _open(self, name: str) -> int:
        return os.open(f"/proc/{self.pid}/task/{self.thread}/{name}", os.O_RDONLY)

    def _resident(self, addresses: Collection[int]) -> list[int]:
        if not (plausible := [at for at in addresses if 0 < at < _ADDRESS_LIMIT]):
            return []
        fd = self._open("pagemap")
        try:
            entries = [os.pread(fd, 8, at // mmap.PAGESIZE * 8) for at in plausible]
        finally:
            os.close(fd)
        return [
            at
            for at, entry in zip(plausible, entries, strict=True)
            if int.from_bytes(entry, "little") & _PRESENT_OR_SWAPPED
        ]

    def _copy_page(self, address: int) -> tuple[int, SecretMemory] | None:
        page = SecretMemory()
        to, source = _Span(page.address, PAGE_BYTES), _Span(address, PAGE_BYTES)
        if _read_process(self.thread, to, 1, source, 1, 0) == PAGE_BYTES:
            return address, page
        if (code := ctypes.get_errno()) != errno.EFAULT:
            raise OSError(code, os.strerror(code))
        return None

    def _check(self) -> None:
        try:
            fd = self._open("status")
            try:
                found = _STATUS.search(os.read(fd, _STATUS_BYTES))
            finally:
                os.close(fd)
        except (FileNotFoundError, ProcessLookupError):
            found = None
        except OSError as error:
            raise StoppedError(Stop.MEMORY_NOT_READ) from error
        if not found or found[1] in b"RZX" or int(found[2]) + int(found[3]) != self.switches:
            raise StoppedError(Stop.THREAD_RAN)
