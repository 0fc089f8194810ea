"""One running JVM: its version, its code cache, and what BPF is told of it."""

from collections.abc import Mapping
from typing import Any

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.memory import ProcessMemory
from fleetprof_agent.runtimes.adoption import NotReadyError, UnsupportedError
from fleetprof_agent.runtimes.hotspot.continuations import read_continuations
from fleetprof_agent.runtimes.hotspot.layout import TYPES, VERSIONS, BlobLayout, MethodLayout
from fleetprof_agent.runtimes.hotspot.structs import Structs
from fleetprof_agent.runtimes.hotspot.stubs import StubNames
from fleetprof_agent.runtimes.hotspot.symbols import EXPORTED

_UNLOADED_CLASSES = b"java.cls.unloadedClasses\0"
_COUNTERS_BYTES = 32 << 10
_MAX_CODE_BYTES = 1 << 32
# Up to Java 8, HotSpot had numbers of its own.
_HOTSPOT_25_IS_JAVA = 8


class Jvm:
    """Making it raises NotReadyError or UnsupportedError. Nothing in it changes once a JVM runs."""

    def __init__(self, memory: ProcessMemory, symbols: Mapping[str, int]) -> None:
        if not all(name in symbols for name in EXPORTED):
            raise UnsupportedError("a JVM other than HotSpot")
        _check_started(memory, Structs(memory, symbols, {"Threads"}))
        structs = Structs(memory, symbols, TYPES)
        self.version, name = _version(memory, structs)
        if self.version not in VERSIONS:
            raise UnsupportedError(name)
        try:
            self.methods, self.blobs = MethodLayout(structs, self.version), BlobLayout(structs)
            self.vm = shared.hotspot_vm(
                **_code_cache(memory, structs),
                **_blob_members(structs, self.blobs),
                **_method_members(self.methods),
                continuations=read_continuations(memory, structs, symbols),
                frame_bytecode=56 if self.version == 8 else 64,
                unloaded_classes_at=_find_unloaded_classes(memory, structs),
            )
        except KeyError as error:
            raise UnsupportedError(f"a build of {name} that has no {error.args[0]}") from error
        except ValueError as error:
            raise UnsupportedError(f"a build of {name} with an unknown layout") from error
        self.stubs = StubNames(symbols.get("stubs"), self.version, self.vm.call_stub_return)


def _check_started(memory: ProcessMemory, structs: Structs) -> None:
    """Its tables are filled in as it is loaded. Its second thread comes when all else is there."""
    threads_at = structs.members.get("Threads::_number_of_threads")
    if not threads_at or memory.number(threads_at, 4) < 2:
        raise NotReadyError("the JVM has not started")


def _version(memory: ProcessMemory, structs: Structs) -> tuple[int, str]:
    major = memory.number(structs["Abstract_VM_Version::_vm_major_version"], 4)
    release = memory.c_string(memory.number(structs["Abstract_VM_Version::_s_vm_release"]))
    if "Abstract_VM_Version::_vm_security_version" in structs:
        return major, f"Java {release.decode('latin-1')}"
    return _HOTSPOT_25_IS_JAVA * (major == 25), f"HotSpot {release.decode('latin-1')}"


def _code_cache(memory: ProcessMemory, structs: Structs) -> dict[str, Any]:
    def bound(heap: int, space: str, side: str) -> int:
        place = structs[f"CodeHeap::{space}"] + structs[f"VirtualSpace::_{side}_boundary"]
        return memory.number(heap + place)

    addresses, heaps = _heaps(memory, structs), []
    for heap in addresses:
        low, high = bound(heap, "_memory", "low"), bound(heap, "_memory", "high")
        heaps.append(shared.hotspot_heap(low, high - low, bound(heap, "_segmap", "low")))
    start = min(each.start for each in heaps)
    size = max(each.start + each.bytes for each in heaps) - start
    queue = memory.number(structs["AbstractInterpreter::_code"])
    interpreter = memory.number(queue + structs["StubQueue::_stub_buffer"])
    if not 0 <= interpreter - start < size < _MAX_CODE_BYTES:
        raise ValueError
    return {
        "heaps": tuple(heaps),
        "code_start": start,
        "code_bytes": size,
        "segment_shift": memory.number(addresses[0] + structs["CodeHeap::_log2_segment_size"], 4),
        "interpreter_start": interpreter,
        "interpreter_bytes": memory.number(queue + structs["StubQueue::_queue_end"], 4),
        "call_stub_return": memory.number(structs["StubRoutines::_call_stub_return_address"]),
    }


