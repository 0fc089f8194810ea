"""Tells which PHP a file holds, if any. Runs only in the worker.

Stripping leaves the symbols that are needed, since extensions link against them.
"""

import re
from typing import Any

from fleetprof_agent.runtimes.cold_code import MAX_PART_BYTES, as_offsets, parts_of
from fleetprof_agent.runtimes.php.builds import LOOP_CALLERS, MAX_PARTS, Build, Range
from fleetprof_agent.worker.elf_file import ElfFile
from fleetprof_agent.worker.elf_symbols import Symbol, Symbols

_LOOP = b"execute_ex"
_VERSION = re.compile(rb"X-Powered-By: PHP/(\d{1,3}\.\d{1,3}\.[\w.+~-]{1,20})")
_API = re.compile(rb"API(20\d{6}),N?TS")
# mov $kind, %eax
_KIND = re.compile(rb"\xb8([\x01-\x0f])\0\0\0")
# add $bytes, %rsp; some pops; ret
_EPILOGUE = re.compile(
    rb"\x48(?:\x83\xc4(.)|\x81\xc4(..\0\0))((?:\x41?[\x58-\x5f]){1,6})\xc3", re.S
)


def inspect(elf: ElfFile, symbols: Symbols) -> dict[str, Any] | None:
    loop = symbols.exported(_LOOP)
    if not loop or not symbols.exported(b"zend_execute"):
        return None
    constants = elf.content(section) if (section := elf.section(".rodata")) else b""
    version, api = _VERSION.search(constants), _API.search(constants)
    is_thread_safe = bool(symbols.exported(b"executor_globals_offset"))

    def address_of(name: bytes) -> int:
        symbol = symbols.exported(name + b"_offset" * is_thread_safe)
        return symbol.address if symbol else 0

    body, frame_bytes = _frame_of(elf, loop)
    callers = (symbols.exported(name.encode()) for name in LOOP_CALLERS)
    return Build(
        version=version[1].decode() if version else "",
        api=int(api[1]) if api else 0,
        vm=_vm_kind(elf, symbols),
        is_thread_safe=is_thread_safe,
        globals=address_of(b"executor_globals"),
        sapi_globals=address_of(b"sapi_globals"),
        loop=_extent(loop),
        loop_parts=as_offsets(elf, parts_of(elf, symbols, _LOOP))[:MAX_PARTS],
        loop_body=body,
        loop_frame_bytes=frame_bytes,
        loop_callers=tuple(_extent(each) for each in callers if each),
    )._asdict()


def _extent(function: Symbol) -> Range:
    return function.address, function.address + function.size


def _code_of(elf: ElfFile, function: Symbol) -> bytes:
    return elf.read_at(function.address, min(function.size, MAX_PART_BYTES))


def _vm_kind(elf: ElfFile, symbols: Symbols) -> int:
    function = symbols.exported(b"zend_vm_kind")
    kind = _KIND.search(_code_of(elf, function)) if function else None
    return kind[1][0] if kind else 0


def _frame_of(elf: ElfFile, loop: Symbol) -> tuple[int, int]:
    """An address in its body, and its frame's size, by what it takes off the stack at its end."""
    if (end := _EPILOGUE.search(_code_of(elf, loop))) is None:
        return loop.address + loop.size // 2, 0
    pops = len(end[3].replace(b"\x41", b""))
    return loop.address + end.start(), int.from_bytes(end[1] or end[2], "little") + 8 * pops + 8
