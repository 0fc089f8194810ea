"""The CustomResourceDefinitions, built from the models.

pydantic writes JSON Schema; Kubernetes wants a "structural" subset of it, with no references and
no unions. A field that may be None is one that may be left out.
"""

from pydantic import BaseModel

from fleetprof.api import names, profile_request
from fleetprof.api.policy import PolicySpec
from fleetprof.api.spec_model import model_in
from fleetprof.api.status import PolicyStatus, ProfilingNodeStatus
from fleetprof.api.tenant_policy import TenantSpec
from tools.crd_rules import Schema, WithRules, cel


def definitions() -> list[Schema]:
    return [policy_definition(), pod_policy_definition(), node_definition(), request_definition()]


def policy_definition() -> Schema:
    root = _policy_root(
        PolicySpec,
        "A ProfilingPolicy samples the CPU stacks of chosen processes on chosen "
        "nodes. Its status says what that costs on each node, and whether samples were lost.",
    )
    del root["properties"]["status"]["properties"]["granted"]
    return _definition(
        _names(names.POLICY_KIND, names.POLICY_PLURAL, "pp"),
        root,
        _policy_columns(".spec.budget"),
    )


def pod_policy_definition() -> Schema:
    root = _policy_root(
        TenantSpec,
        "A PodProfilingPolicy samples the CPU stacks of pods in its own namespace, within the caps "
        "that the cluster sets for tenants. Its status says what that costs, and what was capped.",
    )
    return _definition(
        _names(names.POD_POLICY_KIND, names.POD_POLICY_PLURAL, "ppp"),
        root,
        _policy_columns(".status.granted", "Capped"),
        scope="Namespaced",
    )


def _policy_root(model: type[BaseModel], description: str) -> Schema:
    spec = _schema_of(model, "What to profile, on which nodes, and at what cost.")
    _add_defaults(spec, model)
    status = _schema_of(PolicyStatus, "What the policy costs and loses. Written by the operator.")
    # Until the operator has written, tools that compare generations see work in progress.
    status["default"] = {"observedGeneration": -1}
    status["properties"]["observedGeneration"]["default"] = -1
    return {
        "description": description,
        "required": ["spec"],
        "properties": {"spec": spec, "status": status},
    }


def _policy_columns(budget: str, *conditions: str) -> list[Schema]:
    return [
        _column("Hz", "integer", ".status.summary.frequencyHz"),
        _column("Nodes", "integer", ".status.summary.profilingNodes"),
        _column("Targets", "integer", ".status.summary.targets"),
        _column("Tax", "string", ".status.summary.worstCPUTax"),
        _column("Budget", "string", f"{budget}.maxCPUTax"),
        _column("Drops", "string", ".status.summary.worstDropRate"),
        *(
            _column(each, "string", _condition(each, "status"))
            for each in ("Ready", "OverBudget", *conditions, "Throttled")
        ),
        _column("Action", "string", f"{budget}.action", wide=True),
        _column("Reason", "string", _condition("Ready", "reason"), wide=True),
    ]


def node_definition() -> Schema:
    status = _schema_of(ProfilingNodeStatus, "The agent's last report. Written by the operator.")
    return _definition(
        _names(names.NODE_KIND, names.NODE_PLURAL, "pn"),
        {
            "description": "A ProfilingNode reports on the Node of the same name: what its kernel "
            "can do, and what each policy costs and loses there. There is nothing in it to edit.",
            "properties": {"status": status},
        },
        [
            _column("Kernel", "string", ".status.kernel"),
            _column("CPUs", "integer", ".status.onlineCPUs"),
            _column("Tax", "string", ".status.cpuTax"),
            _column("Ceiling", "string", ".status.maxCPUTax", wide=True),
            _column("Measured", "date", ".status.measuredAt"),
            _column("Agent", "string", ".status.agentVersion", wide=True),
        ],
    )


def request_definition() -> Schema:
    spec = _schema_of(profile_request.RequestSpec, "Who asks for which samples. It can't change.")
    rules = cel(("self == oldSelf", "a ProfileRequest can't be changed: create another"))
    for key, more in rules.items():
        spec[key] += more
    resource = _names(profile_request.KIND, profile_request.PLURAL, "preq")
    # Or `kubectl get fleetprof` would fail for those who may only read policies.
    del resource["categories"]
    crd = _definition(
        resource,
        {
            "description": "A ProfileRequest lets its creator fetch one profile, within a minute: "
            "of its own namespace, or from fleetprof's namespace of any. `fleetprof fetch` makes "
            "it, and the operator deletes it.",
            "required": ["spec"],
            "properties": {"spec": spec},
        },
        [
            _column("Requester", "string", ".spec.requester"),
            _column("Policy", "string", ".spec.policy"),
        ],
        scope="Namespaced",
    )
    del crd["spec"]["versions"][0]["subresources"]
    return crd


def _names(kind: str, plural: str, short: str) -> Schema:
    return {
        "kind": kind,
        "listKind": f"{kind}List",
        "plural": plural,
        "singular": kind.lower(),
        "shortNames": [short],
        "categories": ["fleetprof"],
    }


def _definition(
    resource: Schema, root: Schema, columns: list[Schema], scope: str = "Cluster"
) -> Schema:
    age = _column("Age", "date", ".metadata.creationTimestamp")
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{resource['plural']}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": scope,
            "names": resource,
            "versions": [
                {
                    "name": names.VERSION,
                    "served": True,
                    "storage": True,
                    "subresources": {"status": {}},
                    "additionalPrinterColumns": [*columns, age],
                    "schema": {"openAPIV3Schema": {"type": "object", **root}},
                }
            ],
        },
    }


def _column(name: str, kind: str, path: str, *, wide: bool = False) -> Schema:
    return {"name": name, "type": kind, "jsonPath": path, **({"priority": 1} if wide else {})}


def _condition(kind: str, field: str) -> str:
    return f'.status.conditions[?(@.type=="{kind}")].{field}'


def _schema_of(model: type[BaseModel], description: str) -> Schema:
    schema = model.model_json_schema(schema_generator=WithRules)
    return _structural({**schema, "description": description}, schema.get("$defs", {}))


def _structural(schema: Schema, shared: dict[str, Schema]) -> Schema:
    schema = dict(schema)
    if "type" not in schema and "anyOf" in schema:
        (only,) = (option for option in schema.pop("anyOf") if option.get("type") != "null")
        schema = only | schema
    if reference := schema.pop("$ref", None):
        # The model's docstring is for programmers; the field's description is for users.
        model = shared[reference.rpartition("/")[2]]
        schema = {key: value for key, value in model.items() if key != "description"} | schema
    for key in ("title", "default", "$defs"):
        schema.pop(key, None)
    if schema.get("additionalProperties") is False:
        del schema["additionalProperties"]
    if "items" in schema:
        schema["items"] = _structural(schema["items"], shared)
    if "properties" in schema:
        schema["properties"] = {
            name: _structural(field, shared) for name, field in schema["properties"].items()
        }
    return {key: schema[key] for key in ("description", "type") if key in schema} | schema


def _add_defaults(schema: Schema, model: type[BaseModel]) -> None:
    for name, field in model.model_fields.items():
        child = schema["properties"][field.alias or name]
        if isinstance(field.default, bool | int | str):
            child["default"] = field.default
        elif "properties" in child and (inner := model_in(field.annotation)):
            _add_defaults(child, inner)
            # The server fills in an object's fields only where the object exists.
            if isinstance(field.default, BaseModel) and any(
                "default" in f for f in child["properties"].values()
            ):
                child["default"] = {}
