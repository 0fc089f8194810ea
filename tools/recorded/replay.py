"""Runs one tick of the real BPF C on a case, compiled for this machine against `kernel.h`.

It shows what the programs compute. Whether a kernel accepts them is for tests/kernels to show.
"""

import ctypes
import functools
import tempfile
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, addressof, c_char_p, c_int, c_uint32, c_uint64, c_void_p, string_at
from pathlib import Path
from typing import Any, NamedTuple

from fleetprof_agent.bpfload.layout import BPF_FOLDER, shared
from fleetprof_agent.bpfload.programs import STACK_SOURCES, runtime_sources
from fleetprof_agent.collectors.stacks import Addresses, RawStack
from fleetprof_agent.process.stat import ProcessKey
from fleetprof_agent.runtimes import modules_named
from fleetprof_agent.unwind.pages import PageEntry, pages_of
from fleetprof_agent.unwind.ranges import AdoptedKey, entry_for
from tools import host
from tools.recorded.case import Case

_RUNTIMES = {name: module.RUNTIME for name, module in modules_named("runtime")}
_PERIOD_NS = 1000
_MAX_VALUE_BYTES = 32 << 10
_INNER_MAPS = {b"ACTIVE": b"CONFIG", b"CONFIGS": b"CONFIG", b"COUNTS": b"COUNT", b"RINGS": b"RING"}


class Policy(NamedTuple):
    unwind: str = "Auto"
    depth: int = 512


class Tick(NamedTuple):
    stacks: list[Addresses]
    """One for each policy."""
    records: list[bytes]
    """All that went through the ring."""
    tail_calls: int
    call_depth: int


class _Machine(ctypes.Structure):
    _fields_ = (
        ("lookup", CFUNCTYPE(c_void_p, c_char_p, c_void_p, c_uint32)),
        ("update", CFUNCTYPE(c_int, c_char_p, c_void_p, c_uint32, c_void_p, c_uint32)),
        ("read_user", CFUNCTYPE(c_int, c_void_p, c_uint32, c_uint64)),
        ("call", CFUNCTYPE(c_int, c_char_p)),
        ("send", CFUNCTYPE(None, c_void_p, c_uint64)),
        ("tail_call", CFUNCTYPE(None)),
        ("registers", c_uint64 * 21),
        ("task", c_uint64 * 8),
    )


@functools.cache
def _library(more_sources: tuple[Path, ...]) -> ctypes.CDLL:
    readers = [path.stem for path in BPF_FOLDER.glob("runtimes/*.c")]
    runtimes = [
        runtime_sources(name, is_in_heap) for name in readers for is_in_heap in (False, True)
    ]
    sources = {"collectors/oncpu.c", *STACK_SOURCES}.union(*runtimes)
    flags = ["-shared", "-fPIC", "-O1", "-fno-strict-aliasing", f"-I{BPF_FOLDER}"]
    flags += ["-include", str(Path(__file__).with_name("kernel.h"))]
    with tempfile.TemporaryDirectory() as folder:
        files = [*(BPF_FOLDER / each for each in sources), *more_sources]
        host.run(["gcc", *flags, "-o", f"{folder}/bpf.so", *files])
        return ctypes.CDLL(f"{folder}/bpf.so")


def replay(
    case: Case, policies: Sequence[Policy] = (Policy(),), more_sources: Sequence[Path] = ()
) -> Tick:
    """The case's runtimes have tags from one up. `more_sources` may hold runtimes too."""
    return _Kernel(case, _library(tuple(more_sources))).tick(policies)


