"""What the worker says of a binary that holds an interpreter."""

import json
from typing import NamedTuple

from fleetprof_agent.runtimes.cpython.layouts import LAYOUTS
from fleetprof_agent.worker.jobs import JobKind

INSPECTION = JobKind(
    "cpython",
    version=3,
    function="fleetprof_agent.runtimes.cpython.inspection:inspect",
    urgent=True,
    max_bytes=1 << 12,
    reads_little=True,
)
"""Empty for a file that holds no interpreter."""

MAX_LOOP_PARTS = 16
# With all its handlers in it, the loop takes 40 KB or more. Without them, it takes about one.
_LEAST_WHOLE_LOOP_BYTES = 8 << 10


class Build(NamedTuple):
    unsupported: str = ""
    """What it is, if its frames cannot be read: "CPython 3.9"."""
    minor: int = 0
    """Zero if it is unsupported."""
    loop: tuple[tuple[int, int], ...] = ()
    """The ranges of file offsets that the evaluation loop's code has."""

    @property
    def has_tail_calls(self) -> bool:
        """Each opcode's handler is a function, which ends in a jump to the next."""
        code_bytes = sum(end - start for start, end in self.loop)
        return self.minor >= 14 and 0 < code_bytes < _LEAST_WHOLE_LOOP_BYTES

    def in_loop(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self.loop)

    def pack(self) -> bytes:
        return json.dumps(self).encode()


def unpack_build(content: bytes) -> Build:
    """The worker has read an untrusted file, so nothing is taken as it comes."""
    try:
        unsupported, minor, loop = json.loads(content)
        if unsupported:
            return Build("".join(filter(str.isprintable, str(unsupported)[:100])) or "CPython")
        if int(minor) in LAYOUTS:
            parts = tuple((int(start), int(end)) for start, end in loop[:MAX_LOOP_PARTS])
            return Build("", int(minor), parts)
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    return Build("a build of CPython with an unknown layout")