def _heaps(memory: ProcessMemory, structs: Structs) -> list[int]:
    if "CodeCache::_heap" in structs:
        return [memory.number(structs["CodeCache::_heap"])]
    array = memory.number(structs["CodeCache::_heaps"])
    length_at = structs.first_of("GrowableArrayBase::_len", "GenericGrowableArray::_len")
    length = memory.number(array + length_at, 4)
    if not 0 < length <= shared.HOTSPOT_MAX_HEAPS:
        raise ValueError
    items = memory.number(array + structs["GrowableArray<int>::_data"])
    return [memory.number(items + 8 * index) for index in range(length)]


def _blob_members(structs: Structs, layout: BlobLayout) -> dict[str, int]:
    def handler(kind: str) -> int:
        if layout.has_addresses:
            return structs[f"CompiledMethod::_deopt{kind}_handler_begin"]
        return structs.first_of(
            f"nmethod::_deopt{kind}_handler_offset", f"nmethod::_deoptimize{kind}_offset"
        )

    of_blob = {
        f"blob{name}": structs[f"CodeBlob::{name}"]
        for name in ("_size", "_header_size", "_frame_size")
    }
    of_nmethod = {
        "nmethod_compile_id": layout.compile_id.offset,
        "nmethod_method": layout.method.offset,
        "nmethod_deopt_handler": handler(""),
        "nmethod_deopt_mh_handler": handler("_mh"),
        "nmethod_original_pc": structs["nmethod::_orig_pc_offset"],
    }
    ends = {"blob_end": max(of_blob.values()) + 8, "nmethod_end": max(of_nmethod.values()) + 8}
    members = {name: layout.block_bytes + at for name, at in (of_blob | of_nmethod | ends).items()}
    if max(*members.values(), layout.nmethod_bytes) >= shared.HOTSPOT_BLOB_BYTES:
        raise ValueError
    return members | {
        "block_bytes": layout.block_bytes,
        "block_used": layout.used,
        "nmethod_bytes": layout.nmethod_bytes,
        "address_mask": -layout.has_addresses,
    }


def _method_members(layout: MethodLayout) -> dict[str, int]:
    if layout.const_bytes > shared.HOTSPOT_CONST_METHOD_BYTES:
        raise ValueError
    return {
        "method_const": layout.const_method,
        "const_bytes": layout.const_bytes,
        "const_pool": layout.pool.offset,
        "const_code_size": layout.code_size.offset,
        "const_name_index": layout.name_index.offset,
        "pool_bytes": layout.pool_bytes,
        "pool_holder": layout.holder,
        "class_name": layout.class_name,
        "symbol_mask": layout.symbol_mask,
    }


def _find_unloaded_classes(memory: ProcessMemory, structs: Structs) -> int:
    """It is among the counters that jstat reads. Zero under -XX:-UsePerfData."""
    start = memory.number(structs["PerfMemory::_start"])
    counters = memory.read_up_to(start, _COUNTERS_BYTES)
    entry = counters.find(_UNLOADED_CLASSES) - structs.sizes["PerfDataEntry"]
    if entry < 0:
        return 0
    return start + entry + memory.number(start + entry + structs["PerfDataEntry::data_offset"], 4)
