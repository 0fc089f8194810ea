"""The resources' fields, from the CRDs that the models give."""

import re
from collections.abc import Iterator
from typing import Any

from tools.crds import definitions
from tools.reference.markdown import code, table

Schema = dict[str, Any]

_LIKE_NODE_SELECTOR = ("selector", "namespaceSelector")


def _schema(kind: str, part: str) -> Schema:
    [crd] = [crd for crd in definitions() if crd["spec"]["names"]["kind"] == kind]
    schema: Schema = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"][part]
    return schema


def _fields(schema: Schema, path: str = "") -> Iterator[tuple[str, Schema]]:
    schema = schema.get("items", schema)
    for name, field in schema.get("properties", {}).items():
        yield path + name, field | {"isRequired": name in schema.get("required", ())}
        if name not in _LIKE_NODE_SELECTOR:
            yield from _fields(field, f"{path}{name}.")


def _range(field: Schema) -> str:
    """A value's bounds are read from the words with which the API server refuses it."""
    found = []
    if limit := field.get("maxItems") or field.get("maxProperties"):
        found.append(f"up to {limit}")
    value = field.get("items", field)
    if "properties" not in value and (choices := value.get("anyOf")):
        bounds = re.search(r"(?:from |(?=above))(.*?),", choices[0]["enum"][0])
        found += [bounds[1]] if bounds else []
    found += map(code, value.get("enum", ()))
    return ", ".join(found)


def _meaning(field: Schema) -> str:
    """Less the default, where that has its column."""
    meaning: str = field.get("description", "")
    return re.sub(r" Default \S+\.$", "", meaning) if "default" in field else meaning


def _spec_rows(kind: str) -> list[tuple[str, ...]]:
    return [
        (
            code(name),
            code(field["default"]) if "default" in field else "required" * field["isRequired"],
            _range(field),
            _meaning(field),
        )
        for name, field in _fields(_schema(kind, "spec"))
        if field.get("default") != {}  # It only groups settings.
    ]


def policy_page() -> Iterator[str]:
    head = ("field of `spec`", "default", "range", "meaning")
    rows = _spec_rows("ProfilingPolicy")
    yield "# Policy fields"
    yield "[Policies](../policies.md) has examples. Every selector is written like `nodeSelector`."
    yield "## ProfilingPolicy"
    yield table(head, rows)
    yield "## PodProfilingPolicy"
    yield "Its `target` has only these fields. The rest of its spec differs only in these."
    own = [r for r in _spec_rows("PodProfilingPolicy") if r not in rows or "`target" in r[0]]
    yield table(head, own)


def status_page() -> Iterator[str]:
    yield "# Status fields"
    yield "[Reasons](reasons.md) has the conditions."
    policy = dict(_fields(_schema("PodProfilingPolicy", "status")))
    node = dict(_fields(_schema("ProfilingNode", "status")))
    shared = {
        name.removeprefix("nodes."): field
        for name, field in policy.items()
        if name.startswith("nodes.") and node.get(name.replace("nodes", "policies", 1)) == field
    }
    for title, fields, entries in (("A policy", policy, "nodes."), ("A node", node, "policies.")):
        repeated = {entries + name for name in shared}
        yield f"## {title}"
        yield _status_table({name: f for name, f in fields.items() if name not in repeated})
    yield "## One policy on one node"
    yield "Each of a policy's `nodes`, and each of a ProfilingNode's `policies`, has these too."
    yield _status_table({n: f for n, f in shared.items() if not n.startswith("conditions.")})


def _status_table(fields: dict[str, Schema]) -> str:
    rows = ((code(name), field.get("description", "")) for name, field in fields.items())
    return table(("field of `status`", "meaning"), rows)
