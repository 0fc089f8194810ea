"""What one x86-64 instruction does to the stack pointer and the frame pointer."""

from typing import Any, NamedTuple

from iced_x86 import (
    FlowControl,
    InstructionInfoFactory,
    Mnemonic,
    OpAccess,
    OpKind,
    Register,
    RegisterExt,
)

from fleetprof_agent.unwind.rows import (
    FP_LOST,
    FP_UNCHANGED,
    Kind,
    fp_saved_at,
    frame_rule,
    pack_rule,
)

_STANDARD_FP = 16
_READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.NONE)
_IMMEDIATES = (OpKind.IMMEDIATE8TO64, OpKind.IMMEDIATE32TO64)
_information = InstructionInfoFactory()


class Frame(NamedTuple):
    """How far below the CFA each pointer is, where that is known."""

    sp: int | None = 8
    fp: int | None = None
    saved: int = FP_UNCHANGED
    """Where the caller's frame pointer is."""

    @property
    def rule(self) -> int | None:
        if self is OUTERMOST:
            return pack_rule(Kind.OUTERMOST)
        # Paths that meet after an alloca agree only on the frame pointer.
        if self.fp is not None and (self.fp == _STANDARD_FP or self.sp is None):
            return frame_rule(Kind.FP, self.fp, self.saved)
        return frame_rule(Kind.SP, self.sp, self.saved) if self.sp and self.sp >= 8 else None


ENTRY = Frame()
OUTERMOST = Frame(None, None, FP_LOST)


def after(frame: Frame, instruction: Any) -> Frame:
    """For an instruction that goes on to another in the same function."""
    if frame is OUTERMOST or instruction.flow_control != FlowControl.NEXT:
        return frame
    sp, fp, saved = frame
    mnemonic = instruction.mnemonic
    first = _register(instruction, 0)
    if mnemonic == Mnemonic.LEAVE:
        return _popped_fp(Frame(fp, fp, saved))
    if change := instruction.stack_pointer_increment:
        if first == Register.RBP and change > 0:
            return _popped_fp(frame)
        sp = None if sp is None or first == Register.RSP else sp - change
        if first == Register.RBP and saved == FP_UNCHANGED:
            saved = fp_saved_at(sp or 0)
        return Frame(sp, fp, saved)
    second = _register(instruction, 1)
    if {Register.RSP, Register.RBP}.isdisjoint((first, second)):
        return frame
    if _writes(instruction, Register.RSP):
        sp = _result(frame, instruction)
    if _writes(instruction, Register.RBP):
        if saved == FP_UNCHANGED and mnemonic == Mnemonic.XOR and first == second:
            return OUTERMOST  # The ABI's mark for where a thread begins.
        fp = _result(frame, instruction) if second != Register.NONE or sp is None else None
        saved = saved or FP_LOST
    return Frame(sp, fp, saved)


def _popped_fp(frame: Frame) -> Frame:
    sp = frame.fp if frame.fp == _STANDARD_FP else frame.sp
    is_restored = sp is not None and frame.saved == fp_saved_at(sp) != FP_LOST
    return Frame(sp and sp - 8, None, FP_UNCHANGED if is_restored else frame.saved or FP_LOST)


def _register(instruction: Any, operand: int) -> int:
    if operand >= instruction.op_count or instruction.op_kind(operand) != OpKind.REGISTER:
        return int(Register.NONE)
    return int(RegisterExt.full_register(instruction.op_register(operand)))


def _writes(instruction: Any, register: int) -> bool:
    information = _information.info(instruction)
    return any(
        _register(instruction, operand) == register and information.op_access(operand) not in _READS
        for operand in (0, 1)
    )


def _result(frame: Frame, instruction: Any) -> int | None:
    """How far below the CFA its result points, if it only copies or moves a known pointer."""
    depths = {Register.RSP: frame.sp, Register.RBP: frame.fp}
    mnemonic = instruction.mnemonic
    if instruction.op0_register not in depths:
        return None
    if mnemonic == Mnemonic.MOV and instruction.op1_kind == OpKind.REGISTER:
        source, change = instruction.op1_register, 0
    elif mnemonic == Mnemonic.LEA and instruction.memory_index == Register.NONE:
        source, change = instruction.memory_base, _signed(instruction.memory_displacement)
    elif mnemonic in (Mnemonic.ADD, Mnemonic.SUB) and instruction.op1_kind in _IMMEDIATES:
        source, change = instruction.op0_register, _signed(instruction.immediate(1))
        change *= 1 if mnemonic == Mnemonic.ADD else -1
    else:
        return None
    depth = depths.get(source)
    return None if depth is None else depth - change


def _signed(word: int) -> int:
    return (word + (1 << 63)) % (1 << 64) - (1 << 63)
