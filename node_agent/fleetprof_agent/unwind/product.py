"""What the worker makes of a binary for the unwinder: its table, and how to know it in memory."""

import struct
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.worker.jobs import JobKind

HEADER = struct.Struct("=QQ")
"""The mark and its distance. The rows follow."""
ROW_BYTES = 8

UNWIND_TABLE = JobKind(
    "unwind",
    version=1,
    function="fleetprof_agent.runtimes.binaries:unwind_table",
    urgent=True,
    max_bytes=HEADER.size + (ROW_BYTES << shared.MAX_ROW_BITS),
)


class Prepared(NamedTuple):
    mark: int
    mark_distance: int
    rows: memoryview
    """None at all for a file that is not ELF: some JIT compilers keep their code in one."""

    @property
    def row_count(self) -> int:
        return len(self.rows) // ROW_BYTES


def unpack(content: bytes) -> Prepared | None:
    """The rows are not checked. Wrong ones mislead only the unwinding of the file's own code."""
    if len(content) < HEADER.size or len(content) % ROW_BYTES:
        return None
    mark, distance = HEADER.unpack_from(content)
    return Prepared(mark, distance, memoryview(content)[HEADER.size :])
