"""Compiles BPF programs in a short-lived child, and keeps the result on disk.

BCC brings LLVM with it, about 90 MB that could never be given back. What it makes depends on no
kernel and no agent: each map, constant and call is a placeholder, which linker.py fills in.
"""

import hashlib
import itertools
import json
import os
import platform
import re
import struct
import subprocess
import sys
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from fleetprof.api.reasons import FailureReason
from fleetprof_agent.bpfload.bcc_child import system_bcc
from fleetprof_agent.bpfload.layout import BPF_FOLDER
from fleetprof_agent.system import child_memory
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.disk import DiskCache

CACHE_VARIABLE = "FLEETPROF_PROGRAM_CACHE"
CONSTANT = 15
"""In a wide load's source register. The kernel has no such kind, and refuses one left open."""
INSTRUCTION = struct.Struct("<BBhI")
"""Its operation, its two registers, an offset and a number."""
CALL = 0x85

_JUMP, _EXIT, _JUMP_CLASSES = 0x05, 0x95, (5, 6)
_VERSION = 3
_TIMEOUT_S = 300
_MAX_BYTES = 8 << 20
_CHILD_BYTES = 64 << 20
"""Of its own memory. Its libraries take more, but they are page cache."""
_MEMORY_PATIENCE_S = 10


class Compiled(NamedTuple):
    functions: dict[str, bytes]
    cpu_ns: int = 0


def placeholder(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


def compiled(
    sources: Sequence[str], constants: Iterable[str], disk: DiskCache | None = None
) -> Compiled:
    """Compiles files of bpf/ as one. `constants` become macros. Raises ProblemError."""
    texts = [path.read_text(encoding="utf-8") for path in sorted(BPF_FOLDER.rglob("*.[ch]"))]
    source = "".join(
        f'#line 1 "{name}"\n{(BPF_FOLDER / name).read_text(encoding="utf-8")}' for name in sources
    )
    flags = [f"-DFLEETPROF_{platform.machine().upper()}"]
    for macro, name in sorted(set(re.findall(r"\b(MAP|CALL|VALUE)\((\w+)\)", "".join(texts)))):
        flags.append(f"-D{macro}_{name}={placeholder(name)}")
    flags += [
        f"-D{name}=bpf_pseudo_fd({CONSTANT},{placeholder(name)})" for name in sorted(constants)
    ]

    if override := os.environ.get(CACHE_VARIABLE):
        disk = DiskCache(Path(override))
    bcc = system_bcc()
    folder = disk.open() if disk and bcc else None
    if not (disk and bcc and folder):
        return _compile(source, flags)
    digest = hashlib.sha256(repr((source, flags, texts)).encode() + bcc.read_bytes())
    entry = f"programs-v{_VERSION}-{digest.hexdigest()}"
    if content := disk.load(folder, entry, _MAX_BYTES):
        return Compiled(_from_hex(json.loads(content)))
    result = _compile(source, flags)
    content = json.dumps({name: code.hex() for name, code in result.functions.items()}).encode()
    disk.store(folder, entry, b"", content)
    return result


def _compile(source: str, flags: list[str]) -> Compiled:
    command = [sys.executable, "-P", "-m", f"{__package__}.bcc_child"]
    try:
        with child_memory.reserve(_CHILD_BYTES, _CHILD_BYTES, _MEMORY_PATIENCE_S):
            child = subprocess.run(
                [*command, f"-I{BPF_FOLDER}", *flags],
                input=source.encode(),
                capture_output=True,
                env={**os.environ, "BCC_KERNEL_SOURCE": str(BPF_FOLDER)},
                timeout=_TIMEOUT_S,
                check=False,
                process_group=0,
            )
    except child_memory.NoMemoryError as error:
        message = f"BCC was not started, since {error.strerror}. Raise that limit."
        raise ProblemError(FailureReason.COMPILE_FAILED, message) from error
    except subprocess.TimeoutExpired as error:
        message = f"BCC did not finish in {_TIMEOUT_S} s. Give the agent more CPU."
        raise ProblemError(FailureReason.COMPILE_FAILED, message) from error
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines() or ["no output"]
        cause = next((line for line in lines if "error:" in line), lines[-1])[-300:]
        raise ProblemError(
            FailureReason.COMPILE_FAILED,
            f"BCC ended with status {child.returncode}: {cause}. "
            "It needs about 150 MB, briefly; check the agent's memory limit.",
        )
    reply = json.loads(child.stdout.splitlines()[-1])
    if "missing" in reply:
        raise ProblemError(
            FailureReason.BCC_MISSING,
            f"BCC could not be loaded ({reply['missing']}). Install it: apt-get install "
            "python3-bpfcc. The PyPI package named bcc is something else.",
        )
    functions = _from_hex(reply["functions"]).items()
    return Compiled({name: _joined_by_jumps(code) for name, code in functions}, reply["cpu_ns"])


def _joined_by_jumps(code: bytes) -> bytes:
    """Older verifiers refuse a loop whose last instruction falls into its first, and the compiler
    lays some out so. This puts an empty jump wherever paths join, which the kernel takes out."""
    old = list(INSTRUCTION.iter_unpack(code))
    targets = {
        at: at + 1 + offset
        for at, (operation, _, offset, _) in enumerate(old)
        if operation & 7 in _JUMP_CLASSES and operation not in (CALL, _EXIT)
    }
    joins = {at for at in targets.values() if at - 1 not in targets and old[at - 1][0] != _EXIT}
    moved = list(itertools.accumulate(at in joins for at in range(len(old))))
    new = bytearray()
    for at, (operation, registers, offset, number) in enumerate(old):
        if at in joins:
            new += INSTRUCTION.pack(_JUMP, 0, 0, 0)
        longer = moved[targets[at]] - moved[at] if at in targets else 0
        new += INSTRUCTION.pack(operation, registers, offset + longer, number)
    return bytes(new)


def _from_hex(functions: dict[str, str]) -> dict[str, bytes]:
    return {name: bytes.fromhex(code) for name, code in functions.items()}
