"""Tells which native frames are the evaluation loop's, and so give way to Python's own.

A tail-call build, as clang makes of 3.14, has each opcode's handler in a function of its own. The
loop calls the first, and each jumps to the next. So just below each loop there is one handler,
which needs no symbol to be known, and whose time is the Python function's too.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.runtimes.cpython.builds import Build

_HANDLER = "_TAIL_CALL_"


class Loops(NamedTuple):
    """Indexes of native frames, leaf first."""

    loops: Sequence[int] = ()
    handlers: Sequence[int] = ()


def find_loops(native: Sequence[Frame], path: str, build: Build) -> Loops:
    """`path` is that of the file which holds the interpreter."""
    own = {
        at: frame
        for at, frame in enumerate(native)
        if frame.binary == path and frame.kind is FrameKind.NATIVE
    }
    loops = {at for at, frame in own.items() if build.in_loop(frame.offset)}
    if not build.has_tail_calls:
        return Loops(sorted(loops))
    handlers = []
    for at, frame in own.items():
        is_handler = frame.name.startswith(_HANDLER)
        if at + 1 in loops and (is_handler or not frame.is_named):
            handlers.append(at)
        elif is_handler:
            # Its loop was cut off, or skipped by a frame pointer.
            loops.add(at)
    return Loops(sorted(loops), handlers)
