"""Makes a program of a compiled function and all that it calls, and loads it.

The compiler leaves a placeholder for each map, constant and call. So one compilation serves every
kernel, agent and type of program, and a runtime can be added without compiling the rest again.
"""

import contextlib
import ctypes
import errno
import os
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleetprof.api.reasons import FailureReason
from fleetprof_agent.bpfload.compiler import CALL, CONSTANT, INSTRUCTION, placeholder
from fleetprof_agent.bpfload.libbpf import Map, ProgramType, load_program
from fleetprof_agent.system.problems import ProblemError, kernel_problem

_WIDE_LOAD, _MOVE = 0x18, 0xB7
_MAP_FD = _LOCAL_FUNCTION = 1
_MAP_VALUE = 2
_MAX_HELPER = 1 << 12
_LOW_HALF = 0xFFFFFFFF
_LOG_BYTES = 1 << 20


class Linked(NamedTuple):
    code: bytes
    starts: dict[str, int]
    """The first instruction of each function."""


def link(
    name: str, functions: Mapping[str, bytes], constants: Mapping[str, int], maps: Iterable[Map]
) -> Linked:
    """A function that is not there gives zero, as does a value. Of two maps, the later counts."""
    values = {(CONSTANT, placeholder(each)): value for each, value in constants.items()}
    for each in maps:
        values |= {
            (kind, placeholder(each.name.upper())): each.fd for kind in (_MAP_FD, _MAP_VALUE)
        }
    callees = {placeholder(each): each for each in functions}
    code, starts, at = bytearray(functions[name]), {name: 0}, 0

    def write(index: int, operation: int, registers: int, number: int) -> None:
        fields = (operation, registers, 0, number & _LOW_HALF)
        INSTRUCTION.pack_into(code, index * INSTRUCTION.size, *fields)

    while at * INSTRUCTION.size < len(code):
        operation, registers, _, number = INSTRUCTION.unpack_from(code, at * INSTRUCTION.size)
        if operation == _WIDE_LOAD and (kind := registers >> 4):
            value = values.get((kind, number), 0) if kind == _MAP_VALUE else values[kind, number]
            is_number = kind == CONSTANT or (kind, number) not in values
            write(at, operation, registers & 0x0F if is_number else registers, value)
            write(at + 1, 0, 0, value >> 32)
        elif operation == CALL and (callee := callees.get(number)):
            if callee not in starts:
                starts[callee] = len(code) // INSTRUCTION.size
                code += functions[callee]
            write(at, CALL, _LOCAL_FUNCTION << 4, starts[callee] - at - 1)
        elif operation == CALL and number > _MAX_HELPER:
            write(at, _MOVE, 0, 0)
        at += 1
    return Linked(bytes(code), starts)


def load(name: str, program: Linked, kind: ProgramType) -> int:
    """Raises ProblemError, with the verifier's reason."""
    try:
        return load_program(name, program.code, kind, program.starts)
    except OSError as error:
        if error.errno == errno.EPERM:
            raise ProblemError(*kernel_problem(error)) from error
        log = ctypes.create_string_buffer(_LOG_BYTES)
        with contextlib.suppress(OSError):
            os.close(load_program(name, program.code, kind, program.starts, log))
        reason = " ".join(log.value.decode(errors="replace").splitlines()[:3])[:400]
        raise ProblemError(
            FailureReason.PROGRAM_REFUSED,
            f"{name}: {error.strerror} ({reason}). fleetprof needs BPF with perf events and "
            "ring buffers; run `fleetprof doctor` on the node.",
        ) from error
