"""Runs DWARF call frame instructions for x86-64, and keeps only what the kernel needs of them:
the CFA, and where the return address and the caller's rbp and rbx are.
"""

import functools
import re
from typing import NamedTuple

from fleetprof_agent.unwind.leb128 import signed, unsigned
from fleetprof_agent.unwind.rows import (
    FP_AT_FP,
    FP_LOST,
    FP_UNCHANGED,
    Kind,
    fp_saved_at,
    frame_rule,
    is_without_frame,
    pack_rule,
    step,
    without_return,
)

_RBX, _RBP, _RSP, _RIP = 3, 6, 7, 16
_MAX_REMEMBERED = 64

# Where the return address is, if not in the register with that number.
_BELOW_CFA, _NOWHERE, _ELSEWHERE = range(_RIP, _RIP + 3)

_ADVANCE_BYTES = {0x02: 1, 0x03: 2, 0x04: 4}
_OFFSET_EXTENDED, _RESTORE_EXTENDED, _UNDEFINED, _SAME_VALUE, _REGISTER = range(0x05, 0x0A)
_REMEMBER, _RESTORE, _DEF_CFA, _DEF_CFA_REGISTER, _DEF_CFA_OFFSET = range(0x0A, 0x0F)
_DEF_CFA_EXPRESSION, _EXPRESSION, _OFFSET_EXTENDED_SF, _DEF_CFA_SF = range(0x0F, 0x13)
_DEF_CFA_OFFSET_SF, _VAL_OFFSET, _VAL_OFFSET_SF, _VAL_EXPRESSION = range(0x13, 0x17)
_GNU_ARGS_SIZE, _GNU_NEGATIVE_OFFSET = 0x2E, 0x2F
_SAVES_ANOTHER = frozenset(0x80 + each for each in range(_RIP) if each not in (_RBX, _RBP))

_NUMBER = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
# rsp + 8 + 8 * ((rip & 15) >= N)
_PLT = re.compile(rb"\x77\x08\x80\x00\x3f\x1a([\x30-\x3f])\x2a\x33\x24\x22")
# *(rbp or rsp + N) + M
_DEREF = re.compile(rb"[\x76\x77]" + _NUMBER + rb"\x06(?:\x23([\x00-\x7f]))?")
# *(rsp + N + 8 * R) + 8
_INDEXED = re.compile(rb"\x77" + _NUMBER + rb"([\x70-\x7f])\x00\x38\x1e\x22\x06\x23\x08")
_SP_IN_UCONTEXT = b"\x77\xa0\x01\x06"
_AT_RBP = b"\x76\x00"


class State(NamedTuple):
    base: int | bytes = b""
    """The CFA's register, or its expression."""
    offset: int = 0
    fp: int = FP_UNCHANGED
    return_address: int = _ELSEWHERE
    bx: int = FP_UNCHANGED


class Common(NamedTuple):
    """What a CIE gives its functions."""

    code_unit: int
    data_unit: int
    initial: State = State()


def initial_state(common: Common, program: bytes) -> State:
    return _run(common, program, 1 << 32)[1]


def steps_of(common: Common, program: bytes, length: int) -> list[int]:
    """The rows of a function. From an instruction that can't be read on, they are unsupported."""
    steps = _run(common, program, length)[0]
    # A frame that is set up, and never taken down.
    if (
        len(steps) > 1
        and not any(is_without_frame(each >> 32) for each in steps[:0:-1])
        and is_without_frame(steps[0] >> 32)
    ):
        steps[-1] = step(steps[-1] & 0xFFFFFFFF, without_return(steps[-1] >> 32))
    return steps


def _run(common: Common, program: bytes, length: int) -> tuple[list[int], State]:
    code_unit, data_unit, initial = common
    base, offset, fp, return_address, bx = initial
    steps: list[int] = []
    remembered: list[tuple[int | bytes, int, int, int, int]] = []
    at = distance = 0
    last_rule, end = -1, len(program)
    try:
        while at < end:
            code = program[at]
            at += 1
            if 0x40 <= code < 0x80 or 0x02 <= code <= 0x04:
                advance = code - 0x40
                if advance < 0:
                    advance = int.from_bytes(program[at : at + _ADVANCE_BYTES[code]], "little")
                    at += _ADVANCE_BYTES[code]
                if distance + advance * code_unit >= length:
                    break
                if advance and (rule := _rule(base, offset, fp, return_address, bx)) != last_rule:
                    steps.append((last_rule := rule) << 32 | distance)  # A step, but sooner.
                distance += advance * code_unit
            elif code == _DEF_CFA_OFFSET:
                offset, at = (program[at], at + 1) if program[at] < 0x80 else unsigned(program, at)
            elif code == 0:
                continue
            elif code in _SAVES_ANOTHER and program[at] < 0x80:
                at += 1
            elif code == _DEF_CFA:
                base, at = unsigned(program, at)
                offset, at = unsigned(program, at)
            elif code == _DEF_CFA_REGISTER:
                base, at = unsigned(program, at)
            elif code == _REMEMBER and len(remembered) < _MAX_REMEMBERED:
                remembered.append((base, offset, fp, return_address, bx))
            elif code == _RESTORE:
                base, offset, fp, return_address, bx = remembered.pop()
            elif code == _DEF_CFA_EXPRESSION:
                base, at = _block(program, at)
            elif code in (_DEF_CFA_SF, _DEF_CFA_OFFSET_SF):
                if code == _DEF_CFA_SF:
                    base, at = unsigned(program, at)
                offset, at = signed(program, at)
                offset *= data_unit
            elif code == _GNU_ARGS_SIZE:
                _, at = unsigned(program, at)
            else:
                register, at = (code & 0x3F, at) if code >= 0x80 else unsigned(program, at)
                as_fp, as_return_address, at = _register_rule(common, code, program, at)
                if register == _RBP:
                    fp = as_fp
                elif register == _RIP:
                    return_address = as_return_address
                elif register == _RBX:
                    bx = as_fp
        rule = _rule(base, offset, fp, return_address, bx)
    except (IndexError, ValueError):
        rule, base = Kind.UNSUPPORTED, b""
    if rule != last_rule:
        steps.append(step(distance, rule))
    return steps, State(base, offset, fp, return_address, bx)


