"""The types of value that a spec holds.

Each is checked twice: here for the CLI and the agent, and by the API server from the rules that
tools/crd_rules.py writes into the CRDs. The two checks share their message.
"""

import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from pydantic import GetCoreSchemaHandler
from pydantic_core import core_schema

from fleetprof.api.cgroup_path import normalise_cgroup_path
from fleetprof.api.units import DURATION_PATTERN, PERCENT_PATTERN, parse_duration, parse_percent


def show(value: object) -> str:
    """A value from the user, short and on one line, for a message."""
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list | tuple):
        return "a list"
    text = json.dumps(value[:60] if isinstance(value, str) else value, default=repr)
    return text if len(text) <= 60 else text[:57] + "..."


class ValueType(ABC):
    """Annotates a field's type, and replaces pydantic's own check of it."""

    @abstractmethod
    def check(self, value: object) -> object:
        """Return the value to keep, or raise ValueError saying what it must be."""

    def __get_pydantic_core_schema__(
        self, source: object, handler: GetCoreSchemaHandler
    ) -> core_schema.CoreSchema:
        return core_schema.no_info_before_validator_function(self.check, handler(source))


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


class Flag(ValueType):
    def check(self, value: object) -> bool:
        if not isinstance(value, bool):
            raise ValueError("must be true or false, without quotes")
        return value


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


class CgroupPath(ValueType):
    def check(self, value: object) -> str:
        if not isinstance(value, str):
            raise ValueError("must be a cgroup path, such as /system.slice")
        return normalise_cgroup_path(value)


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
