"""Tells which CPython a binary holds, if any. Runs only in the worker.

Stripping leaves the symbols that are needed, since extension modules link against them.
"""

from typing import BinaryIO

from fleetprof_agent.runtimes.cold_code import Range, as_offsets, parts_of
from fleetprof_agent.runtimes.cpython import layouts
from fleetprof_agent.runtimes.cpython.builds import MAX_LOOP_PARTS, Build
from fleetprof_agent.worker.elf_file import ElfFile, is_elf
from fleetprof_agent.worker.elf_symbols import Symbol, Symbols

_LOOP = b"_PyEval_EvalFrameDefault"
_RELEASE_CANDIDATE = 0xC
# Before 3.11 there is no Py_Version. Each of these first came with its version.
_FIRST_IN = {b"PyIter_Send": 10, b"PyFrame_GetCode": 9, b"Py_RunMain": 8}


def inspect(stream: BinaryIO) -> bytes:
    if not is_elf(stream):
        return b""
    elf = ElfFile(stream)
    has_runtime = bool(elf.section(".PyRuntime"))
    if not elf.is_64_bit or elf.byte_order != "<":
        return Build("a 32-bit build of CPython").pack() if has_runtime else b""
    symbols = Symbols(elf)
    if not (has_runtime or symbols.exported(b"Py_GetVersion")):
        return b""
    build = _build(elf, symbols)
    return build.pack() if build else b""


def _build(elf: ElfFile, symbols: Symbols) -> Build | None:
    """None for a static program from before 3.13 with no symbols: only the kernel can tell."""
    section = elf.section(".PyRuntime")
    runtime = symbols.find(b"_PyRuntime") or (section and Symbol(section.sh_addr, 0))
    stated = elf.read_at(runtime.address, 1024) if runtime else b""
    stated = stated if stated.startswith(layouts.DEBUG_COOKIE) else b""
    version = _version(elf, symbols, stated)
    if version is None:
        return Build("CPython 3.7 or older") if symbols.find(b"Py_GetVersion") else None
    major, minor, level = version >> 24, version >> 16 & 0xFF, version >> 4 & 0xF
    name = f"CPython {major}.{minor}"
    if major != 3 or minor not in layouts.LAYOUTS:
        return Build(name)
    if level < _RELEASE_CANDIDATE:
        return Build(f"an alpha or beta of {name}")
    if _word(stated, layouts.DEBUG_FREE_THREADED):
        return Build(f"a free-threaded build of {name}")
    if symbols.find(b"_Py_NegativeRefcount"):
        return Build(f"a debug build of {name}")
    places = layouts.DEBUG_OFFSETS.get(minor, {})
    layout = layouts.LAYOUTS[minor]
    if any(_word(stated, at) != getattr(layout, member) for member, at in places.items()):
        return Build(f"a build of {name} with an unknown layout")
    return Build("", minor, _loop(elf, symbols))


def _version(elf: ElfFile, symbols: Symbols, stated: bytes) -> int | None:
    """As PY_VERSION_HEX has it."""
    if stated:
        return _word(stated, layouts.DEBUG_VERSION) & 0xFFFFFFFF
    if symbol := symbols.find(b"Py_Version"):
        return _word(elf.read_at(symbol.address, 4), 0)
    minor = next((minor for name, minor in _FIRST_IN.items() if symbols.find(name)), None)
    return minor and 0x030000F0 | minor << 16


def _loop(elf: ElfFile, symbols: Symbols) -> tuple[Range, ...]:
    """Empty in a static program with no symbols at all, whose frames then follow the native."""
    return as_offsets(elf, parts_of(elf, symbols, _LOOP))[:MAX_LOOP_PARTS]


def _word(data: bytes, at: int) -> int:
    return int.from_bytes(data[at : at + 8], "little")
