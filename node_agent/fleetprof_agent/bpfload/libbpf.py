"""BPF maps and programs, through the small libbpf that BCC itself is built on."""

import array
import contextlib
import ctypes
import errno
import functools
import os
import struct
from collections.abc import Iterable, Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from enum import IntEnum
from typing import Any

from fleetprof.api.reasons import FailureReason
from fleetprof_agent.system.problems import ProblemError

NO_PREALLOC, MMAPABLE, VARIABLE_SIZE = 1, 1 << 10, 1 << 12
"""A map's flags. The last lets the arrays in a map of maps differ in length."""

_BATCH = 4096
_RUN_OPTIONS_WORDS = 10
_BTF_INT, _BTF_FUNCTION, _BTF_PROTOTYPE, _BTF_GLOBAL = 1, 12, 13, 1
_FIRST_FUNCTION_TYPE = 3
_AS_ITERATOR = 28
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bpf_map_create": (c_int, c_int, c_char_p, c_uint32, c_uint32, c_uint32, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_void_p, c_void_p, c_uint64),
    "bpf_map_lookup_elem": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_delete_elem": (c_int, c_int, c_void_p),
    "bpf_map_lookup_and_delete_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_map_lookup_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_raw_tracepoint_open": (c_int, c_char_p, c_int),
    "bpf_link_create": (c_int, c_int, c_int, c_int, c_void_p),
    "bpf_iter_create": (c_int, c_int),
    "libbpf_find_vmlinux_btf_id": (c_int, c_char_p, c_int),
    "bpf_map_update_batch": (c_int, c_int, *[c_void_p] * 4),
    "bpf_prog_load": (c_int, c_int, c_char_p, c_char_p, c_char_p, c_size_t, c_void_p),
    "bpf_prog_test_run_opts": (c_int, c_int, c_void_p),
    "bpf_btf_load": (c_int, c_char_p, c_size_t, c_void_p),
    "libbpf_num_possible_cpus": (c_int,),
    "ring_buffer__new": (c_void_p, c_int, c_void_p, c_void_p, c_void_p),
    "ring_buffer__consume": (c_int, c_void_p),
    "ring_buffer__free": (None, c_void_p),
    "perf_buffer__new_raw": (c_void_p, c_int, c_size_t, *[c_void_p] * 4),
    "perf_buffer__buffer_fd": (c_int, c_void_p, c_size_t),
    "perf_buffer__consume_buffer": (c_int, c_void_p, c_size_t),
    "perf_buffer__free": (None, c_void_p),
    "btf__parse": (c_void_p, c_char_p, c_void_p),
    "btf__find_by_name_kind": (c_int, c_void_p, c_char_p, c_uint32),
    "btf__type_by_id": (c_void_p, c_void_p, c_uint32),
    "btf__name_by_offset": (c_char_p, c_void_p, c_uint32),
    "btf__free": (None, c_void_p),
}


@functools.cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError as error:
        raise ProblemError(
            FailureReason.BCC_MISSING,
            f"libbpf 1.x could not be loaded ({error}). "
            "Install it with BCC: apt-get install python3-bpfcc libbpf1.",
        ) from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    loaded.libbpf_set_print(None)  # Its failures reach us as error numbers.
    return loaded


@functools.cache
def possible_cpus() -> int:
    return _checked(library().libbpf_num_possible_cpus(), "counting CPUs")


def _checked(result: int, action: str) -> int:
    if result < 0:
        raise OSError(-result, f"{action}: {os.strerror(-result)}")
    return result


def last_failure(action: str) -> OSError:
    code = ctypes.get_errno()
    return OSError(code, f"{action}: {os.strerror(code)}")


class _LoadOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("attempts", c_uint32),
        ("attach_type", c_uint32),
        ("btf_fd", c_uint32),
        ("flags_to_kernel_version", c_uint32 * 3),
        ("attach_btf_id", c_uint32),
        ("attach_fds", c_uint32 * 2),
        ("fd_array", c_void_p),
        ("functions", c_char_p),
        ("function_count", c_uint32),
        ("function_bytes", c_uint32),
        ("line_info", c_void_p * 2),
        ("log_level", c_uint32),
        ("log_size", c_uint32),
        ("log", c_void_p),
    )


