"""Groups of flags, and checks of their values that name the flag in the error."""

from collections.abc import Callable, Mapping
from typing import Any

from fleetprof.api.names import OBJECT_NAME
from fleetprof.api.policy import PolicySpec, parse_spec
from fleetprof.api.spec_model import FieldError
from fleetprof.api.units import parse_duration
from fleetprof.api.values import Text
from fleetprof.errors import BadInputError

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def group(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def checked_name(flag: str, text: str, rule: Text = OBJECT_NAME) -> str:
    try:
        return rule.check(text)
    except ValueError as error:
        raise BadInputError(f"{flag} {error}") from None


def seconds(flag: str, text: str, longest: str | None = None) -> float:
    """With `longest`, it must also be at least a second."""
    try:
        found_s = parse_duration(text)
    except ValueError as error:
        raise BadInputError(f"{flag}: {error}") from None
    if longest and not 1 <= found_s <= parse_duration(longest):
        raise BadInputError(f"{flag} must be from 1s to {longest}, not {text}")
    return found_s


def spec_from_flags(data: Mapping[str, Any], flags: Mapping[str, str]) -> PolicySpec:
    """`flags` has the flag for each field that one sets."""
    try:
        return parse_spec(data)
    except FieldError as error:
        flag = next((flags[str(step)] for step in error.path if step in flags), "the policy")
        raise BadInputError(f"{flag}: {error.problem}") from None
