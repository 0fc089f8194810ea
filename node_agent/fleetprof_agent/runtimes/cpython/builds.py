"""What the worker says of a binary that holds an interpreter."""

import json
from typing import NamedTuple

from fleetprof_agent.runtimes.cpython.layouts import LAYOUTS, Layout
from fleetprof_agent.worker.jobs import JobKind

INSPECTION = JobKind(
    "cpython",
    version=1,
    function="fleetprof_agent.runtimes.cpython.inspection:inspect",
    urgent=True,
    max_bytes=1 << 12,
)
"""Empty for a file that holds no interpreter."""

MAX_LOOP_PARTS = 16


class Build(NamedTuple):
    unsupported: str = ""
    """What it is, if its frames cannot be read: "CPython 3.9"."""
    minor: int = 0
    code_offset: int = 0
    """The file offset of some of its code."""
    runtime: int = 0
    """How far _PyRuntime lies from that code, in memory."""
    loop: tuple[tuple[int, int], ...] = ()
    """The ranges of file offsets that the evaluation loop's code has."""
    offsets: tuple[tuple[str, int], ...] = ()
    """Those of its layout that the build states itself."""

    @property
    def layout(self) -> Layout:
        return LAYOUTS[self.minor]._replace(**dict(self.offsets))

    def in_loop(self, offset: int) -> bool:
        return any(start <= offset < end for start, end in self.loop)

    def pack(self) -> bytes:
        return json.dumps(self).encode()


def unpack_build(content: bytes) -> Build:
    """The worker has read an untrusted file, so nothing is taken as it comes."""
    try:
        unsupported, minor, code_offset, runtime, loop, offsets = json.loads(content)
        if unsupported:
            return Build("".join(filter(str.isprintable, str(unsupported)[:100])) or "CPython")
        build = Build(
            "",
            int(minor),
            int(code_offset),
            int(runtime),
            tuple((int(start), int(end)) for start, end in loop[:MAX_LOOP_PARTS]),
            tuple((str(name), int(offset)) for name, offset in offsets),
        )
        if all(0 <= offset < 1 << 24 for offset in build.layout):
            return build
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        pass
    return Build("a build of CPython with an unknown layout")
