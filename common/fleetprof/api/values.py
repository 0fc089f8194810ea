"""The types of value that a spec holds.

Each is checked twice: here for the CLI and the agent, and by the API server from the schema
that it gives to the CRD. The two checks stand side by side and share their message.
"""

import itertools
import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from pydantic import GetCoreSchemaHandler, GetJsonSchemaHandler
from pydantic_core import core_schema

from fleetprof.api import cgroup_path
from fleetprof.api.units import DURATION_PATTERN, PERCENT_PATTERN, parse_duration, parse_percent

Schema = dict[str, Any]


def cel(*rules: tuple[str, str]) -> Schema:
    """The part of a schema that holds these CEL rules, each with its message."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in rules]}


def closed(wanted: str, optional: tuple[str, ...]) -> Schema:
    """The part of an object's schema that refuses unknown fields, whatever the client asks for.

    They are kept instead of pruned, and then counted: the object must have some set of the known
    fields, and no more fields than that. `_typed` explains the enum and the nots.
    """
    sets = (
        names
        for size in range(len(optional) + 1)
        for names in itertools.combinations(optional, size)
    )
    only_known = [
        {"maxProperties": len(names), **({"required": list(names)} if names else {})}
        for names in sets
    ]
    return {
        "x-kubernetes-preserve-unknown-fields": True,
        "anyOf": [
            {"enum": [f"no unknown field: {wanted}"]},
            {"not": {"not": {"anyOf": only_known}}},
        ],
    }


def _typed(kind: str, wanted: str) -> Schema:
    """A schema of this type that says what is wanted when it gets a value of another.

    The API server skips CEL after a type error, and says only "must be of type string". But when
    no branch of an anyOf holds, it quotes the first, so an enum there can carry our words. The
    second branch holds for exactly the right type: number keywords ignore strings, and the
    other way round. The words themselves are no valid value, since the type or CEL refuses them.
    """
    right_type = {
        "string": {"minimum": 1, "maximum": 0},
        "integer": {"multipleOf": 1, "maxLength": 0},
    }[kind]
    # Under two nots, the branch never looks like the closer match, which would be quoted instead.
    return {"type": kind, "anyOf": [{"enum": [wanted]}, {"not": {"not": right_type}}]}


def show(value: object) -> str:
    """A value from the user, short and on one line, for a message."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    text = json.dumps(value[:60] if isinstance(value, str) else value, default=repr)
    return text if len(text) <= 60 else text[:57] + "..."


class ValueType(ABC):
    """Annotates a field's type, and replaces pydantic's own check and schema for it."""

    @abstractmethod
    def check(self, value: object) -> object:
        """Return the value to keep, or raise ValueError saying what it must be."""

    @abstractmethod
    def schema(self) -> Schema:
        """The same check, for the API server."""

    def __get_pydantic_core_schema__(
        self, source: object, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.no_info_before_validator_function(self.check, handler(source))

    def __get_pydantic_json_schema__(self, source: object, handler: GetJsonSchemaHandler) -> Schema:
        return self.schema()


@dataclass(frozen=True)
class WholeNumber(ValueType):
    low: int
    high: int
    example: int

    @property
    def wanted(self) -> str:
        return f"a whole number from {self.low} to {self.high}, such as {self.example}"

    def check(self, value: object) -> int:
        # kubectl sends 19.0 as 19.
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, str) and value.removeprefix("-").isdecimal():
            raise ValueError(f"must be {self.wanted}, without quotes")
        if type(value) is not int or not self.low <= value <= self.high:
            raise ValueError(f"must be {self.wanted}")
        return value

    def schema(self) -> Schema:
        rule = f"self >= {self.low} && self <= {self.high}"
        return {**_typed("integer", self.wanted), **cel((rule, f"must be {self.wanted}"))}


@dataclass(frozen=True)
class PowerOfTwo(WholeNumber):
    @property
    def wanted(self) -> str:
        return f"a power of two from {self.low} to {self.high}, such as {self.example}"

    @property
    def powers(self) -> list[int]:
        return [1 << bit for bit in range(self.low.bit_length() - 1, self.high.bit_length())]

    def check(self, value: object) -> int:
        number = super().check(value)
        if number not in self.powers:
            raise ValueError(f"must be {self.wanted}")
        return number

    def schema(self) -> Schema:
        rule = f"self in {self.powers}"
        return {**_typed("integer", self.wanted), **cel((rule, f"must be {self.wanted}"))}


@dataclass(frozen=True)
class OneOf(ValueType):
    words: tuple[str, ...]

    @property
    def wanted(self) -> str:
        return " or ".join(filter(None, (", ".join(self.words[:-1]), self.words[-1])))

    def check(self, value: object) -> object:
        if value not in self.words:
            raise ValueError(f"must be {self.wanted}")
        return value

    def schema(self) -> Schema:
        # An enum, not CEL: the server's message lists the words, and editors complete them.
        return {"type": "string", "enum": list(self.words)}


