"""Finds where the frames of an interpreter's own chain go among its native ones.

Each native frame of the evaluation loop runs one frame that C called, and those that this
one called directly. So the two stacks are paired from the leaf, and each such run of frames
takes the place of its loop. Where the native stack ends early, the remaining runs follow it.
"""

from collections.abc import Iterable, Sequence

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame
from fleetprof_agent.bpfload.layout import shared
from fleetprof_agent.runtimes.interface import Placement


def place_runs(
    loops: Sequence[int],
    native_frames: int,
    native_is_whole: bool,
    chain: Iterable[Sequence[Frame]],
    flags: Sequence[int],
) -> Placement:
    """All leaf first. `loops` are indexes of native frames; `flags` are those of each link."""
    runs: list[list[Frame]] = [[]]
    for frames, flag in zip(chain, flags, strict=True):
        runs[-1] += frames
        if flag & shared.RUNTIME_CALLED_FROM_C:
            runs.append([])
    if flags[-1] & shared.RUNTIME_CALLED_FROM_C:
        runs.pop()

    is_whole = flags[-1] & shared.RUNTIME_OUTERMOST
    if is_whole and len(loops) == len(runs) + 1:
        # The innermost loop is starting or ending, and has no frame for the moment.
        loops = loops[1:]
    placed = dict(zip(loops, runs, strict=False))
    if left_over := [frame for run in runs[len(loops) :] for frame in run]:
        # Frame pointers can skip a loop and still lead to the thread's entry, which stays the root.
        at = loops[-1] if is_whole and native_is_whole and loops else native_frames
        placed.setdefault(at, []).extend(left_over)
    if is_whole:
        return Placement(placed)
    # Native frames beyond a gap would pass for the callers of the chain's last frame.
    cut = INCOMPLETE if flags[-1] & shared.RUNTIME_CALLER_LOST else TRUNCATED
    return Placement(placed, max(placed, default=-1) + 1, cut)
