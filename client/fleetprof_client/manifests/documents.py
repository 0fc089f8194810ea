"""Reads YAML or JSON as kubectl does, within limits, keeping the line of every key and entry.

Values are built from the parser's events rather than by yaml.load, which lets a repeated key win
silently, forgets lines, recurses without bound, and reads some scalars differently from kubectl
(`n`, `1e3`, `1:30`, dates).
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from fleetprof.api.values import show

MAX_VALUES = 200_000
MAX_NESTING = 64

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TAG = "tag:yaml.org,2002:"
_WORDS: dict[str, bool | None] = {
    spelling: value
    for value, words in ((True, "y yes true on"), (False, "n no false off"), (None, "~ null"))
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
_OCTAL = re.compile(r"[-+]?0[0-7]+")
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*|0[xX][0-9a-fA-F]+|0[oO][0-7]+|0[bB][01]+)")
_FLOAT = re.compile(r"[-+]?([.][0-9]+|[0-9]+([.][0-9]*)?)([eE][-+]?[0-9]+)?")
_JSON_ESCAPE = re.compile(r"\\\\|\\u[dD][89abAB]..\\u[dD][c-fC-F]..")
_SPACE = re.compile(r"\s*")


@dataclass
class LineError(Exception):
    line: int
    problem: str


class LinedDict(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class LinedList(list[Any]):
    def __init__(self) -> None:
        self.lines: list[int] = []


def line_of(value: Any, path: tuple[str | int, ...], line: int) -> int:
    """The line of the last step of the path that exists. `line` is where the value starts."""
    for step in path:
        try:
            line, value = value.lines[step], value[step]
        except (AttributeError, LookupError, TypeError):
            break
    return line


def read_documents(raw: bytes) -> list[tuple[int, object]]:
    """Each document that is not empty, with its first line. Raises LineError."""
    text = _json_as_yaml(_decode(raw))
    try:
        return list(_Builder(text).documents())
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text) from None
    except UnicodeDecodeError:
        raise LineError(1, "not valid YAML: a tag in the file is not UTF-8") from None


def _decode(raw: bytes) -> str:
    # A stray byte does no harm in a comment. In a value, the replacement character is refused.
    text = re.sub(r"\r\n?", "\n", raw.decode(json.detect_encoding(raw), errors="replace"))
    # Files that were joined with cat keep their byte-order marks.
    text = re.sub(r"(?m)^\ufeff+", "", text)
    if found := yaml.reader.Reader.NON_PRINTABLE.search(text):
        raise LineError(
            text.count("\n", 0, found.start()) + 1,
            f"not YAML or JSON text: it has the control character U+{ord(found[0]):04X}",
        )
    return text


def _json_as_yaml(text: str) -> str:
    """Rewrite the JSON that is not also YAML: several objects in a row, tabs, surrogate pairs."""
    if not text.lstrip().startswith("{"):
        return text
    parts: list[str] = []
    end, last, decoder = 0, len(text.rstrip()), json.JSONDecoder()
    while end < last:
        gap = _SPACE.match(text, end)
        assert gap
        try:
            _, end = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            return text
        newlines = "\n" * max(gap[0].count("\n"), bool(parts))
        parts.append(f"{newlines}--- {text[gap.end() : end]}")
    return _JSON_ESCAPE.sub(
        lambda escape: escape[0] if escape[0] == "\\\\" else json.loads(f'"{escape[0]}"'),
        "".join(parts).replace("\t", " "),
    )


def _syntax_error(error: yaml.MarkedYAMLError, text: str) -> LineError:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    problem = f"not valid YAML or JSON: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    lines = text.split("\n")
    if quoted := "".join(lines[line - 1 : line]):
        problem += f" (the line is {show(quoted)})"
    if re.match(r" *\t", quoted):
        problem += "; indent with spaces, not tabs"
    elif quoted.startswith("```"):
        problem += "; remove the Markdown fence"
    elif any(each.lstrip().startswith(("//", "/*")) for each in lines[:line]):
        problem += "; remove the comment: JSON has none, and YAML's start with #"
    # The parser trips over one only when it reaches the next key.
    elif "\xa0" in "".join(lines[max(line - 2, 0) : line]):
        problem += "; replace the no-break space (U+00A0) on this line or the one above"
    return LineError(line, problem)


def _plain_scalar(text: str) -> object:
    if text in _WORDS:
        return _WORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    if len(digits) <= 300:
        if _OCTAL.fullmatch(digits):
            return int(digits, 8)
        if _INTEGER.fullmatch(digits):
            return int(digits, 0)
        # What is too large for a float stays text, as a commit hash like 123e4567 does.
        if _FLOAT.fullmatch(digits) and abs(float(digits)) != float("inf"):
            return float(digits)
    return text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Builder:
    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, Loader=_LOADER)
        # Each anchor's value, and how many values an alias to it stands for.
        self._anchors: dict[str, tuple[object, int]] = {}
        self._values = 0

    def documents(self) -> Iterator[tuple[int, object]]:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                first = next(self._events)
                if (value := self._value(first, depth=0)) is not None:
                    yield _line(first), value

    def _value(self, event: Any, depth: int) -> object:
        if depth > MAX_NESTING:
            raise LineError(_line(event), f"nested more than {MAX_NESTING} levels deep")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise LineError(
                    _line(event), f"the alias {show(event.anchor)} has no complete anchor above it"
                )
            value, size = self._anchors[event.anchor]
            self._count(size, event)
            return value
        before = self._values
        self._count(1, event)
        if isinstance(event, yaml.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(depth + 1)
        else:
            value = self._mapping(depth + 1)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _count(self, values: int, event: Any) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise LineError(
                _line(event), f"more than the limit of {MAX_VALUES} values, with aliases expanded"
            )

    def _scalar(self, event: Any) -> object:
        if "\ufffd" in event.value:
            raise LineError(_line(event), "has bytes that are not UTF-8; save the file as UTF-8")
        if event.tag in (f"{_TAG}str", "!") or (event.tag is None and event.style):
            return event.value
        if event.tag in (None, *(_TAG + name for name in ("int", "float", "bool", "null"))):
            return _plain_scalar(event.value)
        raise LineError(
            _line(event), f"the tag {show(event.tag)} is not supported; if it is text, quote it"
        )

    def _sequence(self, depth: int) -> LinedList:
        entries = LinedList()
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            entries.lines.append(_line(event))
            entries.append(self._value(event, depth))
        return entries

    def _mapping(self, depth: int) -> LinedDict:
        mapping, merged = LinedDict(), []
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            key = self._key(event, depth)
            if key in mapping:
                raise LineError(
                    _line(event), f"{show(key)} is given twice, first on line {mapping.lines[key]}"
                )
            value = self._value(next(self._events), depth)
            if key != "<<":
                mapping[key], mapping.lines[key] = value, _line(event)
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, LinedDict):
                    raise LineError(_line(event), "<< needs a mapping, such as <<: *defaults")
                merged.append(source)
        for source in merged:
            for key in source:
                mapping.setdefault(key, source[key])
                mapping.lines.setdefault(key, source.lines[key])
        return mapping

    def _key(self, event: Any, depth: int) -> str:
        key = self._value(event, depth)
        if isinstance(key, dict | list):
            raise LineError(
                _line(event), "a key must be text; if this is a {{ template }}, render it first"
            )
        return key if isinstance(key, str) else json.dumps(key)
