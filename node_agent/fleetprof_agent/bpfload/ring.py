"""Reads a BPF ring buffer."""

import ctypes
import errno
import mmap
import struct
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p, string_at

from fleetprof_agent.bpfload.libbpf import Map, last_failure, library

_RingCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)


class Ring:
    """Its map's descriptor becomes readable when a program asks for it to be read.

    `copy` is given each record's address and size. The map stays its maker's to close.
    """

    def __init__(self, ring: Map, copy: Callable[[int, int], bytes] = string_at) -> None:
        self.map, self._copy = ring, copy
        self.fullest = 0.0
        """The largest share of it that one read has found in use. The owner may reset it."""
        self._records: list[bytes] = []
        self._unread_bytes = 0
        self._callback = _RingCallback(self._on_record)
        self._handle = library().ring_buffer__new(self.map.fd, self._callback, None, None)
        if not self._handle:
            raise last_failure("mapping the ring buffer")

    def _on_record(self, _context: int, data: int, size: int) -> int:
        self._records.append(self._copy(data, size))
        self._unread_bytes -= size
        return 0 if self._unread_bytes > 0 else -errno.EAGAIN

    def read(self) -> list[bytes]:
        """All that is in the ring, but no more than one ringful, however fast it refills."""
        self._unread_bytes = self.map.entries
        library().ring_buffer__consume(self._handle)
        self.fullest = max(self.fullest, 1 - self._unread_bytes / self.map.entries)
        records, self._records = self._records, []
        return records

    def catch_up(self, read: Callable[[], None]) -> None:
        """A record that another CPU is still writing hides the finished ones behind it."""
        taken, reserved = self.positions()
        while taken < reserved:
            read()
            taken = self.positions()[0]

    def positions(self) -> tuple[int, int]:
        """How many bytes have ever been read from it, and how many reserved in it."""
        found = []
        for offset in (0, mmap.PAGESIZE):
            with mmap.mmap(self.map.fd, mmap.PAGESIZE, prot=mmap.PROT_READ, offset=offset) as page:
                found.append(struct.unpack_from("Q", page)[0])
        return found[0], found[1]

    def close(self) -> None:
        library().ring_buffer__free(self._handle)
