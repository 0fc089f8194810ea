"""A case that is read from a stopped process, as the unwinders ask for its memory."""

import contextlib
import ctypes
import functools
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from fleetprof_agent.runtimes.binaries import unwind_table
from fleetprof_agent.unwind.job import unpack
from tools.recorded.case import CHUNK_BYTES, Case

_PR_SET_PTRACER = 0x59616D61


@contextlib.contextmanager
def running(argv: Sequence[str]) -> Iterator[int]:
    # Under Yama, gdb may attach to its sibling only if that allows it.
    tracer = ctypes.c_ulong(os.getpid())
    allow = functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PTRACER, tracer, 0, 0, 0)
    with subprocess.Popen(argv, cwd="/", env={}, preexec_fn=allow) as process:  # noqa: PLW1509
        try:
            yield process.pid
        finally:
            process.kill()


class LiveCase(Case):
    """Keeps each chunk that is read from the process."""

    process_memory: BinaryIO

    def chunk_at(self, address: int) -> str:
        with contextlib.suppress(OSError, OverflowError):
            self.memory[str(address)] = os.pread(
                self.process_memory.fileno(), CHUNK_BYTES, address
            ).hex()
        return super().chunk_at(address)


def read_code(case: LiveCase, pid: int, folder: Path) -> None:
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, access, offset, _, _, *rest = line.split(maxsplit=5)
        (start, end), path = (int(each, 16) for each in span.split("-")), "".join(rest)
        if "x" not in access or end >> 63:
            continue
        name = Path(path).name
        case.mappings.append((start, end, int(offset, 16), name))
        if path == "[vdso]":
            path = str(folder / "vdso")
            Path(path).write_bytes(os.pread(case.process_memory.fileno(), end - start, start))
        if os.path.isfile(path):
            with open(path, "rb") as stream:
                table = unpack(unwind_table(stream))
            if table and table.rows:
                case.files[name] = table._asdict() | {"rows": table.rows.cast("Q").tolist()}
