"""Finds the GNU build ID among ELF notes, of a binary or of the kernel."""

import struct

from fleetprof_agent.process.symbol_table import MAX_BUILD_ID_BYTES

_NT_GNU_BUILD_ID = 3


def build_id_in(notes: bytes, byte_order: str = "=", alignment: int = 4) -> bytes:
    header = struct.Struct(f"{byte_order}III")
    position = 0
    while position + header.size <= len(notes):
        owner_size, size, kind = header.unpack_from(notes, position)
        owner_at = position + header.size
        value_at = _align(owner_at + owner_size, alignment)
        if kind == _NT_GNU_BUILD_ID and notes[owner_at : owner_at + owner_size] == b"GNU\0":
            value = notes[value_at : value_at + size]
            return value if len(value) == size <= MAX_BUILD_ID_BYTES else b""
        position = _align(value_at + size, alignment)
    return b""


def _align(position: int, alignment: int) -> int:
    return -(-position // alignment) * alignment
