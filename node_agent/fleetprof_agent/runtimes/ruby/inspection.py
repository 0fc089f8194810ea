"""Tells which Ruby a binary holds, if any, and where its parts are. Runs only in the worker.

Distributions strip Ruby, and from 3.3 it exports none of its VM. So each part is found from a
function that extensions link against, or by what it holds, in the same way for every build.
"""

import re
from bisect import bisect_right
from itertools import islice
from typing import Any

from fleetprof_agent.runtimes.ruby import thread_local
from fleetprof_agent.runtimes.ruby.builds import MAX_SYMBOL_TABLES, Build
from fleetprof_agent.runtimes.ruby.layouts import LAYOUTS
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_functions import function_starts
from fleetprof_agent.worker.elf_symbols import Symbols

_VERSION = re.compile(rb"(\d{1,3}\.\d{1,3})\.\d{1,3}(?=\0)")
_UNRELEASED = b"\xff" * 4
_MAX_FUNCTION_BYTES, _MAX_CALLEES, _MAX_DATA_BYTES = 1 << 18, 64, 16 << 20
# A call or a jump with a 32-bit distance. Bytes that only look like one seldom point to a function.
_CALL = re.compile(rb"(?=[\xe8\xe9](....))", re.DOTALL)
# The interpreter takes some 20 KB. Nothing else so near rb_iseq_eval takes half of that.
_MIN_CORE_BYTES = 10_000
# As the file has ruby_global_symbols: the number of built-in symbols, and null pointers.
_SYMBOL_TABLE = re.compile(rb"(?=(?:[\xaa-\xff]\0|.\x01)\0{22})", re.DOTALL)
_SYMBOL_TABLE_IDS = 16


class _Functions:
    """Each runs up to the next."""

    def __init__(self, elf: ElfFile) -> None:
        self._elf, self._starts = elf, function_starts(elf)

    def at(self, address: int) -> range:
        """Empty unless one begins there."""
        after = bisect_right(self._starts, address)
        if not 0 < after < len(self._starts) or self._starts[after - 1] != address:
            return range(0)
        return range(address, min(self._starts[after], address + _MAX_FUNCTION_BYTES))

    def called_by(self, function: range) -> list[range]:
        targets = {
            function.start + call.end(1) + int.from_bytes(call[1], "little", signed=True)
            for call in _CALL.finditer(self._elf.read_at(function.start, len(function)))
        }
        return list(islice(filter(None, map(self.at, sorted(targets))), _MAX_CALLEES))


def inspect(elf: ElfFile, symbols: Symbols) -> dict[str, Any] | None:
    # A program that links against libruby may have copies of its variables, but no function.
    if not (errinfo := symbols.exported(b"rb_errinfo")):
        return None

    def address_of(name: bytes) -> int:
        return symbol.address if (symbol := symbols.exported(name)) else 0

    if not (stated := _VERSION.match(elf.read_at(address_of(b"ruby_version"), 16))):
        return None
    version = stated[0].decode()
    if stated[1].decode() not in LAYOUTS:
        return {"unsupported": f"Ruby {version}"}
    if elf.read_at(address_of(b"ruby_patchlevel"), 4) == _UNRELEASED:
        return {"unsupported": f"a preview of Ruby {version}"}

    context = thread_local.read_by(
        elf.read_at(errinfo.address, min(errinfo.size, 256)), errinfo.address
    )
    entry, core = _loop(_Functions(elf), address_of(b"rb_iseq_eval"), address_of(b"rb_vm_exec"))
    tables = _symbol_tables(elf)
    code = next((each for each in elf.code if each[0] <= core.start < each[1]), None)
    if not (context and core and code and tables):
        return {"unsupported": f"a build of Ruby {version} with an unknown layout"}
    start, end, offset = code
    names = elf.section(".dynstr")
    return Build(
        version,
        context,
        has_glibc=bool(names) and b"GLIBC_" in elf.content(names),
        code=range(start, end),
        symbol_tables=tables,
        object_class=address_of(b"rb_cObject"),
        vm=address_of(b"ruby_current_vm_ptr"),
        loop_entry=range(entry.start - start + offset, entry.stop - start + offset),
        loop_core=range(core.start - start + offset, core.stop - start + offset),
    ).pack()


def _loop(functions: _Functions, iseq_eval: int, vm_exec: int) -> tuple[range, range]:
    """rb_iseq_eval calls rb_vm_exec, and that the interpreter. Both are empty if not found."""
    entries = [functions.at(vm_exec)] if vm_exec else functions.called_by(functions.at(iseq_eval))
    pairs = [
        (entry, core)
        for entry in entries
        for core in functions.called_by(entry)
        if len(core) >= _MIN_CORE_BYTES
    ]
    return max(pairs, key=lambda pair: len(pair[1]), default=(range(0), range(0)))


def _symbol_tables(elf: ElfFile) -> list[int]:
    if not (section := elf.section(".data")):
        return []
    data = elf.read_at(section.sh_addr, min(section.sh_size, _MAX_DATA_BYTES))
    found = (section.sh_addr + each.start() for each in _SYMBOL_TABLE.finditer(data))
    return list(islice((at + _SYMBOL_TABLE_IDS for at in found if not at % 8), MAX_SYMBOL_TABLES))
