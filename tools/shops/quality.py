"""How whole and how well named a language's stacks are."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from fleetprof.profiles.model import INCOMPLETE, TRUNCATED, Frame, FrameKind, Stack

Counts = Mapping[Stack, int]


class Quality(NamedTuple):
    samples: int
    complete: float
    named: float
    """Of the language's frames, among which is all generated code that has no name."""

    def __str__(self) -> str:
        return f"{self.complete:.2%} of {self.samples:,} stacks complete, {self.named:.2%} named"


def quality_of(counts: Counts, kind: FrameKind) -> Quality:
    frames = Counter[bool]()
    for stack, count in counts.items():
        for frame in stack.frames:
            if frame.kind == kind or _is_generated(frame):
                frames[frame.is_named] += count
    named = frames[True] / max(frames.total(), 1)
    return Quality(sum(counts.values()), share(counts, is_complete), named)


def is_complete(stack: Stack) -> bool:
    return not {INCOMPLETE, TRUNCATED}.intersection(stack.frames)


def lacks_a_name(stack: Stack, kind: FrameKind) -> bool:
    return any((f.kind == kind or _is_generated(f)) and not f.is_named for f in stack.frames)


def _is_generated(frame: Frame) -> bool:
    """It lies in no ELF file."""
    places = ("[anon", "[unknown", "[heap", "/dev/zero", "/memfd:")
    return frame.binary.startswith(places) or frame.name.startswith(places)


def where(counts: Counts, condition: Callable[[Stack], object]) -> Counter[Stack]:
    return Counter({stack: count for stack, count in counts.items() if condition(stack)})


def share(counts: Counts, condition: Callable[[Stack], object]) -> float:
    return where(counts, condition).total() / max(sum(counts.values()), 1)


def worst(counts: Counts, condition: Callable[[Stack], object], most: int = 6) -> str:
    """The commonest stacks that meet the condition, leaf first, for a person to read."""
    lines = Counter[str]()
    for stack, count in where(counts, condition).items():
        words = list(map(_word_for, stack.frames))
        words = [word for at, word in enumerate(words) if words[at - 1 : at] != [word]]
        lines[" < ".join(words if len(words) < 20 else [*words[:13], "...", *words[-5:]])] += count
    rows = [f"\n  {count:6} {line}" for line, count in lines.most_common(most)]
    return f"{lines.total()} of {sum(counts.values())}{''.join(rows)}"


def _word_for(frame: Frame) -> str:
    if frame.kind is FrameKind.KERNEL:
        return "[kernel]"
    if frame.line:
        return f"{frame.name}:{frame.line}"
    return frame.name if frame.is_named else frame.name.partition("+0x")[0]
