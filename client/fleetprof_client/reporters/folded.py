"""Folded stacks, as flame graph tools read them: `process;root;...;leaf count`."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from fleetprof.base.escaping import printable
from fleetprof.profiles.coverage import describe_missing
from fleetprof.profiles.model import Frame
from fleetprof_client.reporters.source_files import files_of, frames_in, namesakes, short_names
from fleetprof_client.reporters.totals import Totals, root_name

PARTIAL = "[PARTIAL];["
"""Starts the line that says what a profile lacks."""

_LAST_NUMBER = re.compile(r" (?=[0-9.]+$)")


def folded_lines(totals: Totals) -> Iterator[str]:
    yield from (f"{mark} 0" for mark in partial_marks(totals))
    functions = {frame.function for frame in frames_in(totals.stacks())}
    files = short_names(files_of(functions))
    shared = namesakes((each.name, each.file) for each in functions)

    @functools.cache
    def field_of(frame: Frame) -> str:
        file = files.get(frame.function.file, "") if frame.name in shared else ""
        return folded_function(frame.name, file)

    field, root_of = functools.cache(folded_name), functools.cache(root_name)
    weights = defaultdict[str, float](float)
    for stack, weight in totals.weights().items():
        names = list(map(field_of, reversed(stack.frames)))
        if (root := root_of(stack.labels)) is not None or not names:
            names.insert(0, field(root or ""))
        weights[folded_stack(names)] += weight
    for line in sorted(weights):
        yield f"{line} {totals.figure(weights[line], '')}"
    # The format has no comments. As stacks, losses show in a flame graph at their true width.
    for cause, weight in totals.dropped_weights().items():
        yield f"[dropped];[{cause}] {totals.figure(weight, '')}"


def partial_marks(totals: Totals, role: str = "") -> list[str]:
    """A stack, for a count of 0: every reader takes that, and it is in no total."""
    causes = describe_missing(totals.coverage.missing).replace("; ", ". ")
    return [f"{PARTIAL}{folded_name(role + causes)}]"] if totals.coverage.missing else []


def folded_stack(names: Iterable[str]) -> str:
    """One that ended in a number would make a line with two counts, which is a comparison."""
    return _LAST_NUMBER.sub(r"\\x20", ";".join(names))


def folded_function(name: str, file: str) -> str:
    """The format has only names, so a function that shares its name takes its file's along."""
    return folded_name(f"{name} ({file})" if file else name)


def folded_name(name: str) -> str:
    text = printable(name).replace(";", r"\x3b") or "[unnamed]"
    # Some readers trim a line, or skip one that starts with "#".
    return rf"\x{ord(text[0]):02x}{text[1:]}" if text[0] in "# " else text
