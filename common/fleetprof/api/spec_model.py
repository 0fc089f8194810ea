"""The base of every part of a spec, and its failures put into the user's words."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import ErrorDetails

from fleetprof.api.values import show
from fleetprof.errors import BadInputError

FieldPath = tuple[str | int, ...]


class SpecModel(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
    )
    unknown_field_hint: ClassVar[str] = ""
    """What to say of an unknown field, in place of the nearest known one."""

    @model_validator(mode="before")
    @classmethod
    def _null_means_omitted(cls, data: Any) -> Any:
        """As it does to the API server."""
        if not isinstance(data, dict):
            return data
        known = {field.alias for field in cls.model_fields.values()}
        return {key: value for key, value in data.items() if value is not None or key not in known}


@dataclass
class FieldError(BadInputError):
    """One field is wrong. The path lets a file reader find its line."""

    path: FieldPath
    problem: str

    def __str__(self) -> str:
        return f"{format_path(self.path)}: {self.problem}" if self.path else self.problem


def format_path(path: FieldPath) -> str:
    text = ""
    for step in path:
        plain = isinstance(step, str) and step.isidentifier() and len(step) <= 60
        text += f".{step}" if plain else f"[{show(step)}]"
    return text.removeprefix(".")


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that the word is most likely a slip for."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:100].lower(), by_lower, n=1, cutoff=0.76)
    # In a short word, two swapped letters already fall below the cutoff.
    matches += [choice for choice in by_lower if sorted(choice) == sorted(word[:100].lower())]
    return by_lower[matches[0]] if matches else None


Model = TypeVar("Model", bound=SpecModel)


def validate(model: type[Model], data: object, at: FieldPath) -> Model:
    """Read data by the API's field names, or raise FieldError for the first thing wrong."""
    try:
        return model.model_validate(data, by_name=False)
    except ValidationError as failure:
        errors = failure.errors(include_url=False)
    # A misspelt field is the cause of whatever then seems to be missing.
    error = next((e for e in errors if e["type"] == "extra_forbidden"), errors[0])
    path = tuple(step for step in error["loc"] if step != "[key]")
    raise FieldError((*at, *path), _explain(error, model, at))


def _explain(error: ErrorDetails, model: type[BaseModel], at: FieldPath) -> str:
    value = error["input"]
    match error["type"]:
        case "extra_forbidden":
            return _explain_unknown(error["loc"], model, at)
        case "missing":
            fields = _fields_at(model, error["loc"])
            return f"is required; {_list_fields(fields)}" if fields else "is required"
        case "value_error":
            problem = str(error["ctx"]["error"])
            return problem if isinstance(value, dict | list) else f"{problem} (got {show(value)})"
        case "model_type":
            fields = _fields_at(model, error["loc"])
            return f"must be a mapping (got {show(value)}); {_list_fields(fields)}"
        case _:
            return f"{error['msg'].replace('Input should', 'must')} (got {show(value)})"


def _explain_unknown(path: FieldPath, model: type[BaseModel], at: FieldPath) -> str:
    word, siblings = str(path[-1]), _fields_at(model, path[:-1])
    # Where two fields share a name, the one declared first wins.
    everywhere = {str(field[-1]): field for field in reversed(field_paths(model))}
    if hint := getattr(_model_at(model, path[:-1]), "unknown_field_hint", ""):
        return f"unknown field: {hint}"
    is_misplaced = word in everywhere and f"{word}s" not in siblings
    if not is_misplaced and (sibling := nearest(word, siblings)):
        return f"unknown field; did you mean {sibling}?"
    if "matchLabels" in siblings:
        return "unknown field; labels go under matchLabels, such as {matchLabels: {pool: web}}"
    if other := nearest(word, everywhere):
        return f"unknown field here; did you mean {format_path((*at, *everywhere[other]))}?"
    return f"unknown field; {_list_fields(siblings)}"


def _list_fields(fields: list[str]) -> str:
    return f"the fields here are {', '.join(fields)}"


def field_paths(model: type[BaseModel]) -> list[FieldPath]:
    """Every field of a model and of the models within it, by the API's names."""
    paths: list[FieldPath] = []
    for name, field in model.model_fields.items():
        paths.append((field.alias or name,))
        if inner := model_in(field.annotation):
            paths += [(field.alias or name, *path) for path in field_paths(inner)]
    return paths


def _fields_at(model: type[BaseModel], path: FieldPath) -> list[str]:
    inner = _model_at(model, path)
    return [field.alias or name for name, field in inner.model_fields.items()] if inner else []


def _model_at(model: type[BaseModel] | None, path: FieldPath) -> type[BaseModel] | None:
    for step in path:
        if model is not None and isinstance(step, str):
            fields = {field.alias or name: field for name, field in model.model_fields.items()}
            model = model_in(fields[step].annotation) if step in fields else None
    return model


def model_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(model_in, getattr(annotation, "__args__", ()))), None)
