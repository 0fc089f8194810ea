"""The rows of bpf/unwind/rows_shared.h, and how the decoders hand them over."""

import functools
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared

ROW = struct.Struct("<II")
FP_UNCHANGED: int = shared.FP_UNCHANGED
FP_AT_FP: int = shared.FP_AT_FP
FP_LOST: int = shared.FP_LOST
BEFORE_ENTRY: int = shared.BEFORE_ENTRY

_FP_SHIFT: int = shared.RULE_KIND_BITS
_VALUE_SHIFT: int = shared.RULE_KIND_BITS + shared.RULE_FP_BITS
_VALUE_LIMIT: int = 1 << shared.RULE_VALUE_BITS - 1


class Kind(IntEnum):
    NONE = shared.RULE_NONE
    SP = shared.RULE_SP
    FP = shared.RULE_FP
    PLT = shared.RULE_PLT
    SIGNAL = shared.RULE_SIGNAL
    OUTERMOST = shared.RULE_OUTERMOST
    FP_DEREF = shared.RULE_FP_DEREF
    SP_DEREF = shared.RULE_SP_DEREF
    REGISTER = shared.RULE_REGISTER
    UNSUPPORTED = shared.RULE_UNSUPPORTED
    SWITCH = shared.RULE_SWITCH
    INDEXED = shared.RULE_INDEXED
    RETURN_IN_REGISTER = shared.RULE_RETURN_IN_REGISTER
    CHAINED = shared.RULE_CHAINED


class Span(NamedTuple):
    """The rows of one run of code, such as a function."""

    address: int
    length: int
    steps: Sequence[int]
    """Rising, from distance 0. Each is a `step`."""


def pack_rule(kind: Kind, value: int = 0, fp: int = FP_UNCHANGED) -> int:
    if not -_VALUE_LIMIT <= value < _VALUE_LIMIT:
        return int(Kind.UNSUPPORTED)
    return (kind | fp << _FP_SHIFT | value << _VALUE_SHIFT) & 0xFFFFFFFF


@functools.lru_cache(maxsize=1 << 12)
def frame_rule(kind: Kind, size: int, fp: int = FP_UNCHANGED, bx_slot: int = 0) -> int:
    """For SP and FP, whose values leave room for a note. `bx_slot` is as `fp_saved_at` gives it."""
    if size & shared.NOTE_MASK:
        return int(Kind.UNSUPPORTED)
    return pack_rule(kind, size | (bx_slot - 1 if 0 < bx_slot <= shared.NOTE_MASK else 0), fp)


def without_return(rule: int) -> int:
    is_noted = rule & (1 << _FP_SHIFT) - 1 in (Kind.SP, Kind.FP)
    return rule | shared.NOTE_NO_RETURN << _VALUE_SHIFT if is_noted else rule


@functools.lru_cache(maxsize=1 << 12)
def is_without_frame(rule: int) -> bool:
    """Whether the return address is on top of the stack."""
    return rule & (1 << _FP_SHIFT) - 1 == Kind.SP and rule >> _VALUE_SHIFT & ~shared.NOTE_MASK == 8


def fp_saved_at(below_cfa: int) -> int:
    slot, misaligned = divmod(below_cfa, 8)
    return slot if 0 < slot < FP_AT_FP and not misaligned else FP_LOST


def step(distance: int, rule: int) -> int:
    """A row as one number, so that adding its span's file offset finishes it."""
    return rule << 32 | distance
