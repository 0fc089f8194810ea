"""The chart's values, from the comment above each in values.yaml, and from its schema."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import yaml

from tools import host
from tools.reference.markdown import code, table

_CHART = host.CHECKOUT / "charts" / "fleetprof"


def _rows(node: Any, values: Any, lines: list[str], path: str = "") -> Iterator[list[str]]:
    for key, inner in node.value:
        value = values[key.value]
        is_group = (
            isinstance(inner, yaml.MappingNode)
            and not inner.flow_style
            and _comment(inner.value[0][0], lines)
        )
        yield [code(path + key.value), "" if is_group else code(value), _comment(key, lines)]
        if is_group:
            yield from _rows(inner, value, lines, f"{path}{key.value}.")


def _comment(key: yaml.Node, lines: list[str]) -> str:
    above = map(str.strip, reversed(lines[: key.start_mark.line]))
    comment = list(itertools.takewhile(lambda line: line.startswith("#"), above))
    return " ".join(line.removeprefix("#") for line in reversed(comment))


def _described(schema: dict[str, Any], path: str = "") -> Iterator[list[str]]:
    for name, field in schema["properties"].items():
        if "properties" in field:
            yield from _described(field, f"{path}{name}.")
        else:
            required = "required" if name in schema.get("required", ()) else ""
            yield [code(path + name), required, field.get("description", "")]


def page() -> Iterator[str]:
    source = (_CHART / "values.yaml").read_text(encoding="utf-8")
    schema = json.loads((_CHART / "values.schema.json").read_text(encoding="utf-8"))
    yield "# Chart values"
    yield "[Install](../install.md) names the ones to decide on. An unknown key is refused."
    rows = _rows(yaml.compose(source), yaml.safe_load(source), source.splitlines())
    yield table(("value", "default", "meaning"), rows)
    yield "## An entry of `export.destinations`"
    yield table(("key", "", "meaning"), _described(schema["definitions"]["destination"]))
