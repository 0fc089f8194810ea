"""Finds where a sample's Ruby frames go among its native ones.

Each call from C to Ruby has a native frame of rb_vm_exec, and inside that those of the interpreter
or of compiled code. Together they are one loop, which a run of Ruby frames replaces. A C function
is in the run that called it, so its Ruby name is followed by its own native frames.
"""

from collections.abc import Iterator, Sequence

from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.process.binaries import ANONYMOUS
from fleetprof_agent.runtimes.interface import Placement
from fleetprof_agent.runtimes.interleave import place_runs
from fleetprof_agent.runtimes.ruby.builds import Build

_ANONYMOUS_PATH = ANONYMOUS.decode()


def is_compiled(frame: Frame) -> bool:
    return frame.binary == _ANONYMOUS_PATH or frame.kind is FrameKind.JIT


def loops_in(native: Sequence[Frame], path: str, build: Build) -> Iterator[range]:
    """The indexes of each one's frames, leaf first. `path` is that of Ruby's own file."""
    first = None
    for at, frame in enumerate(native):
        is_own = frame.binary == path and frame.kind is FrameKind.NATIVE
        if is_own and frame.offset in build.loop_entry:
            yield range(at if first is None else first, at + 1)
            first = None
        elif not is_own and not is_compiled(frame):
            first = None  # That was another compiler's code, under an extension.
        elif first is None and (is_compiled(frame) or frame.offset in build.loop_core):
            first = at
    if first is not None:
        yield range(first, len(native))


def place(
    loops: Sequence[range],
    native: Sequence[Frame],
    is_whole: bool,
    chain: Sequence[list[Frame]],
    flags: Sequence[int],
) -> Placement:
    """As `place_runs`, but where both stacks are whole they are paired from the root."""
    if is_whole and flags[-1] & shared.RUNTIME_OUTERMOST and native:
        if not loops:
            # A thread or a fiber that runs a C function. Its entry stays the root.
            return Placement({len(native) - 1: [*(it for run in chain for it in run), native[-1]]})
        flags = _one_run_for_each(len(loops), flags)
    placed = place_runs([each[-1] for each in loops], len(native), is_whole, chain, flags)
    hidden: dict[int, list[Frame]] = {at: [] for each in loops for at in each[:-1]}
    return placed._replace(runs=hidden | placed.runs)


def _one_run_for_each(loops: int, flags: Sequence[int]) -> list[int]:
    """A frame is pushed before its loop starts, and popped only after an exception has left it.

    Such innermost runs join the next. So do C functions that a thread or a fiber began with.
    """
    ends = [at for at, each in enumerate(flags) if each & shared.RUNTIME_CALLED_FROM_C]
    kept = {*ends[-loops:-1], len(flags) - 1}
    return [
        each & ~shared.RUNTIME_CALLED_FROM_C | shared.RUNTIME_CALLED_FROM_C * (at in kept)
        for at, each in enumerate(flags)
    ]
