"""What the worker says of a file that holds Ruby. Addresses are the file's own."""

from enum import StrEnum
from typing import Any, NamedTuple

MAX_SYMBOL_TABLES = 16


class Access(StrEnum):
    """How code finds a thread-local variable, and so what the loader has put into its slot."""

    FIXED = "fixed"
    """It has no slot: its offset is from the thread pointer."""
    OFFSET = "offset"
    """Such an offset."""
    INDEX = "index"
    """The number of a TLS block, and an offset in that."""
    DESCRIPTOR = "descriptor"
    """A function, and either an offset from the thread pointer or the address of an index."""


class ThreadLocal(NamedTuple):
    access: Access
    slot: int
    offset: int
    """Beyond what the slot says."""


class Build(NamedTuple):
    version: str
    """As in "3.4.8"."""
    context: ThreadLocal
    """ruby_current_ec"""
    has_glibc: bool
    code: range
    symbol_tables: list[int]
    """What may be ruby_global_symbols.ids."""
    object_class: int
    """rb_cObject"""
    vm: int
    """ruby_current_vm_ptr, or zero where that is hidden."""
    loop_entry: range
    """The file offsets of rb_vm_exec, which runs each frame that C calls."""
    loop_core: range
    """Those of vm_exec_core, the interpreter, which it calls."""

    @property
    def series(self) -> str:
        return self.version.rpartition(".")[0]

    def pack(self) -> dict[str, Any]:
        return {
            name: (value.start, value.stop) if isinstance(value, range) else value
            for name, value in self._asdict().items()
        }

    @classmethod
    def unpack(cls, packed: Any) -> "Build":
        """The worker has read an untrusted file, so a malformed value raises the usual errors."""
        access, slot, offset = packed["context"]
        return cls(
            str(packed["version"]),
            ThreadLocal(Access(access), int(slot), int(offset)),
            bool(packed["has_glibc"]),
            range(*packed["code"]),
            [int(each) for each in packed["symbol_tables"][:MAX_SYMBOL_TABLES]],
            int(packed["object_class"]),
            int(packed["vm"]),
            range(*packed["loop_entry"]),
            range(*packed["loop_core"]),
        )
