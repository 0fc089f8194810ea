"""A Kubernetes label selector, except that an empty one is refused instead of matching all."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, model_validator

from fleetprof.api.names import LABEL_KEY, LABEL_VALUE
from fleetprof.api.spec_model import SpecModel
from fleetprof.api.values import Entries, Schema, ValueType, cel, closed

MAX_SELECTOR_TERMS = 32
MAX_SELECTOR_VALUES = 256

_VALUES_FIT = "In and NotIn need values, such as values: [web]; Exists and DoesNotExist take none"
_NOT_EMPTY = (
    "needs matchLabels or matchExpressions, such as {matchLabels: {pool: web}}; "
    "to select everything, leave the selector out"
)
_HAS_TERMS = cel(
    (
        "(has(self.matchLabels) && size(self.matchLabels) > 0)"
        " || (has(self.matchExpressions) && size(self.matchExpressions) > 0)",
        _NOT_EMPTY,
    )
)
_UNDER_MATCH_LABELS = (
    "a selector takes matchLabels and matchExpressions, such as {matchLabels: {app: checkout}}"
)


class _Labels(ValueType):
    def check(self, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("must be a mapping of labels, such as {pool: web}")
        if len(value) > MAX_SELECTOR_TERMS:
            raise ValueError(f"must have at most {MAX_SELECTOR_TERMS} labels")
        return value

    def schema(self) -> Schema:
        rule = (
            f"self.all(k, size(k) <= {LABEL_KEY.max_length} && k.matches('^{LABEL_KEY.pattern}$'))"
        )
        return {
            "type": "object",
            "maxProperties": MAX_SELECTOR_TERMS,
            # Unless it is nullable, a label without a value is pruned instead of refused.
            "additionalProperties": {**LABEL_VALUE.schema(), "nullable": True},
            **cel(
                (rule, f"each key {LABEL_KEY.message}"),
                ("self.all(k, type(self[k]) == string)", f"each value {LABEL_VALUE.message}"),
            ),
        }


class Requirement(SpecModel):
    model_config = ConfigDict(
        json_schema_extra=cel(
            (
                "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
                _VALUES_FIT,
            )
        )
    )

    key: Annotated[str, LABEL_KEY] = Field(description="The label to look at.")
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"] = Field(
        description="In, NotIn, Exists or DoesNotExist. NotIn also holds where the label is absent."
    )
    values: Annotated[
        tuple[Annotated[str, LABEL_VALUE], ...], Entries(MAX_SELECTOR_VALUES, "[web, batch]")
    ] = Field(default=(), description="The values for In and NotIn. The other two take none.")

    @model_validator(mode="after")
    def _values_fit_the_operator(self) -> Self:
        if (self.operator in ("In", "NotIn")) != bool(self.values):
            raise ValueError(_VALUES_FIT)
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(SpecModel):
    # The API server prunes {disk: ssd} to {}, which would otherwise select everything.
    model_config = ConfigDict(json_schema_extra=_HAS_TERMS)

    match_labels: Annotated[
        dict[Annotated[str, LABEL_KEY], Annotated[str, LABEL_VALUE]], _Labels()
    ] = Field(default={}, description="Labels that must all be present, with these values.")
    match_expressions: Annotated[
        tuple[Requirement, ...], Entries(MAX_SELECTOR_TERMS, "[{key: pool, operator: Exists}]")
    ] = Field(default=(), description="Requirements on labels that must all hold.")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.match_labels and not self.match_expressions:
            raise ValueError(_NOT_EMPTY)
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(key) == value for key, value in self.match_labels.items()) and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


class StrictSelector(LabelSelector):
    """One from which the API server prunes nothing, since what is left would select more."""

    model_config = ConfigDict(
        json_schema_extra=closed(_UNDER_MATCH_LABELS, ("matchLabels", "matchExpressions"))
        | _HAS_TERMS
    )