class ProgramType(IntEnum):
    PERF_EVENT = 7
    RAW_TRACEPOINT = 17
    TASK_ITERATOR = 26
    """To the kernel, one of several kinds of tracing program."""


def attach_to_tracepoint(name: str, program_fd: int) -> int:
    """It stays attached until the descriptor that is returned is closed."""
    fd = library().bpf_raw_tracepoint_open(name.encode(), program_fd)
    return _checked(fd, f"attaching to the tracepoint {name}")


def run_program(program_fd: int) -> None:
    """Runs a raw tracepoint's program once, in the calling thread."""
    options = (c_size_t * _RUN_OPTIONS_WORDS)(sizeof(c_size_t) * _RUN_OPTIONS_WORDS)
    _checked(library().bpf_prog_test_run_opts(program_fd, options), "running a BPF program")


def start_iterator(program_fd: int) -> int:
    """Reading the descriptor that is returned runs the program, and gives what that writes."""
    link = library().bpf_link_create(program_fd, 0, _AS_ITERATOR, None)
    _checked(link, "attaching a BPF iterator")
    try:
        return _checked(library().bpf_iter_create(link), "starting a BPF iterator")
    finally:
        os.close(link)


def load_program(
    name: str,
    code: bytes,
    kind: ProgramType = ProgramType.PERF_EVENT,
    functions: Mapping[str, int] | None = None,
    log: ctypes.Array[ctypes.c_char] | None = None,
) -> int:
    """`functions` says at which instruction each starts, the program's own first."""
    options = _LoadOptions(sizeof(_LoadOptions))
    if kind is ProgramType.TASK_ITERATOR:
        target = library().libbpf_find_vmlinux_btf_id(b"task", _AS_ITERATOR)
        options.attach_type = _AS_ITERATOR
        options.attach_btf_id = _checked(target, "finding the kernel's task iterator")
    if log:
        # Level 4 has the verdict without the trace, which for these programs is too long to hold.
        options.log_level, options.log_size, options.log = 4, len(log), ctypes.addressof(log)
    with contextlib.ExitStack() as resources:
        if functions and len(functions) > 1:
            options.btf_fd = _declare(functions)
            resources.callback(os.close, options.btf_fd)
            places = enumerate(functions.values(), _FIRST_FUNCTION_TYPE)
            options.functions = b"".join(struct.pack("II", at, type_id) for type_id, at in places)
            options.function_count, options.function_bytes = len(functions), 8
        fd = library().bpf_prog_load(
            kind, name.encode(), b"GPL", code, len(code) // 8, byref(options)
        )
    return _checked(fd, "loading a BPF program")


def _declare(functions: Iterable[str]) -> int:
    """Loads BTF that makes each a global `int name(void)`: only those are verified on their own."""
    names = b"\0int\0"
    types = struct.pack("7I", 1, _BTF_INT << 24, 4, 1 << 24 | 32, 0, _BTF_PROTOTYPE << 24, 1)
    for name in functions:
        types += struct.pack("3I", len(names), _BTF_FUNCTION << 24 | _BTF_GLOBAL, 2)
        names += name.encode() + b"\0"
    header = struct.pack("HBB5I", 0xEB9F, 1, 0, 24, 0, len(types), len(types), len(names))
    btf = header + types + names
    return _checked(library().bpf_btf_load(btf, len(btf), None), "declaring BPF functions")


class MapType(IntEnum):
    HASH = 1
    ARRAY = 2
    PROG_ARRAY = 3
    PERF_EVENT_ARRAY = 4
    PERCPU_ARRAY = 6
    LRU_HASH = 9
    LPM_TRIE = 11
    ARRAY_OF_MAPS = 12
    HASH_OF_MAPS = 13
    RINGBUF = 27


class _CreateOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("btf_fields", c_uint32 * 4),
        ("inner_map_fd", c_uint32),
        ("map_flags", c_uint32),
    )


