"""Reads the entries of .eh_frame and .debug_frame. A damaged entry costs only its own function."""

import struct
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from fleetprof_agent.unwind import cfi
from fleetprof_agent.unwind.leb128 import signed, unsigned
from fleetprof_agent.unwind.rows import Span
from fleetprof_agent.worker.elf_file import MAX_SECTION_BYTES, ElfFile

_MAX_FUNCTION_BYTES = 1 << 28
_MAX_CIES = 1 << 16
_ENTRY = struct.Struct("<II")
_DEBUG_CIE = 0xFFFFFFFF
_ABSOLUTE, _PC_RELATIVE = 0x00, 0x10
_USUAL_ENCODING, _USUAL_RANGE = 0x1B, struct.Struct("<ii")
_FORMS = {
    form: struct.Struct(f"<{code}")
    for form, code in {0: "Q", 2: "H", 3: "I", 4: "Q", 10: "h", 11: "i", 12: "q"}.items()
}
_DAMAGE = (LookupError, ValueError, struct.error)


class _Cie(NamedTuple):
    common: cfi.Common
    encoding: int
    is_augmented: bool


def eh_frame_spans(elf: ElfFile) -> Iterator[Span]:
    yield from spans_in(*_eh_frame(elf))


def eh_frame_ranges(elf: ElfFile) -> Iterator[tuple[int, int]]:
    """Each function's address and length, which are far quicker to read than its rules."""
    return (each[:2] for each in _functions_in(*_eh_frame(elf)))


def _eh_frame(elf: ElfFile) -> tuple[bytes, int]:
    """Its content, which is empty if there is none, and its address."""
    if section := elf.section(".eh_frame"):
        return elf.content(section), section.sh_addr
    # Without section headers, the segment that the C++ runtime goes by still leads to it.
    for segment in elf.segments:
        if segment.p_type == "PT_GNU_EH_FRAME":
            header = elf.read_at(segment.p_vaddr, 12)
            try:
                address, _ = _pointer(header, 4, header[1], segment.p_vaddr)
            except _DAMAGE:
                break
            return elf.read_at(address, MAX_SECTION_BYTES), address
    return b"", 0


def debug_frame_spans(elf: ElfFile) -> Iterator[Span]:
    if section := elf.section(".debug_frame"):
        yield from spans_in(elf.content(section), None)


def spans_in(data: bytes, loaded_at: int | None) -> Iterator[Span]:
    """`loaded_at` is the address of an .eh_frame. A .debug_frame has none."""
    # Thousands of functions in a binary have the very same instructions.
    known: dict[tuple[int, bytes], array[int]] = {}
    for address, length, common, key in _functions_in(data, loaded_at):
        steps = known.get(key)
        if steps is None:
            steps = known[key] = array("Q", cfi.steps_of(common, key[1], _MAX_FUNCTION_BYTES))
        if steps[-1] & 0xFFFFFFFF >= length:
            steps = array("Q", cfi.steps_of(common, key[1], length))
        yield Span(address, length, steps)


def _functions_in(
    data: bytes, loaded_at: int | None
) -> Iterator[tuple[int, int, cfi.Common, tuple[int, bytes]]]:
    """Each one's address, length and CIE, and then that CIE's place with its own instructions."""
    cies: dict[int, _Cie] = {}
    end = 0
    while end + _ENTRY.size <= len(data):
        start = end
        size, link = _ENTRY.unpack_from(data, start)
        end = start + 4 + size
        if size < 4 or end > len(data):
            return
        entry = data[start:end]
        try:
            if link == (_DEBUG_CIE if loaded_at is None else 0):
                if len(cies) < _MAX_CIES:
                    cies[start] = _read_cie(entry)
                continue
            cie_at = link if loaded_at is None else start + 4 - link
            common, encoding, is_augmented = cies[cie_at]
            if encoding == _USUAL_ENCODING:
                address, length = _USUAL_RANGE.unpack_from(entry, _ENTRY.size)
                address += (loaded_at or 0) + start + _ENTRY.size
                at = _ENTRY.size + _USUAL_RANGE.size
            else:
                address, at = _pointer(entry, _ENTRY.size, encoding, (loaded_at or 0) + start)
                length, at = _pointer(entry, at, encoding & 0x0F, 0)
            if is_augmented:
                skipped, at = unsigned(entry, at)
                at += skipped
        except _DAMAGE:
            continue
        if 0 < length <= _MAX_FUNCTION_BYTES:
            yield address, length, common, (cie_at, entry[at:])


def _read_cie(entry: bytes) -> _Cie:
    version, at = entry[_ENTRY.size], entry.index(0, _ENTRY.size + 1) + 1
    augmentation = entry[_ENTRY.size + 1 : at - 1]
    if version not in (1, 3, 4) or augmentation[:1] not in (b"", b"z"):
        raise ValueError("an unknown kind of CIE")
    code_unit, at = unsigned(entry, at + (2 if version == 4 else 0))
    data_unit, at = signed(entry, at)
    _, at = unsigned(entry, at)
    encoding = _ABSOLUTE
    if augmentation:
        length, item = unsigned(entry, at)
        at = item + length
        for letter in augmentation[1:].decode():
            if letter == "R":
                encoding = entry[item]
            elif letter == "P":
                item += _FORMS[entry[item] & 0x0F].size
            item += letter in "RPL"
    if not code_unit:
        raise ValueError("its code has no size")
    common = cfi.Common(code_unit, data_unit)
    initial = cfi.initial_state(common, entry[at:])
    return _Cie(common._replace(initial=initial), encoding, bool(augmentation))


def _pointer(data: bytes, at: int, encoding: int, data_address: int) -> tuple[int, int]:
    form = _FORMS[encoding & 0x0F]
    (value,) = form.unpack_from(data, at)
    if encoding & 0xF0 == _PC_RELATIVE:
        value += data_address + at
    elif encoding & 0xF0 != _ABSOLUTE:
        raise ValueError("an unknown kind of pointer")
    return value, at + form.size
