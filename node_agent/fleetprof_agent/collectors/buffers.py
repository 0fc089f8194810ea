"""The buffers from the kernel to the agent: one ring for new stacks, and a Stream policy's own."""

import contextlib
import ctypes
import mmap
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p, sizeof, string_at

from fleetprof_agent.bpfload.libbpf import Map, MapType, last_failure, library, possible_cpus
from fleetprof_agent.bpfload.ring import Ring
from fleetprof_agent.collectors.perf_events import ATTRIBUTES, TYPE_SOFTWARE

_BPF_OUTPUT, _SAMPLE_RAW, _WATERMARK = 10, 1 << 10, 1 << 14
_RECORD_SAMPLE = 9
_SAMPLE_OFFSET = 12
"""A perf record's header, and the size of its raw data."""
_PADDING = 4
"""After a record of whole words, the kernel pads to the next."""
_RECORD_HEADER = struct.Struct("I2xH")
_CONTINUE = -2

_BufferCallback = ctypes.CFUNCTYPE(c_int, c_void_p, c_int, c_void_p)


def stream_bytes(pages: int, cpus: int) -> int:
    """Each CPU's buffer has one page more, for its head and tail."""
    return (pages + 1) * mmap.PAGESIZE * cpus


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
        self.map_bytes = stream_bytes(pages, len(cpus))
        self._records: defaultdict[bytes, list[bytes]] = defaultdict(list)
        self._read_bytes = 0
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
            raise last_failure(f"mapping perf buffers of {pages} pages, which needs CAP_IPC_LOCK")
        self.fds = [library().perf_buffer__buffer_fd(self._handle, at) for at in range(len(cpus))]

    def _on_record(self, _context: int, _cpu: int, record: int) -> int:
        kind, size = _RECORD_HEADER.unpack(string_at(record, _RECORD_HEADER.size))
        if kind == _RECORD_SAMPLE:
            data = string_at(record + _SAMPLE_OFFSET, size - _SAMPLE_OFFSET - _PADDING)
            self._records[data[:4]].append(data)
            self._read_bytes += size
        return _CONTINUE

    def read(self) -> dict[bytes, list[bytes]]:
        """By their first four bytes: the tag and the map set."""
        for at in range(len(self.cpus)):
            self._read_bytes = 0
            library().perf_buffer__consume_buffer(self._handle, at)
            self.fullest = max(self.fullest, self._read_bytes / (self.pages * mmap.PAGESIZE))
        records, self._records = self._records, defaultdict(list)
        return records

    def close(self) -> None:
        library().perf_buffer__free(self._handle)


class Buffers:
    """All that are open. `listen` is given the descriptors of each new one."""

    def __init__(self, array: Map, listen: Callable[[int], None]) -> None:
        self._array, self._listen = array, listen
        self.rings: list[Ring] = []
        self.streams: dict[Stream, str] = {}
        """Each with its policy's UID."""

    @property
    def bytes(self) -> int:
        rings = sum(ring.map.bytes for ring in self.rings)
        return rings + sum(stream.map_bytes for stream in self.streams)

    def ring(self, size_bytes: int, current: Ring | None) -> Ring:
        """The current one if it will do, and otherwise a new one. Likewise `stream`."""
        if current and current.map.entries == size_bytes:
            return current
        with contextlib.ExitStack() as on_error:
            made = Map("ring", MapType.RINGBUF, size_bytes)
            on_error.callback(made.close)
            self.rings.append(ring := Ring(made))
            on_error.pop_all()
        self._listen(ring.map.fd)
        return ring

    def stream(self, uid: str, pages: int, cpus: Sequence[int], current: Stream | None) -> Stream:
        if current and (current.pages, current.cpus) == (pages, cpus):
            return current
        taken = {stream.first_key for stream in self.streams}
        keys = range(0, self._array.entries, possible_cpus())
        stream = Stream(self._array, next(key for key in keys if key not in taken), pages, cpus)
        self.streams[stream] = uid
        for fd in stream.fds:
            self._listen(fd)
        return stream

    def keep_only(self, ring: Ring | None, streams: Collection[Stream]) -> None:
        for stream in self.streams.keys() - set(streams):
            del self.streams[stream]
            stream.close()
        for other in [each for each in self.rings if each is not ring]:
            self.rings.remove(other)
            other.close()
            other.map.close()
