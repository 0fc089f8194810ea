"""Fills this kernel's offsets and this agent's maps into compiled programs, and loads them.

The agent holds only their descriptors, so they go when it does.
"""

import contextlib
import errno
import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetprof_agent.bpfload.btf import kernel_offsets
from fleetprof_agent.bpfload.compiler import CONSTANT, compiled, placeholder
from fleetprof_agent.bpfload.libbpf import Map, ProgramType, load_program, verifier_log
from fleetprof_agent.system import host
from fleetprof_agent.system.problems import ProblemError, kernel_problem
from fleetprof_agent.worker.disk import DiskCache

HOST_CONSTANTS = ("CLOCK_TICK_NS", "BOOTTIME_OFFSET_NS")
NAMESPACE_CONSTANTS = ("PID_NAMESPACE_INODE", "PID_NAMESPACE_DEVICE")

_WIDE_LOAD, _MAP_FD = 0x18, 1
_INSTRUCTION_BYTES = 8
_HALF = struct.Struct("<4xI")


@dataclass(frozen=True)
class Programs:
    fds: dict[str, int]
    without_btf: str
    """Why the reduced programs were loaded, which read no kernel structs. Empty for the full."""
    cpu_ns: int
    """The compiler's."""


def _host_constants() -> dict[str, int]:
    values = (host.CLOCK_TICK_NS, host.boottime_offset_ns())
    constants = dict(zip(HOST_CONSTANTS, values, strict=True))
    if namespace := host.nested_pid_namespace():
        device = os.major(namespace.st_dev) << 20 | os.minor(namespace.st_dev)
        constants.update(zip(NAMESPACE_CONSTANTS, (namespace.st_ino, device), strict=True))
    return constants


def load_programs(
    source: str,
    functions: Sequence[str],
    maps: Sequence[Map],
    disk: DiskCache | None,
    kind: ProgramType = ProgramType.PERF_EVENT,
    more_offsets: Mapping[str, int] | None = None,
) -> Programs:
    """Only a timer's programs have a reduced form."""
    cpu_ns = 0

    def load(constants: Mapping[str, int]) -> dict[str, int]:
        nonlocal cpu_ns
        programs, spent_ns = compiled(source, constants, disk)
        cpu_ns += spent_ns
        values = {(CONSTANT, placeholder(name)): value for name, value in constants.items()}
        values |= {(_MAP_FD, placeholder(each.name.upper())): each.fd for each in maps}
        fds = {}
        with contextlib.ExitStack() as on_error:
            for name in functions:
                fds[name] = _load(name, _linked(programs[name], values), kind)
                on_error.callback(os.close, fds[name])
            on_error.pop_all()
        return fds

    try:
        offsets = kernel_offsets()
    except LookupError as error:
        why = str(error)
    else:
        try:
            constants = {**_host_constants(), **offsets, **(more_offsets or {})}
            return Programs(load(constants), "", cpu_ns)
        except ProblemError as error:
            if error.problem.reason != "ProgramRefused" or kind is not ProgramType.PERF_EVENT:
                raise
            # Lockdown, for one, forbids reading kernel memory and allows the rest.
            why = f"the kernel refused the programs that use it: {error}"
    return Programs(load(_host_constants()), why, cpu_ns)


def _linked(program: bytes, values: Mapping[tuple[int, int], int]) -> bytes:
    code = bytearray(program)
    for at in range(0, len(code), _INSTRUCTION_BYTES):
        if code[at] == _WIDE_LOAD and (kind := code[at + 1] >> 4):
            value = values[kind, _HALF.unpack_from(code, at)[0]] % (1 << 64)
            if kind == CONSTANT:
                code[at + 1] &= 0x0F
            code[at + 4 : at + 8] = (value & 0xFFFFFFFF).to_bytes(4, "little")
            code[at + 12 : at + 16] = (value >> 32).to_bytes(4, "little")
    return bytes(code)


def _load(name: str, code: bytes, kind: ProgramType) -> int:
    try:
        return load_program(name, code, kind=kind)
    except OSError as error:
        if error.errno == errno.EPERM:
            raise ProblemError(*kernel_problem(error)) from error
        last_words = " ".join(verifier_log(code, kind).splitlines()[:3])[:400]
        raise ProblemError(
            "ProgramRefused",
            f"{name}: {error.strerror} ({last_words}). fleetprof needs BPF with perf events and "
            "ring buffers; run `fleetprof doctor` on the node.",
        ) from error
