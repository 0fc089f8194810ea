"""Folded stacks, as flame graph tools read them: `process;root;...;leaf count`."""

import functools
from collections import defaultdict
from collections.abc import Iterator

from fleetprof.profiles.reporters.escaping import printable
from fleetprof.profiles.totals import Totals


def folded_lines(totals: Totals) -> Iterator[str]:
    field = functools.cache(folded_name)
    weights = defaultdict[str, float](float)
    for stack, weight in totals.weights().items():
        names = [field(frame.name) for frame in reversed(stack.frames)]
        if stack.process or stack.pid or not names:
            names.insert(0, field(stack.process))
        weights[";".join(names)] += weight
    for line in sorted(weights):
        yield f"{line} {round(weights[line])}"
    # The format has no comments. As stacks, losses show in a flame graph at their true width.
    for cause, weight in totals.dropped_weights().items():
        yield f"[dropped];[{cause}] {round(weight)}"


def folded_name(name: str) -> str:
    text = printable(name).replace(";", r"\x3b") or "[unnamed]"
    # Some readers trim a line, or skip one that starts with "#".
    return rf"\x{ord(text[0]):02x}{text[1:]}" if text[0] in "# " else text
