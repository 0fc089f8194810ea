"""Where one build of HotSpot keeps what is read of it.

Nearly all comes from the JVM's own tables, and goes by which members a build has, not by its
version. The few facts that the tables leave out are by version, so an unknown one is refused.
"""

from typing import NamedTuple

from fleetprof_agent.runtimes.hotspot.structs import Structs

VERSIONS = range(8, 26)
TYPES = frozenset(
    {
        *("Abstract_VM_Version", "Threads", "PerfMemory", "PerfDataEntry", "StubRoutines"),
        *("CodeCache", "CodeHeap", "VirtualSpace", "HeapBlock", "HeapBlock::Header"),
        *("GenericGrowableArray", "GrowableArrayBase", "GrowableArray<int>"),
        *("AbstractInterpreter", "StubQueue", "CodeBlob", "CompiledMethod", "nmethod", "PcDesc"),
        *("Method", "ConstMethod", "ConstantPool", "Klass", "InstanceKlass", "Symbol"),
        "CompressedOops",
    }
)


class Member(NamedTuple):
    offset: int
    size: int = 8

    def of(self, copy: bytes) -> int:
        """Takes a copy of the start of its object."""
        return int.from_bytes(copy[self.offset : self.offset + self.size], "little")


class Part(NamedTuple):
    """Where a part of a blob begins: at the sum of a pointer and a distance, both in its header."""

    base: Member | None
    """None for the blob itself."""
    distances: tuple[Member, ...] = ()

    def of(self, blob: int, header: bytes) -> int:
        start = self.base.of(header) if self.base else blob
        return start + sum(each.of(header) for each in self.distances)


class MethodLayout:
    """A Method leads to its ConstMethod, that to its ConstantPool, and that to its class."""

    def __init__(self, structs: Structs, version: int) -> None:
        self.const_method = structs["Method::_constMethod"]
        self.const_bytes = structs.sizes["ConstMethod"]
        self.pool = Member(structs["ConstMethod::_constants"])
        self.words = Member(structs["ConstMethod::_constMethod_size"], 4)
        self.flags = Member(
            structs.first_of("ConstMethod::_flags._flags", "ConstMethod::_flags"), 2
        )
        self.code_size = Member(structs["ConstMethod::_code_size"], 2)
        self.name_index = Member(structs["ConstMethod::_name_index"], 2)
        self.pool_bytes = structs.sizes["ConstantPool"]
        self.holder = structs["ConstantPool::_pool_holder"]
        self.class_name = structs["Klass::_name"]
        self.class_pool = structs["InstanceKlass::_constants"]
        in_pool = "ConstantPool::_source_file_name_index"
        self.is_file_in_pool = in_pool in structs
        self.file_index = structs.first_of(in_pool, "InstanceKlass::_source_file_name_index")
        # From 12 to 14 the length is the upper half of a word that it shares with the count.
        shared = structs.members.get("Symbol::_length_and_refcount")
        self.symbol_length = Member(structs["Symbol::_length"] if shared is None else shared + 2, 2)
        self.symbol_text = structs["Symbol::_body"]
        references = structs.members.get("Symbol::_refcount", 0)
        self.symbol_mask = (1 << 64) - 1 - (0xFFFF << 8 * min(references, 6))
        self.skips_zero = version >= 20
        """Its compressed numbers have no zero byte."""


class BlobLayout:
    """A blob of generated code, and the compiled method that most are: an nmethod."""

    def __init__(self, structs: Structs) -> None:
        def of_nmethod(name: str, size: int = 4) -> Member:
            return Member(structs.first_of(f"nmethod::{name}", f"CompiledMethod::{name}"), size)

        self.block_bytes = structs.sizes["HeapBlock"]
        self.used = structs["HeapBlock::_header"] + structs["HeapBlock::Header::_used"]
        self.nmethod_bytes = structs.sizes["nmethod"]
        self.name = structs["CodeBlob::_name"]
        self.method, self.compile_id = of_nmethod("_method", 8), of_nmethod("_compile_id")
        self.description_bytes = structs.sizes["PcDesc"]
        self.description_pc = structs["PcDesc::_pc_offset"]
        self.description_scope = structs["PcDesc::_scope_decode_offset"]

        self.has_addresses = "CodeBlob::_code_begin" in structs
        if self.has_addresses:
            self.code = Part(Member(structs["CodeBlob::_code_begin"]))
        else:
            self.code = Part(None, (Member(structs["CodeBlob::_code_offset"], 4),))

        apart = of_nmethod("_immutable_data", 8) if "nmethod::_immutable_data" in structs else None
        self.descriptions = Part(apart, (of_nmethod("_scopes_pcs_offset"),))
        if self.has_addresses:
            self.scopes = Part(of_nmethod("_scopes_data_begin", 8))
        else:
            self.scopes = Part(apart, (of_nmethod("_scopes_data_offset"),))
        self.descriptions_end = (
            self.scopes if apart else Part(None, (of_nmethod("_dependencies_offset"),))
        )

        if "CodeBlob::_mutable_data" in structs:
            relocations = Member(structs["CodeBlob::_relocation_size"], 4)
            self.metadata = Part(Member(structs["CodeBlob::_mutable_data"]), (relocations,))
        elif apart:
            data = Member(structs["CodeBlob::_data_offset"], 4)
            self.metadata = Part(None, (data, of_nmethod("_metadata_offset", 2)))
        else:
            self.metadata = Part(None, (of_nmethod("_metadata_offset"),))
