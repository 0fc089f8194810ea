"""Says which stacks are whole, whatever the profiler that took them says of them."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from benchmarks.whole.binaries import is_entry, skips_a_frame
from fleetprof.profiles.model import Frame, FrameKind

Frames = tuple[Frame, ...]
"""Leaf first."""

_WITHOUT_USER_STACK = {"do_exit", "bprm_execve"}
"""In these, the kernel takes a process's memory away."""
_EVALUATOR, _UNNAMED_PYTHON = "_PyEval_EvalFrameDefault", "[python]"
_ABOVE_A_FIBER = 2
"""Frames that may lie beyond its entry: what switched to it, and a return address of nothing."""
NOT_AN_ENTRY, SKIPS_A_CALLER = "ends short of an entry", "skips a caller"


class Shape(NamedTuple):
    """What is known of a program's stacks from its source."""

    calls: tuple[str, ...] = ()
    """Outermost first. A stack that has one of these functions has all that come before it."""
    fiber_entries: tuple[str, ...] = ()
    """The functions in which its fibers begin."""


@dataclass
class Tally:
    """In samples."""

    total: int = 0
    """With those that were dropped."""
    whole: int = 0
    """Found whole here, and marked complete too."""
    falsely_complete: int = 0
    in_python: int = 0
    """All but the whole stacks that show no Python code to be running."""
    with_python: int = 0
    frames: int = 0
    placed_frames: int = 0
    """Those that have a name, or in a stripped binary at least its name and an offset."""
    named_frames: int = 0
    faults: Counter[tuple[str, Frames]] = field(default_factory=Counter)


def judge(counts: Mapping[Frames, int], shape: Shape, dropped: int = 0) -> Tally:
    tally = Tally(total=dropped + sum(counts.values()), in_python=dropped)
    for frames, count in counts.items():
        is_marked = any(each.kind == FrameKind.MARKER for each in frames)
        fault = _fault_of(frames, shape)
        if fault or is_marked:
            tally.faults[f"{fault or 'whole'}, {'' if is_marked else 'not '}marked", frames] += (
                count
            )
        tally.whole += count * (not fault and not is_marked)
        tally.falsely_complete += count * bool(fault and not is_marked)

        python = [each.name for each in frames if each.kind == FrameKind.PYTHON]
        if python or fault or any(each.name == _EVALUATOR for each in frames):
            tally.in_python += count
            if python and _UNNAMED_PYTHON not in python:
                tally.with_python += count
            elif not fault:
                tally.faults["lacks Python frames", frames] += count

        user = [each for each in frames if each.kind not in (FrameKind.KERNEL, FrameKind.MARKER)]
        tally.frames += count * len(user)
        tally.named_frames += count * sum(map(_is_named, user))
        tally.placed_frames += count * sum(_is_named(f) or f.binary.startswith("/") for f in user)
    return tally


def _is_named(frame: Frame) -> bool:
    return frame.is_named and "+0x" not in frame.name and not frame.name.startswith("[")


def _fault_of(frames: Frames, shape: Shape) -> str | None:
    user = [each for each in frames if each.kind not in (FrameKind.KERNEL, FrameKind.MARKER)]
    names = [each.name for each in reversed(frames)]
    if not user:
        return None if _WITHOUT_USER_STACK.intersection(names) else NOT_AN_ENTRY
    in_fiber = any(each.name in shape.fiber_entries for each in user[-1 - _ABOVE_A_FIBER :])
    if not (in_fiber or is_entry(user[-1])):
        return NOT_AN_ENTRY
    known = tuple(dict.fromkeys(name for name in names if name in shape.calls))
    pairs = (
        pair
        for pair in itertools.pairwise(user)
        if all(each.kind == FrameKind.NATIVE for each in pair)
    )
    if known != shape.calls[: len(known)] or any(itertools.starmap(skips_a_frame, pairs)):
        return SKIPS_A_CALLER
    return None
