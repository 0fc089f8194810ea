"""Stacks as paths from the root, for the reports that draw or compare them.

A function is known by its name, its kind and its file's short name, so that it is the same one in
another build. Two profiles are compared by shares, which no rate, length or replica count changes.
"""

import functools
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from fleetprof.base.escaping import printable
from fleetprof.profiles.model import Frame, FrameKind
from fleetprof_client.reporters.source_files import files_of, frames_in, place_of, short_names
from fleetprof_client.reporters.totals import Totals, root_name

PROCESS, DROPPED, UNNAMED = "process", "dropped", "unnamed"


class Function(NamedTuple):
    name: str
    kind: str
    """A FrameKind, or one of the three above."""
    file: str = ""

    @property
    def is_code(self) -> bool:
        return self.kind not in (PROCESS, DROPPED, FrameKind.MARKER)

    @property
    def is_source(self) -> bool:
        return self.kind not in (PROCESS, DROPPED, UNNAMED) and FrameKind(self.kind).is_source


Path = tuple[int, ...]


class _Numbers(dict[Frame, int]):
    def __init__(self, files: dict[str, str]) -> None:
        self._files = files
        self.functions: dict[Function, int] = {}

    def __missing__(self, frame: Frame) -> int:
        kind = frame.kind.value if frame.is_named else UNNAMED
        file = place_of(frame, self._files)
        number = self[frame] = self.of(Function(printable(frame.name), kind, printable(file)))
        return number

    def of(self, function: Function) -> int:
        return self.functions.setdefault(function, len(self.functions))


class Paths:
    """`functions` is sorted by name, and so sorted paths are in a flame graph's order."""

    def __init__(self, totals: Totals, base: Totals | None = None) -> None:
        stacks = chain(totals.stacks(), base.stacks() if base else ())
        numbers = _Numbers(short_names(files_of(frames_in(stacks))))
        profiles = [list(_paths(each, numbers)) if each else [] for each in (totals, base)]
        self.functions = sorted(numbers.functions)
        rank = {function: number for number, function in enumerate(self.functions)}
        renumber = [rank[function] for function in numbers.functions].__getitem__
        self.whole, base_whole = (sum(weight for _, weight in own) for own in profiles)
        self.has_base = base is not None
        self.weights: dict[Path, list[float]] = {}
        """Its own, and the base's, scaled to the same whole."""
        scales = (1, self.whole / base_whole if base_whole else 0)
        for column, own in enumerate(profiles):
            for path, weight in own:
                pair = self.weights.setdefault(tuple(map(renumber, path)), [0, 0])
                pair[column] += weight * scales[column]

    def in_order(self) -> Iterator[tuple[int, Path, list[float]]]:
        """Each path and its weights, after the length that it shares with the one before."""
        last: Path = ()
        for path in sorted(self.weights):
            shared = 0
            for ours, theirs in zip(path, last, strict=False):
                if ours != theirs:
                    break
                shared += 1
            yield shared, path, self.weights[path]
            last = path


def _paths(totals: Totals, numbers: _Numbers) -> Iterator[tuple[Path, float]]:
    root_of = functools.cache(root_name)
    for (frames, labels), weight in totals.weights().items():
        path = tuple(map(numbers.__getitem__, reversed(frames)))
        if (root := root_of(labels)) is not None or not path:
            path = (numbers.of(Function(printable(root or "[unnamed]"), PROCESS)), *path)
        yield path, weight
    for cause, weight in totals.dropped_weights().items():
        names = ("[dropped]", f"[{cause}]")
        yield tuple(numbers.of(Function(name, DROPPED)) for name in names), weight