class _Kernel:
    """Its methods without an underscore, but for `tick`, are those of struct machine."""

    def __init__(self, case: Case, library: ctypes.CDLL) -> None:
        self._case, self._library = case, library
        self._values: dict[tuple[bytes, bytes], Any] = {}
        self._records: list[bytes] = []
        self._tail_calls = self._depth = self._deepest = 0
        self._context = (c_uint64 * 23)(*case.registers, _PERIOD_NS)
        self._linked: dict[str, str] = {}
        process = ProcessKey(1, 0, 0, case.start_stack)
        self._load_tables(process)
        self._load_runtimes(bytes(shared.adopted_key(*AdoptedKey.of_process(process))))

    def tick(self, policies: Sequence[Policy]) -> Tick:
        self._put(b"CONFIG", bytes(4), bytes(_config_for(policies)))
        machine, failures = _Machine.in_dll(self._library, "machine"), list[Exception]()
        for name, kind, *_ in _Machine._fields_[:-2]:
            setattr(machine, name, kind(_noting(failures, getattr(self, name))))
        machine.registers[:] = self._case.registers
        machine.task[:3] = (
            addressof(machine.task),
            self._case.thread_pointer,
            self._case.start_stack,
        )
        self._library.oncpu_filter(self._context)
        if failures:
            raise failures[0]
        sent = {
            shared.stack_header.from_buffer_copy(record).stack_id: RawStack(record, None).decode()
            for record in self._records
            if record[0] == shared.RECORD_STACK
        }
        keys = [shared.count_key.from_buffer_copy(k) for map, k in self._values if map == b"COUNT"]
        stacks = [sent[key.stack_id] for key in sorted(keys, key=lambda key: key.policy)]
        return Tick(stacks, self._records, self._tail_calls, 1 + self._deepest)

    def lookup(self, name: bytes, key_at: int, key_bytes: int) -> int | None:
        """Any other map with a key of 4 bytes is an array."""
        key = string_at(key_at, key_bytes)
        if name == b"PAGES":
            key = self._longest_prefix(key)
        elif (name, key) not in self._values and key_bytes == 4 and name != b"TABLES":
            value = _INNER_MAPS.get(name) or bytes(_MAX_VALUE_BYTES)
            if (file := name.decode()) in self._case.files:
                index = int.from_bytes(key, "little")
                value = bytes(c_uint64(self._case.files[file]["rows"][index]))
            self._put(name, key, value)
        found = self._values.get((name, key))
        return addressof(found) if found else None

    def update(self, name: bytes, key_at: int, key_bytes: int, value_at: int, size: int) -> int:
        self._put(name, string_at(key_at, key_bytes), string_at(value_at, size))
        return 0

    def read_user(self, to: int, size: int, address: int) -> int:
        data = self._case.read(address, size)
        ctypes.memmove(to, data or bytes(size), size)
        return data is not None

    def call(self, name: bytes) -> int:
        if name.startswith(b"heap_runtime_") and name.decode() not in self._linked:
            return 0
        function = getattr(self._library, self._linked.get(name.decode(), name.decode()))
        self._depth += 1
        self._deepest = max(self._deepest, self._depth)
        result: int = function()
        self._depth -= 1
        return result

    def send(self, record_at: int, size: int) -> None:
        self._records.append(string_at(record_at, size))

    def tail_call(self) -> None:
        self._tail_calls += 1
        self._library.oncpu_record(self._context)

    def _put(self, name: bytes, key: bytes, value: bytes) -> None:
        self._values[name, key] = ctypes.create_string_buffer(value)

    def _load_tables(self, process: ProcessKey) -> None:
        """A file and its table have one key, and its table is a map with its name."""
        keys = {name: key for key, name in enumerate(["", *self._case.files], 1)}
        for name, key in keys.items():
            entry = shared.mapped_file(lack=shared.STOP_BROKEN_CHAIN)
            if file := self._case.files.get(name):
                marks = {"mark": file["mark"], "mark_distance": file["mark_distance"]}
                entry = shared.mapped_file(table=key, rows=len(file["rows"]), **marks)
                self._put(b"TABLES", bytes(c_uint32(key)), name.encode())
            self._put(b"FILES", bytes(c_uint64(key)), bytes(entry))
        entries = [
            PageEntry(start, end - start, start - offset, keys.get(name, keys[""]))
            for start, end, offset, name in self._case.mappings
        ]
        self._pages = pages_of(process, 0, entries)
        for page_key, page in self._pages.items():
            self._put(b"PAGES", page_key, page)

    def _longest_prefix(self, key: bytes) -> bytes:
        def bits_of(page: bytes) -> int:
            bits = int.from_bytes(page[:4], "little")
            differing = int.from_bytes(page[4:]) ^ int.from_bytes(key[4:])
            return -1 if differing >> 8 * len(key[4:]) - bits else bits

        return max(self._pages, key=bits_of)

    def _load_runtimes(self, process: bytes) -> None:
        claims = {}
        for tag, (name, runtime) in enumerate(self._case.runtimes.items(), 1):
            kind = _RUNTIMES.get(name)
            if kind and kind.IS_IN_HEAP:
                self._linked[f"heap_runtime_{tag}"] = f"{name}_unwind"
                layouts = kind.MAPS[1][0].upper().encode()
                for index, layout in enumerate(kind.LAYOUTS):
                    self._put(layouts, bytes(c_uint32(index)), bytes(layout))
                continue
            self._linked[f"runtime_{tag}"], claims[tag] = f"{name}_unwind", runtime["ranges"]
            if "map" in runtime:
                offsets = getattr(shared, runtime["struct"])(**runtime["offsets"])
                self._put(runtime["map"].upper().encode(), process, bytes(offsets))
        if claims:
            self._put(b"CODE_RANGES", process, bytes(entry_for(claims)))


def _config_for(policies: Sequence[Policy]) -> Any:
    config = shared.config(with_all=(1 << len(policies)) - 1)
    config.timers[0] = shared.timer_config(_PERIOD_NS, config.with_all)
    for at, policy in enumerate(policies):
        config.policies[at] = shared.policy_config(stack_depth=policy.depth, max_stacks=1)
        config.with_tables |= (policy.unwind != "FramePointer") << at
        config.with_tables_only |= (policy.unwind == "Dwarf") << at
    return config


def _noting(failures: list[Exception], function: Callable[..., Any]) -> Callable[..., Any]:
    """An exception cannot pass through C."""

    def call(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            failures.append(error)
            return 0

    return call