def map_bytes(kind: MapType, key_bytes: int, value_bytes: int, entries: int) -> int:
    """What the kernel allocates for a map, near enough to hold a ceiling by."""
    if kind is MapType.RINGBUF:
        return entries
    if kind is MapType.LPM_TRIE:
        return 0  # Its owner counts each entry as it is added.
    if kind in (MapType.HASH, MapType.LRU_HASH, MapType.HASH_OF_MAPS):
        buckets = 1 << (entries - 1).bit_length()
        return entries * (48 + -(-key_bytes // 8) * 8 + -(-value_bytes // 8) * 8) + buckets * 16
    return entries * max(value_bytes, 8) * (possible_cpus() if kind is MapType.PERCPU_ARRAY else 1)


class Map:
    """One map. Keys and values are ctypes objects; an int stands for a u32."""

    def __init__(
        self,
        name: str,
        kind: MapType,
        entries: int,
        value: Any = c_uint32,
        key: Any = c_uint32,
        inner: "Map | None" = None,
        flags: int = 0,
    ) -> None:
        self.name, self.kind, self.entries, self._key = name, kind, entries, key
        sizes = (0, 0) if kind is MapType.RINGBUF else (sizeof(key), sizeof(value))
        self.bytes = map_bytes(kind, *sizes, entries)
        self._value = value * possible_cpus() if kind is MapType.PERCPU_ARRAY else value
        options = _CreateOptions(size=sizeof(_CreateOptions), inner_map_fd=inner.fd if inner else 0)
        options.map_flags = flags
        label = f"fp_{name}".encode()[:15]
        self.fd: int = _checked(
            library().bpf_map_create(kind, label, *sizes, entries, byref(options)),
            f"creating the BPF map {name}",
        )

    def for_one_cpu(self) -> "Map":
        """Of a per-CPU array: a new array like the part that each CPU has."""
        return Map(self.name, MapType.ARRAY, self.entries, self._value._type_)

    def get(self, key: Any) -> Any:
        """The value; for a per-CPU map, an array of them, indexed by CPU."""
        value = self._value()
        result = library().bpf_map_lookup_elem(self.fd, _pointer(key), byref(value))
        _checked(result, f"reading the BPF map {self.name}")
        return value

    def set(self, key: Any, value: Any) -> None:
        result = library().bpf_map_update_elem(self.fd, _pointer(key), _pointer(value), 0)
        _checked(result, f"writing the BPF map {self.name}")

    def fill(self, values: memoryview) -> None:
        """Writes an array's entries from the first on."""
        size = sizeof(self._value)
        for first in range(0, len(values) // size, _BATCH):
            batch = bytes(values[first * size : (first + _BATCH) * size])
            keys = array.array("I", range(first, first + len(batch) // size))
            count = byref(c_uint32(len(keys)))
            result = library().bpf_map_update_batch(self.fd, keys.tobytes(), batch, count, None)
            _checked(result, f"filling the BPF map {self.name}")

    def take(self, key: Any) -> Any:
        """Reads an array's entry and zeroes it. No program may be writing to it."""
        value = self.get(key)
        self.set(key, self._value())
        return value

    def delete(self, key: Any) -> None:
        result = library().bpf_map_delete_elem(self.fd, _pointer(key))
        _checked(result, f"deleting from the BPF map {self.name}")

    def take_all(self) -> tuple[bytes, bytes]:
        """Empties a hash map in batches. Returns its keys and its values, each packed."""
        return self._all(library().bpf_map_lookup_and_delete_batch)

    def read_all(self) -> tuple[bytes, bytes]:
        """The same, leaving them there. It misses no entry that is there all the while."""
        return self._all(library().bpf_map_lookup_batch)

    def _all(self, read_batch: Any) -> tuple[bytes, bytes]:
        size = min(self.entries, _BATCH)
        keys, values = (self._key * size)(), (self._value * size)()
        position, start = c_uint64(), None
        all_keys, all_values = [], []
        while True:
            count = c_uint32(size)
            result = read_batch(self.fd, start, byref(position), keys, values, byref(count), None)
            if result != -errno.ENOENT:
                _checked(result, f"reading the BPF map {self.name}")
            all_keys.append(ctypes.string_at(keys, count.value * sizeof(self._key)))
            all_values.append(ctypes.string_at(values, count.value * sizeof(self._value)))
            if result:
                return b"".join(all_keys), b"".join(all_values)
            start = byref(position)

    def close(self) -> None:
        os.close(self.fd)


def _pointer(value: Any) -> Any:
    return byref(c_uint32(value) if isinstance(value, int) else value)
