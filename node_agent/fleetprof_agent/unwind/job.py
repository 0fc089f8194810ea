"""The worker's job on a binary, and its result: the binary's table, and its mark."""

import struct
from typing import NamedTuple

from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.unwind.rows import ROW
from fleetprof_agent.worker.jobs import JobKind

HEADER = struct.Struct("=QQ")
"""The mark and its distance. The rows follow."""

UNWIND_TABLE = JobKind(
    "unwind",
    version=2,
    function="fleetprof_agent.runtimes.binaries:unwind_table",
    urgent=True,
    max_bytes=HEADER.size + (ROW.size << shared.MAX_ROW_BITS),
)


class BuiltTable(NamedTuple):
    mark: int
    mark_distance: int
    rows: memoryview
    """None at all for a file that is not ELF: some JIT compilers keep their code in one."""

    @property
    def row_count(self) -> int:
        return len(self.rows) // ROW.size


def unpack(content: bytes) -> BuiltTable | None:
    """The rows are not checked. Wrong ones mislead only the unwinding of the file's own code."""
    if len(content) < HEADER.size or len(content) % ROW.size:
        return None
    mark, distance = HEADER.unpack_from(content)
    return BuiltTable(mark, distance, memoryview(content)[HEADER.size :])
