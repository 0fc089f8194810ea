"""Rows for code that states none, such as all of musl, worked out from its instructions.

Each piece of code is followed along every branch, from a guess at its frame: that a function
begins there, or that a switch nearby jumps there. The guess is kept only if all paths agree, every
return finds the stack as the call left it, and something bears it out. Other code gets no rows.
"""

import re
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from iced_x86 import Decoder, FlowControl, Mnemonic, Register

from fleetprof_agent.unwind.rows import Span, step
from fleetprof_agent.unwind.stack_effects import ENTRY, OUTERMOST, Frame, after

_MAX_CALL_DEPTH = 40
_SWITCHES_TRIED = 3
_STEPS_PER_BYTE = 2
_ALIGNMENT = 16
# jmp *slot(%rip), which some linkers leave undescribed.
_PLT_ENTRY = re.compile(rb"(\xf3\x0f\x1e\xfa)?\xf2?\xff\x25")
_PADDING = (Mnemonic.NOP, Mnemonic.INT3)
_ARGUMENTS = (Register.RDI, Register.RSI, Register.RDX, Register.RCX, Register.R8, Register.R9)
_CALLS = (FlowControl.CALL, FlowControl.INDIRECT_CALL)
_JUMPS = (FlowControl.UNCONDITIONAL_BRANCH, FlowControl.CONDITIONAL_BRANCH)
_ENDS = (FlowControl.RETURN, FlowControl.UNCONDITIONAL_BRANCH, FlowControl.INDIRECT_BRANCH)
_DEAD_ENDS = (Mnemonic.HLT, Mnemonic.INT3, Mnemonic.UD2, Mnemonic.UD1, Mnemonic.UD0)


_Edges = defaultdict[int, list[int]]


@dataclass
class _Guess:
    rules: dict[int, tuple[int, int]] = field(default_factory=dict)
    """By an instruction's address: its length and its rule."""
    switches: list[tuple[int, Frame]] = field(default_factory=list)
    successors: _Edges = field(default_factory=lambda: defaultdict(list))
    """Without the way back from calls that are not known to return."""
    predecessors: _Edges = field(default_factory=lambda: defaultdict(list))
    proofs: set[int] = field(default_factory=set)
    """Returns, and places where it meets code that is known."""
    aligned_calls: set[int] = field(default_factory=set)
    passed: set[int] = field(default_factory=set)
    """Addresses that it hands to other functions."""
    may_return: bool = False

    def link(self, source: int, target: int, is_doubtful: bool = False) -> None:
        self.predecessors[target].append(source)
        if not is_doubtful:
            self.successors[source].append(target)


def inferred_spans(gaps: dict[int, bytes], entry_point: int) -> Iterator[Span]:
    """`gaps` is the code without rows, by address. The spans are in order."""
    reader = _Reader(gaps)
    reader.read_all(entry_point)
    return _joined(reader.rules)


