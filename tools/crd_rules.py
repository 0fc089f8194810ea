"""The API server's side of each check in `fleetprof.api`, as OpenAPI keywords and CEL rules.

Each rule refuses what the model's own check refuses, in the same words.
tests/common/api/test_same_verdicts.py holds the two together.
"""

import itertools
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from fleetprof.api import (
    cgroup_path,
    pod_target,
    policy,
    profile_request,
    selector,
    tenant_policy,
    values,
)
from fleetprof.api.names import LABEL_KEY, LABEL_VALUE
from fleetprof.api.units import DURATION_PATTERN, PERCENT_PATTERN

Schema = dict[str, Any]


class WithRules(GenerateJsonSchema):
    """pydantic's schema, with the rules of each model and each type of value."""

    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        return super().model_schema(schema) | _MODEL_RULES.get(schema["cls"], {})

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        kind = getattr(schema["function"]["function"], "__self__", None)
        if isinstance(kind, values.Entries):
            rules = cel(("size(self) > 0", kind.if_empty)) if kind.if_empty else {}
            return super().function_before_schema(schema) | {"maxItems": kind.limit} | rules
        if isinstance(kind, values.ValueType):
            return _value_schema(kind)
        return super().function_before_schema(schema)


def cel(*rules: tuple[str, str]) -> Schema:
    """The part of a schema that holds these CEL rules, each with its message."""
    return {"x-kubernetes-validations": [{"rule": r, "message": m} for r, m in rules]}


def _value_schema(kind: values.ValueType) -> Schema:
    match kind:
        case values.PowerOfTwo():
            return _typed("integer", kind.wanted, f"self in {kind.powers}")
        case values.WholeNumber():
            return _typed("integer", kind.wanted, f"self >= {kind.low} && self <= {kind.high}")
        case values.OneOf():
            # An enum, not CEL: the server's message lists the words, and editors complete them.
            return {"type": "string", "enum": list(kind.words)}
        case values.Flag():
            return {"type": "boolean"}
        case values.Percentage():
            number = "double(self.replace('%', ''))"
            rule = f"self.matches('^{PERCENT_PATTERN}$') && {number} <= 100.0"
            if not kind.zero_allowed:
                rule += f" && {number} > 0.0"
            return _typed("string", kind.wanted, rule) | {"maxLength": 64}
        case values.Duration():
            rule = (
                f"self.matches('^{DURATION_PATTERN}$') && duration(self) >= duration('{kind.low}')"
                f" && duration(self) <= duration('{kind.high}')"
            )
            return _typed("string", kind.wanted, rule) | {"maxLength": 64}
        case values.Text():
            rule = f"self.matches('^{kind.pattern}$')"
            return {"type": "string", "maxLength": kind.max_length, **cel((rule, kind.message))}
        case values.CgroupPath():
            return _cgroup_path()
        case selector.Labels():
            return _labels()
    raise TypeError(f"{kind} has no rule for the API server")


def _typed(kind: str, wanted: str, rule: str) -> Schema:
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
    branches = [{"enum": [wanted]}, {"not": {"not": right_type}}]
    return {"type": kind, "anyOf": branches, **cel((rule, f"must be {wanted}"))}


def _cgroup_path() -> Schema:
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


def _labels() -> Schema:
    keys = f"self.all(k, size(k) <= {LABEL_KEY.max_length} && k.matches('^{LABEL_KEY.pattern}$'))"
    return {
        "type": "object",
        "maxProperties": selector.MAX_SELECTOR_TERMS,
        # Unless it is nullable, a label without a value is pruned instead of refused.
        "additionalProperties": {**_value_schema(LABEL_VALUE), "nullable": True},
        **cel(
            (keys, f"each key {LABEL_KEY.message}"),
            ("self.all(k, type(self[k]) == string)", f"each value {LABEL_VALUE.message}"),
        ),
    }


def _closed(model: type[BaseModel], wanted: str = "the fields here are {}") -> Schema:
    """The part of an object's schema that refuses unknown fields, whatever the client asks for.

    They are kept instead of pruned, and then counted: the object must have some set of the known
    fields, and no more fields than that. `_typed` explains the enum and the nots.
    """
    known = [field.alias or name for name, field in model.model_fields.items()]
    only_known = [
        {"maxProperties": size, **({"required": list(names)} if names else {})}
        for size in range(len(known) + 1)
        for names in itertools.combinations(known, size)
    ]
    return {
        "x-kubernetes-preserve-unknown-fields": True,
        "anyOf": [
            {"enum": [f"no unknown field: {wanted.replace('{}', ', '.join(known))}"]},
            {"not": {"not": {"anyOf": only_known}}},
        ],
    }


def _all_or(some: str, if_neither: str, if_both: str) -> Schema:
    return cel((f"self.all || {some}", if_neither), (f"!self.all || !{some}", if_both))


def _has_any(*fields: str) -> str:
    return " || ".join(f"has(self.{field})" for field in fields)


def _is_filled(field: str) -> str:
    return f"(has(self.{field}) && size(self.{field}) > 0)"


_LISTS_SOME = f"{_is_filled('cgroups')} || {_is_filled('pids')} || has(self.pods)"
_HAS_TERMS = cel(
    (f"{_is_filled('matchLabels')} || {_is_filled('matchExpressions')}", selector.TERMS_NEEDED)
)
_STAYS_HOME = tenant_policy.TenantTarget.unknown_field_hint

# The API server prunes a misspelt field. These rules keep what is left from meaning "everything":
# {disk: ssd} would be a selector of every node, `namespace: shop` would cover every namespace, and
# a misspelt exclusion would leave its processes sampled.
_MODEL_RULES: dict[type, Schema] = {
    selector.Requirement: cel(
        (f"(self.operator in ['In', 'NotIn']) == {_is_filled('values')}", selector.VALUES_FIT)
    ),
    selector.LabelSelector: _HAS_TERMS,
    selector.StrictSelector: _HAS_TERMS
    | _closed(
        selector.StrictSelector,
        "a selector takes matchLabels and matchExpressions, such as {matchLabels: {app: checkout}}",
    ),
    pod_target.PodTarget: _closed(pod_target.PodTarget, "pods takes only {}")
    | _all_or(
        f"({_has_any('namespaces', 'namespaceSelector', 'selector', 'containers')})",
        pod_target.PODS_NEEDED,
        pod_target.ALL_PODS_ALONE,
    ),
    policy.Exclude: _closed(policy.Exclude)
    | cel((_has_any("cgroups", "namespaces"), policy.EXCLUDE_NEEDED)),
    policy.Target: _closed(policy.Target)
    | cel(
        (f"self.all || {_LISTS_SOME}", policy.TARGET_NEEDED),
        (f"!self.all || !({_LISTS_SOME})", policy.ALL_ALONE),
    ),
    policy.PolicySpec: cel(
        (
            "!has(self.target.pids) || size(self.target.pids) == 0 || has(self.nodeNames)",
            policy.PIDS_NEED_NODES,
        )
    ),
    tenant_policy.TenantPods: _closed(tenant_policy.TenantPods, _STAYS_HOME)
    | _all_or(
        f"({_has_any('selector', 'containers')})",
        tenant_policy.PODS_NEEDED,
        pod_target.ALL_PODS_ALONE,
    ),
    tenant_policy.TenantTarget: _closed(tenant_policy.TenantTarget, _STAYS_HOME),
    profile_request.RequestSpec: cel(("self.fromAgeMs > self.toAgeMs", profile_request.BACKWARDS)),
}
