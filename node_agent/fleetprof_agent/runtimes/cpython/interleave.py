"""Puts a sample's Python frames among its native ones.

Each native frame of the evaluation loop runs one Python frame that C called, and those that this
one called directly. So the two stacks are paired from the leaf, and each such run of Python frames
takes the place of its loop. Where the native stack ends early, the remaining runs follow it.
"""

from collections.abc import Callable, Iterable, Sequence

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind
from fleetprof_agent.bpfload.layout import shared


def weave(
    native: Sequence[Frame],
    is_loop: Callable[[Frame], bool],
    python: Iterable[Frame | None],
    flags: Sequence[int],
) -> tuple[Frame, ...]:
    """All leaf first. `native` may end in a marker; `flags` are those of each Python frame."""
    runs: list[list[Frame]] = [[]]
    for frame, flag in zip(python, flags, strict=True):
        if frame:
            runs[-1].append(frame)
        if flag & shared.PYTHON_CALLED_FROM_C:
            runs.append([])
    if flags[-1] & shared.PYTHON_CALLED_FROM_C:
        runs.pop()

    marker = tuple(frame for frame in native[-1:] if frame.kind is FrameKind.MARKER)
    native = native[: len(native) - len(marker)]
    loops = [at for at, frame in enumerate(native) if is_loop(frame)]
    is_whole = flags[-1] & shared.PYTHON_OUTERMOST
    if is_whole and not marker and len(loops) == len(runs) + 1:
        # The innermost loop is starting or ending, and has no Python frame for the moment.
        del loops[0]

    woven: list[Frame] = []
    taken = 0
    for at, run in zip(loops, runs, strict=False):
        woven += native[taken:at]
        woven += run
        taken = at + 1
    left_over = [frame for run in runs[len(loops) :] for frame in run]
    if not is_whole:
        # Native frames beyond a gap would pass for the callers of the last Python frame.
        between = native[taken:] if left_over else ()
        cut = INCOMPLETE if flags[-1] & shared.PYTHON_CALLER_LOST else TRUNCATED
        return (*woven, *between, *left_over, cut)
    if loops and not marker:
        # Frame pointers can skip a loop and still lead to the thread's entry, which stays the root.
        return (*woven, *left_over, *native[taken:])
    return (*woven, *native[taken:], *left_over, *marker)