class _Reader:
    def __init__(self, gaps: dict[int, bytes]) -> None:
        self._gaps, self._starts = gaps, sorted(gaps)
        self._decoders = {start: Decoder(64, code, ip=start) for start, code in gaps.items()}
        self._steps_left = _STEPS_PER_BYTE * sum(map(len, gaps.values()))
        self._switches: list[tuple[int, Frame]] = []
        self._returns: dict[int, bool | None] = {}
        self._passed: set[int] = set()
        self.rules: dict[int, tuple[int, int]] = {}

    def read_all(self, entry_point: int) -> None:
        self._try(entry_point, OUTERMOST)
        for start, code in self._gaps.items():
            address = start
            while address < start + len(code) and self._steps_left > 0:
                address = self._read_from(address, code[address - start : address - start + 8])
        # A callback that only jumps on has nothing of its own to bear it out.
        for address in sorted(self._passed):
            self._try(address, ENTRY, is_sure=True)

    def _read_from(self, address: int, code: bytes) -> int:
        """Returns where to look next."""
        if address in self.rules:
            return address + self.rules[address][0]
        instruction = self._decode(address)
        if instruction is None:  # A damaged file's sections overlap.
            return address + len(code)
        if instruction.mnemonic in _PADDING or not code[0]:
            return address + (instruction.len if code[0] else 1)
        nearest = bisect_right(self._switches, address, key=_address)
        nearby = [frame for _, frame in self._switches[max(nearest - _SWITCHES_TRIED, 0) : nearest]]
        for frame in dict.fromkeys([*reversed(nearby), ENTRY]):
            if self._try(address, frame, is_sure=frame == ENTRY and bool(_PLT_ENTRY.match(code))):
                return address
        while (
            instruction is not None
            and _falls_through(instruction)
            and instruction.ip not in self.rules
        ):
            address = instruction.next_ip
            instruction = self._decode(address)
        return address if instruction is None else address + max(instruction.len, 1)

    def _try(self, address: int, frame: Frame, is_sure: bool = False, depth: int = 0) -> bool:
        guess = self._follow(address, frame, depth)
        if guess is None or not guess.rules:
            return False
        direct = _reachable({address}, guess.successors)
        if not (is_sure or guess.proofs & direct or guess.aligned_calls & direct):
            return False
        # What follows a call into unknown code is another function, if that call never returns.
        proven = _reachable(guess.proofs | direct, guess.predecessors)
        kept = _reachable(proven, guess.successors)
        self.rules.update((at, rule) for at, rule in guess.rules.items() if at in kept)
        for switch in guess.switches:
            if switch[0] in kept:
                insort(self._switches, switch, key=_address)
        self._returns[address] = guess.may_return
        self._passed |= guess.passed
        return True

    def _follow(self, start: int, first: Frame, depth: int) -> _Guess | None:
        """None if the code contradicts the frame that it was started with."""
        guess = _Guess()
        paths = [(start, first)]
        while paths:
            address, frame = paths.pop()
            rule = frame.rule
            if known := guess.rules.get(address) or self.rules.get(address):
                if known[1] != rule:
                    return None
                if address not in guess.rules:
                    guess.proofs.add(address)
                    guess.may_return = True
                continue
            instruction = self._decode(address)
            if instruction is None:
                guess.may_return = True
                continue
            if rule is None or instruction.is_invalid or self._steps_left <= 0:
                return None
            flow = instruction.flow_control
            if frame is OUTERMOST and flow not in (FlowControl.NEXT, *_CALLS):
                continue
            guess.rules[address] = (instruction.len, rule)
            returns: bool | None = _falls_through(instruction)
            if flow == FlowControl.RETURN:
                if frame.sp != ENTRY.sp:
                    return None
                guess.proofs.add(address)
                guess.may_return = True
            elif flow == FlowControl.INDIRECT_BRANCH:
                guess.switches.append((address, frame))
                guess.may_return = True
            elif flow in _JUMPS:
                guess.link(address, instruction.near_branch_target)
                paths.append((instruction.near_branch_target, frame))
            elif instruction.mnemonic == Mnemonic.LEA:
                if instruction.is_ip_rel_memory_operand and instruction.op0_register in _ARGUMENTS:
                    guess.passed.add(instruction.ip_rel_memory_address)
            elif instruction.mnemonic == Mnemonic.CALL:
                # Under a wrong guess the stack would be a return address away from aligned.
                if frame is OUTERMOST or (first == ENTRY and (frame.sp or 1) % _ALIGNMENT == 0):
                    guess.aligned_calls.add(address)
                if flow == FlowControl.CALL and frame is not OUTERMOST:
                    returns = self._returns_from(instruction.near_branch_target, depth)
                if returns is None and self._is_padded(instruction.next_ip):
                    returns = False
            if returns is not False:
                guess.link(address, instruction.next_ip, is_doubtful=returns is None)
                paths.append((instruction.next_ip, after(frame, instruction)))
        return guess

    def _returns_from(self, callee: int, depth: int) -> bool | None:
        """None where that is not known."""
        if callee not in self._returns and callee not in self.rules and depth < _MAX_CALL_DEPTH:
            self._returns[callee] = None
            self._try(callee, ENTRY, is_sure=True, depth=depth + 1)
        return self._returns.get(callee)

    def _is_padded(self, address: int) -> bool:
        instruction = self._decode(address)
        return instruction is None or instruction.mnemonic in _PADDING

    def _decode(self, address: int) -> Any:
        """None outside the gaps."""
        index = bisect_right(self._starts, address) - 1
        start = self._starts[index] if index >= 0 else None
        if start is None or address >= start + len(self._gaps[start]):
            return None
        self._steps_left -= 1
        decoder = self._decoders[start]
        decoder.position, decoder.ip = address - start, address
        return decoder.decode()


def _reachable(starts: set[int], edges: _Edges) -> set[int]:
    found, waiting = set(starts), list(starts)
    while waiting:
        for address in edges.get(waiting.pop(), ()):
            if address not in found:
                found.add(address)
                waiting.append(address)
    return found


def _address(switch: tuple[int, Frame]) -> int:
    return switch[0]


def _falls_through(instruction: Any) -> bool:
    return not (
        instruction.flow_control in _ENDS
        or instruction.mnemonic in _DEAD_ENDS
        or instruction.is_invalid
    )


def _joined(rules: dict[int, tuple[int, int]]) -> Iterator[Span]:
    start = end = last_rule = -1
    steps: list[int] = []
    for address in sorted(rules):
        length, rule = rules[address]
        if address < end:
            continue
        if address > end:
            if steps:
                yield Span(start, end - start, steps)
            start, steps, last_rule = address, [], -1
        if rule != last_rule:
            steps.append(step(address - start, last_rule := rule))
        end = address + length
    if steps:
        yield Span(start, end - start, steps)
