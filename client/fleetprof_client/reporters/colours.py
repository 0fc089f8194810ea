"""A hue for each kind of code in a flame graph, which is also its legend."""

from collections import Counter
from itertools import cycle

from fleetprof.profiles.model import FrameKind
from fleetprof_client.reporters.paths import DROPPED, UNNAMED, Paths

_HUES: dict[str, int | None] = {
    FrameKind.NATIVE: 32,
    FrameKind.KERNEL: 270,
    FrameKind.JIT: 172,
    UNNAMED: None,
    DROPPED: 0,
}
_LANGUAGE_HUES = (130, 203, 58, 335, 92, 236)
"""Each has room for its shades, which go up to 13 higher."""


def hues_of(paths: Paths) -> dict[str, int | None]:
    """Of the kinds that it has. Grey has no hue, and the language with most functions is green."""
    kinds = Counter(function.kind for function in paths.functions)
    languages = Counter(function.kind for function in paths.functions if function.is_source)
    ranked = sorted(languages, key=lambda kind: (-languages[kind], kind))
    hues: dict[str, int | None] = dict(zip(ranked, cycle(_LANGUAGE_HUES)))
    return hues | {str(kind): hue for kind, hue in _HUES.items() if kind in kinds}
