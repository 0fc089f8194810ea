"""A word by which the kernel can tell that a library is still where the agent saw it.

`dlclose` and `dlopen` can put another library at the same address, unseen. So on entering a library
the unwinder compares this word in memory with the file's. If they differ it uses no table.
"""

import struct
from typing import BinaryIO, NamedTuple

from fleetprof_agent.process.build_id import build_id_in

_FIRST_PAGE_BYTES = 4096
_FILE_HEADER = struct.Struct("<16xH14xQ16xH")
"""Its type, and the offset and number of its segments."""
_SECTIONS_OFFSET_AT = 40
_SEGMENT = struct.Struct("<IIQQ8xQ8xQ")
_ET_DYN, _PT_LOAD, _PT_INTERP, _PT_NOTE, _PF_X, _PF_W = 3, 1, 3, 4, 1, 2


class Mark(NamedTuple):
    word: int = 0
    """Zero where there is nothing to check."""
    distance: int = 0
    """From where a mapping of its code would have the start of the file. It wraps around."""


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int
    alignment: int


def mark_of(stream: BinaryIO) -> Mark:
    """Part of the build ID, or else where the sections are listed, which follows from its size.

    Both are in the first page, which the loader has just read when it has loaded a library.
    """
    stream.seek(0)
    page = stream.read(_FIRST_PAGE_BYTES).ljust(_FIRST_PAGE_BYTES, b"\0")
    kind, first, count = _FILE_HEADER.unpack_from(page)
    listed = page[first : first + count * _SEGMENT.size]
    if kind != _ET_DYN or len(listed) != count * _SEGMENT.size:
        return Mark()
    segments = [_Segment(*fields) for fields in _SEGMENT.iter_unpack(listed)]
    loads = [each for each in segments if each.kind == _PT_LOAD]
    shifts = {each.address - each.offset for each in loads if each.flags & _PF_X}
    # What can be run as a program is never unloaded.
    is_program = any(each.kind == _PT_INTERP for each in segments)
    if is_program or len(shifts) != 1 or loads[0].offset or loads[0].flags & _PF_W:
        return Mark()
    at = _SECTIONS_OFFSET_AT
    for notes in (each for each in segments if each.kind == _PT_NOTE):
        content = page[notes.offset : notes.offset + notes.size]
        build_id = build_id_in(content, "<", 8 if notes.alignment == 8 else 4)
        if len(build_id) >= 8:
            at = notes.offset + content.find(build_id)
    distance = loads[0].address + at - shifts.pop()
    return Mark(int.from_bytes(page[at : at + 8], "little"), distance % (1 << 64))