def _register_rule(common: Common, code: int, program: bytes, at: int) -> tuple[int, int, int]:
    """What an instruction would mean for rbp or rbx, and for the return address."""
    if code >= 0xC0 or code == _RESTORE_EXTENDED:
        return common.initial.fp, common.initial.return_address, at
    if code >= 0x80 and common.data_unit == -8 and 1 < program[at] < 0x80:
        return program[at], _ELSEWHERE, at + 1
    if code >= 0x80 or code in (_OFFSET_EXTENDED, _OFFSET_EXTENDED_SF, _GNU_NEGATIVE_OFFSET):
        units, at = (signed if code == _OFFSET_EXTENDED_SF else unsigned)(program, at)
        below_cfa = units * common.data_unit * (1 if code == _GNU_NEGATIVE_OFFSET else -1)
        return fp_saved_at(below_cfa), _BELOW_CFA if below_cfa == 8 else _ELSEWHERE, at
    if code == _UNDEFINED:
        return FP_LOST, _NOWHERE, at
    if code == _SAME_VALUE:
        return FP_UNCHANGED, _ELSEWHERE, at
    if code in (_REGISTER, _VAL_OFFSET, _VAL_OFFSET_SF):
        other, at = unsigned(program, at)
        return FP_LOST, other if code == _REGISTER and other < _RIP else _ELSEWHERE, at
    if code in (_EXPRESSION, _VAL_EXPRESSION):
        expression, at = _block(program, at)
        return FP_AT_FP if (code, expression) == (_EXPRESSION, _AT_RBP) else FP_LOST, _ELSEWHERE, at
    raise ValueError(f"instruction {code:#x}")


def _block(program: bytes, at: int) -> tuple[bytes, int]:
    length, at = unsigned(program, at)
    return program[at : at + length], at + length


@functools.lru_cache(maxsize=1 << 16)
def _rule(base: int | bytes, offset: int, fp: int, return_address: int, bx: int) -> int:
    if return_address == _NOWHERE:
        return pack_rule(Kind.OUTERMOST)
    if base == _SP_IN_UCONTEXT and return_address == _ELSEWHERE:
        return pack_rule(Kind.SIGNAL)
    # Compilers leave this rule standing after the epilogue has changed the register.
    if fp == FP_AT_FP and not (isinstance(base, bytes) and base.startswith(_AT_RBP[:1])):
        fp = FP_LOST
    if base == _RSP and return_address < _RIP:
        return pack_rule(Kind.RETURN_IN_REGISTER, offset << 4 | return_address, fp)
    if return_address != _BELOW_CFA:
        return pack_rule(Kind.UNSUPPORTED)
    if isinstance(base, bytes):
        return _expression_rule(base, fp)
    if base in (_RSP, _RBP):
        return frame_rule(Kind.SP if base == _RSP else Kind.FP, offset, fp, bx)
    return pack_rule(Kind.REGISTER, offset << 4 | base, fp) if base < _RIP else Kind.UNSUPPORTED


def _expression_rule(cfa: bytes, fp: int) -> int:
    if plt := _PLT.fullmatch(cfa):
        return pack_rule(Kind.PLT, plt[1][0] - 0x30, fp)
    if indexed := _INDEXED.fullmatch(cfa):
        return pack_rule(Kind.INDEXED, signed(cfa, 1)[0] << 4 | indexed[1][0] & 15, fp)
    if (deref := _DEREF.fullmatch(cfa)) and not (added := ord(deref[1] or b"\0")) % 8:
        kind = Kind.FP_DEREF if cfa[0] == _AT_RBP[0] else Kind.SP_DEREF
        return pack_rule(kind, signed(cfa, 1)[0] << 4 | added // 8, fp)
    return pack_rule(Kind.UNSUPPORTED)
