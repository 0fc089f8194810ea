"""Compiles BPF programs in a short-lived child, and keeps the result on disk.

BCC brings LLVM with it, about 90 MB that could never be given back. What it makes depends on no
kernel and no agent: each map and constant is a placeholder, which linker.py fills in.
"""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fleetprof_agent.bpfload.bcc_child import system_bcc
from fleetprof_agent.bpfload.layout import BPF_FOLDER
from fleetprof_agent.system import child_memory
from fleetprof_agent.system.problems import ProblemError
from fleetprof_agent.worker.disk import DiskCache

CACHE_VARIABLE = "FLEETPROF_PROGRAM_CACHE"
CONSTANT = 15
"""In a wide load's source register. The kernel has no such kind, and refuses one left open."""

_VERSION = 1
_TIMEOUT_S = 300
_MAX_BYTES = 8 << 20
_CHILD_BYTES = 64 << 20
"""Of its own memory. Its libraries take more, but they are page cache."""
_MEMORY_PATIENCE_S = 10


class Compiled(NamedTuple):
    programs: dict[str, bytes]
    cpu_ns: int = 0


def placeholder(name: str) -> int:
    return zlib.crc32(name.encode()) >> 1


def compiled(source: str, constants: Iterable[str], disk: DiskCache | None = None) -> Compiled:
    """`constants` become macros. Raises ProblemError."""
    texts = [path.read_text(encoding="utf-8") for path in sorted(BPF_FOLDER.rglob("*.[ch]"))]
    maps = sorted(set(re.findall(r"\bMAP\(([A-Z_0-9]+)\)", "".join(texts))))
    flags = [f"-DFLEETPROF_{platform.machine().upper()}"]
    flags += [f"-D{name}_FD={placeholder(name)}" for name in maps]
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
    content = json.dumps({name: code.hex() for name, code in result.programs.items()}).encode()
    disk.store(folder, entry, b"", content)
    return result


def _compile(source: str, flags: list[str]) -> Compiled:
    command = [sys.executable, "-P", "-m", f"{__package__}.bcc_child", str(BPF_FOLDER / source)]
    try:
        with child_memory.reserve(_CHILD_BYTES, _CHILD_BYTES, _MEMORY_PATIENCE_S):
            child = subprocess.run(
                [*command, f"-I{BPF_FOLDER}", *flags],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                env={**os.environ, "BCC_KERNEL_SOURCE": str(BPF_FOLDER)},
                timeout=_TIMEOUT_S,
                check=False,
                process_group=0,
            )
    except child_memory.NoMemoryError as error:
        message = f"BCC was not started, since {error.strerror}. Raise that limit."
        raise ProblemError("CompileFailed", message) from error
    except subprocess.TimeoutExpired as error:
        message = f"BCC did not finish in {_TIMEOUT_S} s. Give the agent more CPU."
        raise ProblemError("CompileFailed", message) from error
    if child.returncode:
        lines = child.stderr.decode(errors="replace").strip().splitlines() or ["no output"]
        cause = next((line for line in lines if "error:" in line), lines[-1])[-300:]
        raise ProblemError(
            "CompileFailed",
            f"BCC ended with status {child.returncode}: {cause}. "
            "It needs about 150 MB, briefly; check the agent's memory limit.",
        )
    reply = json.loads(child.stdout.splitlines()[-1])
    if "missing" in reply:
        raise ProblemError(
            "BCCMissing",
            f"BCC could not be loaded ({reply['missing']}). Install it: apt-get install "
            "python3-bpfcc. The PyPI package named bcc is something else.",
        )
    return Compiled(_from_hex(reply["programs"]), reply["cpu_ns"])


def _from_hex(programs: dict[str, str]) -> dict[str, bytes]:
    return {name: bytes.fromhex(code) for name, code in programs.items()}
