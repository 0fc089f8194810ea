"""The buffers from the kernel to the agent: one ring for new stacks, and a Stream policy's own."""

import ctypes
import errno
import mmap
import os
import struct
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_void_p, sizeof, string_at

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.bpfload.libbpf import Map, MapType, library, possible_cpus
from fleetprof_agent.collectors.oncpu.timers import ATTRIBUTES, TYPE_SOFTWARE

_RING_BYTES_PER_CPU = 256 << 10
_MIN_RING_BYTES, _MAX_FIRST_RING_BYTES = 2 << 20, 4 << 20

_BPF_OUTPUT, _SAMPLE_RAW, _WATERMARK = 10, 1 << 10, 1 << 14
_RECORD_SAMPLE = 9
_SAMPLE_OFFSET = 12
"""A perf record's header, and the size of its raw data."""
_SAMPLE_END = _SAMPLE_OFFSET + sizeof(shared.stream_sample)
BYTES_PER_SAMPLE = -(-_SAMPLE_END // 8) * 8
_BLOCK_END = _SAMPLE_OFFSET + sizeof(shared.block)
_BYTES_PER_BLOCK = -(-_BLOCK_END // 8) * 8
_RECORD_HEADER = struct.Struct("I8xH")
_CONTINUE = -2

_RingCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_void_p, c_size_t)
_BufferCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)


def first_ring_bytes() -> int:
    wanted = _RING_BYTES_PER_CPU << (possible_cpus() - 1).bit_length()
    return min(max(wanted, _MIN_RING_BYTES), _MAX_FIRST_RING_BYTES)


def stream_bytes(pages: int, cpus: int) -> int:
    """Each CPU's buffer has one page more, for its head and tail."""
    return (pages + 1) * mmap.PAGESIZE * cpus


class Ring:
    """Its map's descriptor becomes readable when a program asks for it to be read."""

    def __init__(self, size_bytes: int) -> None:
        self.map = Map("ring", MapType.RINGBUF, size_bytes)
        self.fullest = 0.0
        """The largest share of it that one read has found in use. The owner may reset it."""
        self._records: list[bytes] = []
        self._room = 0
        self._callback = _RingCallback(self._on_record)
        self._handle = library().ring_buffer__new(self.map.fd, self._callback, None, None)
        if not self._handle:
            self.map.close()
            raise _failure("mapping the ring buffer")

    def _on_record(self, _context: int, data: int, size: int) -> int:
        self._records.append(string_at(data, size))
        self._room -= size
        return 0 if self._room > 0 else -errno.EAGAIN

    def read(self) -> list[bytes]:
        """All that is in the ring, but no more than one ringful, however fast it refills."""
        self._room = self.map.entries
        library().ring_buffer__consume(self._handle)
        self.fullest = max(self.fullest, 1 - self._room / self.map.entries)
        records, self._records = self._records, []
        return records

    def positions(self) -> tuple[int, int]:
        """How many bytes have ever been read from it, and how many reserved in it."""
        found = []
        for offset in (0, mmap.PAGESIZE):
            with mmap.mmap(self.map.fd, mmap.PAGESIZE, prot=mmap.PROT_READ, offset=offset) as page:
                found.append(struct.unpack_from("Q", page)[0])
        return found[0], found[1]

    def close(self) -> None:
        library().ring_buffer__free(self._handle)
        self.map.close()


class _RawOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("count", c_int), ("cpus", c_void_p), ("keys", c_void_p))


class Stream:
    """A perf buffer for each CPU. Each asks to be read when it is a quarter full.

    The programs count what does not fit, so the kernel's own records of losses are passed over.
    """

    def __init__(self, array: Map, first_key: int, pages: int, cpus: Sequence[int]) -> None:
        self.first_key, self.pages, self.cpus = first_key, pages, cpus
        self.fullest = 0.0
        """As for a Ring, of the fullest CPU."""
        self._samples: list[bytes] = []
        self._blocks: list[bytes] = []
        self._callback = _BufferCallback(self._on_record)
        wake_bytes = pages * mmap.PAGESIZE // 4
        attributes = ATTRIBUTES.pack(
            TYPE_SOFTWARE, ATTRIBUTES.size, _BPF_OUTPUT, 1, _SAMPLE_RAW, 0, _WATERMARK, wake_bytes
        )
        numbers = (c_int * len(cpus))(*cpus)
        keys = (c_int * len(cpus))(*(first_key + cpu for cpu in cpus))
        options = _RawOptions(
            sizeof(_RawOptions), len(cpus), *map(ctypes.addressof, (numbers, keys))
        )
        self._handle = library().perf_buffer__new_raw(
            array.fd,
            pages,
            ctypes.create_string_buffer(attributes),
            self._callback,
            None,
            byref(options),
        )
        if not self._handle:
            raise _failure(f"mapping perf buffers of {pages} pages, which needs CAP_IPC_LOCK")
        self.fds = [library().perf_buffer__buffer_fd(self._handle, at) for at in range(len(cpus))]

    def _on_record(self, _context: int, _cpu: int, record: int) -> int:
        kind, tag = _RECORD_HEADER.unpack(string_at(record, _RECORD_HEADER.size))
        if kind == _RECORD_SAMPLE and tag == shared.RECORD_BLOCK:
            self._blocks.append(string_at(record, _BLOCK_END)[_SAMPLE_OFFSET:])
        elif kind == _RECORD_SAMPLE:
            self._samples.append(string_at(record, _SAMPLE_END)[_SAMPLE_OFFSET:])
        return _CONTINUE

    def read(self) -> tuple[list[bytes], list[bytes]]:
        """Each struct stream_sample, and each struct block."""
        for at in range(len(self.cpus)):
            before = self._held_bytes()
            library().perf_buffer__consume_buffer(self._handle, at)
            used_bytes = self._held_bytes() - before
            self.fullest = max(self.fullest, used_bytes / (self.pages * mmap.PAGESIZE))
        held, self._samples, self._blocks = (self._samples, self._blocks), [], []
        return held

    def _held_bytes(self) -> int:
        return len(self._samples) * BYTES_PER_SAMPLE + len(self._blocks) * _BYTES_PER_BLOCK

    def close(self) -> None:
        library().perf_buffer__free(self._handle)


def _failure(action: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"{action}: {os.strerror(code)}")
