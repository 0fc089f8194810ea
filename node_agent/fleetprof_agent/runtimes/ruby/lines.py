"""The line that each position in a function's code belongs to.

Ruby keeps an entry for each run of instructions, and finds a position's by its rank: how many runs
begin at or before it. The first ranks are stored as they are, in 7 bits each. Then come blocks,
each with the rank before it and a bit for each of its positions.
"""

import struct

from fleetprof_agent.bpfload.layout import shared

_FIRST_RANKS: int = shared.RUBY_FIRST_RANKS
_PER_WORD: int = shared.RUBY_RANKS_PER_WORD
_PER_BLOCK: int = shared.RUBY_RANKS_PER_BLOCK
_RANK_BITS = 7
_FIRST_BYTES = _FIRST_RANKS // _PER_WORD * 8
_BLOCK = struct.Struct(f"<I12x{_PER_BLOCK // 8}s")


def line_at(ranks: bytes, entries: bytes, position: int) -> int:
    """Zero where the tables were cut short. A function with one entry has no ranks."""
    at = (_rank(ranks, position) - 1 if ranks else 0) * shared.RUBY_LINE_ENTRY_BYTES
    if not 0 <= at <= len(entries) - shared.RUBY_LINE_ENTRY_BYTES:
        return 0
    return max(int.from_bytes(entries[at : at + 4], "little", signed=True), 0)


def _rank(ranks: bytes, position: int) -> int:
    if position < _FIRST_RANKS:
        index, within = divmod(position, _PER_WORD)
        word = int.from_bytes(ranks[8 * index : 8 * index + 8], "little")
        return word >> _RANK_BITS * within & (1 << _RANK_BITS) - 1
    index, within = divmod(position - _FIRST_RANKS, _PER_BLOCK)
    at = _FIRST_BYTES + index * _BLOCK.size
    if at + _BLOCK.size > len(ranks):
        return 0
    before, bits = _BLOCK.unpack_from(ranks, at)
    return int(before) + (int.from_bytes(bits, "little") & (2 << within) - 1).bit_count()
