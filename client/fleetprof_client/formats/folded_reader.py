"""Reads folded stacks, `root;...;leaf count`, as profilers print them and people keep them."""

import re
from collections import Counter
from decimal import Decimal
from typing import cast

from fleetprof.errors import BadInputError
from fleetprof.profiles.coverage import Coverage, Missing
from fleetprof.profiles.ledger import Ledger
from fleetprof.profiles.model import (
    INCOMPLETE,
    TRUNCATED,
    Frame,
    FrameKind,
    Interval,
    Profile,
    Stack,
)
from fleetprof_client.reporters.folded import PARTIAL

_MAX_DECIMALS = 9
_MAX_OTHER_LINES = 20
_MAX_QUOTED = 80
_COUNT = re.compile(r"([0-9]{1,19}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][-+]?0*1?[0-9])?")
_LIKE_A_COUNT = re.compile(r"[-+\u2212]?[0-9][-+0-9.,'_eE]*%?")
_SPACES = re.compile("[\t\xa0\u202f]")
_SUFFIXES = {"_[k]": FrameKind.KERNEL, "_[j]": FrameKind.JIT}
_UNNAMED = re.compile(r"([^/]+)\+0x[0-9a-f]{1,16}|\[(?:java|javascript|php|python|ruby)\]")
_EMPTY = Frame("[empty stack]", FrameKind.MARKER)
_MARKERS = {frame.name: frame for frame in (TRUNCATED, INCOMPLETE, _EMPTY)}
_DROPS = {
    "[dropped];[mapFull]": "map_full",
    "[dropped];[bufferFull]": "buffer_full",
    "[dropped];[missed]": "missed",
}


def from_folded(text: str, source: str) -> Profile:
    """Raises BadInputError."""
    weights, others = _weights(text, source)
    _refuse_a_comparison(weights, source)
    marks = [line for line in weights if line.startswith(PARTIAL)]
    missing = (Missing("", "Partial", line[len(PARTIAL) :].removesuffix("]")) for line in marks)
    notes = [_skipped(others, source)] if others else []
    exponents = (weight.normalize().as_tuple().exponent for weight in weights.values())
    decimals = min(max(0, *(-int(each) for each in exponents)), _MAX_DECIMALS)
    # Fractions are added up as they are. Only showing them takes care.
    counts = {line: cast(int, (float if decimals else int)(n)) for line, n in weights.items() if n}
    drops = {cause: counts.pop(line) for line, cause in _DROPS.items() if line in counts}
    stacks, frames = Counter[Stack](), dict[str, Frame]()
    for line, count in counts.items():
        names = line.split(";") if line else [_EMPTY.name]
        frames.update((name, _frame(name)) for name in names if name not in frames)
        stacks[Stack(tuple(map(frames.__getitem__, reversed(names))))] += count
    ledger = Ledger(stacks.total() + sum(drops.values()), 0, stacks.total(), **drops)
    return Profile(
        source.rpartition("/")[2],
        "",
        [Interval(0, 0, 0, ledger, stacks)],
        has_ledger=False,
        coverage=Coverage(missing=tuple(missing), notes=tuple(notes)),
        decimals=decimals,
    )


def _weights(text: str, source: str) -> tuple[dict[str, Decimal], dict[int, str]]:
    """By stack. Also the lines, by number, that a tool printed around them."""
    weights, others, has_callers = dict[str, Decimal](), dict[int, str](), False
    for number, raw_line in enumerate(re.split("\r\n?|\n", _SPACES.sub(" ", text)), 1):
        line = raw_line.strip(" \x1a\ufeff")
        if not line or line.startswith("#"):
            continue
        stack, _, count = line.rpartition(" ")
        if "\0" in line or len(others) > _MAX_OTHER_LINES:
            raise _no_profile(source)
        if _COUNT.fullmatch(count):
            stack, has_callers = stack.rstrip(" "), has_callers or ";" in stack
            weights[stack] = weights.get(stack, 0) + Decimal(count)
        elif stack and _LIKE_A_COUNT.fullmatch(count) and (weights or ";" in stack):
            raise BadInputError(
                f"{source}, line {number}: {count[:_MAX_QUOTED]!r} is not a count. Write one as "
                "1234 or 0.5, with no sign or separator."
            )
        elif ";" in line and "; " not in line:
            raise BadInputError(
                f"{source}, line {number}: a stack must end in a space and a count."
            )
        else:
            others[number] = line
    if not weights and not others:
        raise BadInputError(f"{source} is empty.")
    # Any text has a line that ends in a number.
    if not any(weights) or len(others) > _MAX_OTHER_LINES or (others and not has_callers):
        raise _no_profile(source)
    return weights, others


def _no_profile(source: str) -> BadInputError:
    return BadInputError(
        f"{source} is not a profile, or is cut off: expected pprof, or folded stacks such as "
        "`main;parse 12`."
    )


def _refuse_a_comparison(weights: dict[str, Decimal], source: str) -> None:
    if all(_COUNT.fullmatch(stack.rpartition(" ")[2]) for stack in weights):
        raise BadInputError(
            f"{source} is a differential folded file: each line has two counts, before and after. "
            "Give the two profiles instead, as in `fleetprof report AFTER --diff BEFORE`."
        )


def _skipped(others: dict[int, str], source: str) -> str:
    """They may be what the tool said of its losses."""
    lines = (f"line {number}, {line[:_MAX_QUOTED]!r}" for number, line in others.items())
    return f"skipped what is not a stack in {source}: {'; '.join(lines)}"


def _frame(name: str) -> Frame:
    if name[-4:] in _SUFFIXES:
        return Frame(name[:-4], _SUFFIXES[name[-4:]])
    if found := _UNNAMED.fullmatch(name):
        binary = found[1] or name
        return Frame(name, FrameKind.JIT if binary == "[anon]" else FrameKind.NATIVE, binary)
    return _MARKERS.get(name) or Frame(name)
