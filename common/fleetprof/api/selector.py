"""A Kubernetes label selector, except that an empty one is refused instead of matching all."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fleetprof.api.names import LABEL_KEY, LABEL_VALUE
from fleetprof.api.spec_model import SpecModel
from fleetprof.api.values import Entries, ValueType

MAX_SELECTOR_TERMS = 32
MAX_SELECTOR_VALUES = 256

VALUES_FIT = "In and NotIn need values, such as values: [web]; Exists and DoesNotExist take none"
TERMS_NEEDED = (
    "needs matchLabels or matchExpressions, such as {matchLabels: {pool: web}}; "
    "to select everything, leave the selector out"
)


class Labels(ValueType):
    def check(self, value: object) -> object:
        if not isinstance(value, dict):
            raise ValueError("must be a mapping of labels, such as {pool: web}")
        if len(value) > MAX_SELECTOR_TERMS:
            raise ValueError(f"must have at most {MAX_SELECTOR_TERMS} labels")
        return value


class Requirement(SpecModel):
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
            raise ValueError(VALUES_FIT)
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found == (self.operator in ("In", "Exists"))


class LabelSelector(SpecModel):
    match_labels: Annotated[
        dict[Annotated[str, LABEL_KEY], Annotated[str, LABEL_VALUE]], Labels()
    ] = Field(default={}, description="Labels that must all be present, with these values.")
    match_expressions: Annotated[
        tuple[Requirement, ...], Entries(MAX_SELECTOR_TERMS, "[{key: pool, operator: Exists}]")
    ] = Field(default=(), description="Requirements on labels that must all hold.")

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.match_labels and not self.match_expressions:
            raise ValueError(TERMS_NEEDED)
        return self

    def matches(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(key) == value for key, value in self.match_labels.items()) and all(
            requirement.matches(labels) for requirement in self.match_expressions
        )


class StrictSelector(LabelSelector):
    """One from which the API server prunes nothing, since what is left would select more."""