class Flag(ValueType):
    def check(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise ValueError("must be true or false, without quotes")
        return value

    def schema(self) -> Schema:
        return {"type": "boolean"}


@dataclass(frozen=True)
class Percentage(ValueType):
    zero_allowed: bool

    @property
    def wanted(self) -> str:
        span = "from 0% to 100%" if self.zero_allowed else "above 0% and up to 100%"
        return f"a percentage {span}, written with its sign, such as 1%"

    def check(self, value: object) -> object:
        if not isinstance(value, str) or not re.fullmatch(PERCENT_PATTERN, value):
            raise ValueError(f"must be {self.wanted}")
        share = parse_percent(value)
        if share > 1 or (share == 0 and not self.zero_allowed):
            raise ValueError(f"must be {self.wanted}")
        return value

    def schema(self) -> Schema:
        number = "double(self.replace('%', ''))"
        rule = f"self.matches('^{PERCENT_PATTERN}$') && {number} <= 100.0"
        if not self.zero_allowed:
            rule += f" && {number} > 0.0"
        return {
            **_typed("string", self.wanted),
            "maxLength": 64,
            **cel((rule, f"must be {self.wanted}")),
        }


@dataclass(frozen=True)
class Duration(ValueType):
    low: str
    high: str
    example: str
    units: str = "s, m or h"

    @property
    def wanted(self) -> str:
        return (
            f"a duration from {self.low} to {self.high}, "
            f"written with its unit ({self.units}), such as {self.example}"
        )

    def check(self, value: object) -> object:
        if not isinstance(value, str) or not re.fullmatch(DURATION_PATTERN, value):
            raise ValueError(f"must be {self.wanted}")
        if not parse_duration(self.low) <= parse_duration(value) <= parse_duration(self.high):
            raise ValueError(f"must be {self.wanted}")
        return value

    def schema(self) -> Schema:
        rule = (
            f"self.matches('^{DURATION_PATTERN}$') && duration(self) >= duration('{self.low}')"
            f" && duration(self) <= duration('{self.high}')"
        )
        return {
            **_typed("string", self.wanted),
            "maxLength": 64,
            **cel((rule, f"must be {self.wanted}")),
        }


@dataclass(frozen=True)
class Text(ValueType):
    pattern: str
    max_length: int
    message: str

    def check(self, value: object) -> str:
        if isinstance(value, bool | int | float):
            raise ValueError("must be text: put it in quotes")
        if (
            not isinstance(value, str)
            or len(value) > self.max_length
            or not re.fullmatch(self.pattern, value)
        ):
            raise ValueError(self.message)
        return value

    def schema(self) -> Schema:
        rule = f"self.matches('^{self.pattern}$')"
        return {"type": "string", "maxLength": self.max_length, **cel((rule, self.message))}


class CgroupPath(ValueType):
    def check(self, value: object) -> str:
        if not isinstance(value, str):
            raise ValueError("must be a cgroup path, such as /system.slice")
        return cgroup_path.normalise_cgroup_path(value)

    def schema(self) -> Schema:
        length, depth = cgroup_path.MAX_CGROUP_PATH_LENGTH, cgroup_path.MAX_CGROUP_DEPTH
        levels = f"^/*(sys/+fs/+cgroup/+(unified/+)?)*([^/]+/*){{0,{depth}}}$"
        rules = cel(
            ("self != ''", cgroup_path.EMPTY),
            (f"self.startsWith('/') || size(self) < {length}", cgroup_path.TOO_LONG),
            ("!self.matches('[[:cntrl:]]')", cgroup_path.NOT_ONE_LINE),
            ("!self.contains('*')", cgroup_path.WILDCARD),
            ("!self.startsWith('0::')", cgroup_path.PROC_LINE),
            ("!self.matches('(^|/)[.][.]?(/|$)')", cgroup_path.RELATIVE),
            (f"self.matches('{levels}')", cgroup_path.TOO_DEEP),
        )
        return {"type": "string", "maxLength": length, **rules}


@dataclass(frozen=True)
class Entries(ValueType):
    """A list. Its length is checked before its entries, so a huge one is refused quickly."""

    limit: int
    example: str
    if_empty: str | None = None

    def check(self, value: object) -> object:
        if not isinstance(value, list | tuple):
            raise ValueError(f"must be a list, such as {self.example}")
        if len(value) > self.limit:
            raise ValueError(f"must have at most {self.limit} entries, but has {len(value)}")
        if not value and self.if_empty:
            raise ValueError(self.if_empty)
        return value

    def schema(self) -> Schema:
        rules = cel(("size(self) > 0", self.if_empty)) if self.if_empty else {}
        return {"maxItems": self.limit, **rules}

    def __get_pydantic_json_schema__(self, source: Any, handler: GetJsonSchemaHandler) -> Schema:
        return {**handler(source), **self.schema()}
