"""Finds the policies in a file of Kubernetes manifests, and says where one is wrong."""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from fleetprof.api import names
from fleetprof.api.policy import PIDS_NEED_NODES, PolicySpec, lacks_node_names
from fleetprof.api.spec_model import FieldError, SpecModel, nearest, validate
from fleetprof.api.tenant_policy import TenantSpec
from fleetprof.api.values import show
from fleetprof.errors import BadInputError
from fleetprof_client.manifests.documents import LinedList, LineError, line_of, read_documents

MAX_FILE_BYTES = 1 << 20
SOME_NAMESPACE = "default"
"""Stands in where a PodProfilingPolicy leaves its namespace to kubectl."""

_KINDS = (names.POLICY_KIND, names.POD_POLICY_KIND)
_HEAD = f"a policy starts with apiVersion: {names.API_VERSION} and kind: {names.POLICY_KIND}"


@dataclass(frozen=True)
class Policy:
    name: str
    spec: PolicySpec
    # FILE:LINE of the start of its document.
    where: str
    tenant_spec: TenantSpec | None = None
    """Of a PodProfilingPolicy. `spec` is then the ProfilingPolicy that does the same, uncapped."""
    namespace: str = ""
    """Of a PodProfilingPolicy that names one. Otherwise kubectl supplies it."""

    @property
    def label(self) -> str:
        """What tells it from the other policies."""
        if self.tenant_spec is None:
            return self.name
        return "/".join(filter(None, ("ppp", self.namespace, self.name)))


class PolicyFile(NamedTuple):
    policies: tuple[Policy, ...]
    notices: tuple[str, ...]


_LabelValue = Annotated[str, names.LABEL_VALUE]


class _Metadata(SpecModel):
    name: Annotated[str, names.OBJECT_NAME]
    namespace: str = ""
    labels: dict[Annotated[str, names.LABEL_KEY], _LabelValue | None] | None = None
    annotations: dict[str, str | None] | None = None
    # The rest is the API server's business, and comes with `kubectl get -o yaml`.
    creation_timestamp: Any = None
    deletion_grace_period_seconds: Any = None
    deletion_timestamp: Any = None
    finalizers: Any = None
    generate_name: Any = None
    generation: Any = None
    managed_fields: Any = None
    owner_references: Any = None
    resource_version: Any = None
    self_link: Any = None
    uid: Any = None


class _Manifest(SpecModel):
    api_version: str
    kind: str
    metadata: _Metadata = Field(default={}, validate_default=True)
    spec: PolicySpec
    status: Any = None


class _TenantManifest(_Manifest):
    spec: TenantSpec


def read_policy_file(
    path: str, *, for_cluster: bool = False, may_be_empty: bool = False
) -> PolicyFile:
    """Read a file, or standard input for "-". Raises BadInputError for the first thing wrong."""
    label = file_label(path)
    policies, notices = [], []
    try:
        for line, document in _manifests(read_documents(_read(path))):
            where = f"{label}:{line}"
            if not _is_policy(document, line):
                notices.append(f"{where}: skipped kind {show(document['kind'])}")
                continue
            manifest = _validate(document, line)
            if isinstance(manifest, _TenantManifest):
                policies.append(_tenant_policy(manifest, document, line, where))
                continue
            if for_cluster and lacks_node_names(manifest.spec):
                raise LineError(
                    line_of(document, ("spec", "target", "pids"), line),
                    f"spec: {PIDS_NEED_NODES}. If the file is for `fleetprof record`, "
                    "check it with --for-record",
                )
            if manifest.metadata.namespace:
                notices.append(f"{where}: metadata.namespace is ignored: a policy has none")
            policies.append(Policy(manifest.metadata.name, manifest.spec, where))
    except LineError as error:
        raise BadInputError(f"{label}:{error.line}: {error.problem}") from None
    if not policies:
        if not may_be_empty:
            raise BadInputError(f"{label}: holds no {names.POLICY_KIND}; {_HEAD}")
        notices.append(f"{label}: holds no {names.POLICY_KIND}")
    check_names_differ(policies)
    return PolicyFile(tuple(policies), tuple(notices))


def read_policy_files(paths: Iterable[str]) -> PolicyFile:
    """As if they were one."""
    files = [read_policy_file(path) for path in dict.fromkeys(paths)]
    policies = tuple(policy for file in files for policy in file.policies)
    check_names_differ(policies)
    return PolicyFile(policies, tuple(notice for file in files for notice in file.notices))


def _tenant_policy(
    manifest: _TenantManifest, document: dict[str, Any], line: int, where: str
) -> Policy:
    name, namespace = manifest.metadata.name, manifest.metadata.namespace
    try:
        names.NAMESPACE_NAME.check(namespace or SOME_NAMESPACE)
    except ValueError as error:
        raise LineError(
            line_of(document, ("metadata", "namespace"), line),
            f"metadata.namespace: {error} (got {show(namespace)})",
        ) from None
    scoped = manifest.spec.scoped(namespace or SOME_NAMESPACE)
    return Policy(name, scoped, where, manifest.spec, namespace)


def check_names_differ(policies: Iterable[Policy]) -> None:
    """Refuse two policies of one name: the second would silently replace the first."""
    seen: dict[str, str] = {}
    for policy in policies:
        if policy.label in seen:
            raise BadInputError(
                f"{policy.where}: metadata.name: {policy.name} is also the name of the policy at "
                f"{seen[policy.label]}; rename one of them"
            )
        seen[policy.label] = policy.where


def file_label(path: str) -> str:
    """What messages call the file."""
    if path == "-":
        return "<stdin>"
    return path if path and path.isprintable() else ascii(path)


def _read(path: str) -> bytes:
    label = file_label(path)
    try:
        if path == "-":
            raw = sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""
        else:
            with open(path, "rb") as file:
                raw = file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise BadInputError(f"{label}: is a directory; name the files in it") from None
    except OSError as error:
        raise BadInputError(f"{label}: cannot be read: {error.strerror}") from None
    if len(raw) > MAX_FILE_BYTES:
        raise BadInputError(f"{label}: is over the limit of 1 MiB for a policy file; split it")
    return raw


def _manifests(documents: Iterable[tuple[int, object]]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The documents, with each List replaced by its items."""
    for line, document in documents:
        if not isinstance(document, dict):
            raise LineError(line, f"expected a manifest, but got {show(document)}; {_HEAD}")
        kind = document.get("kind")
        if kind not in ("List", *(f"{ours}List" for ours in _KINDS)):
            yield line, document
            continue
        items = document.get("items") or LinedList()
        if not isinstance(items, LinedList):
            raise LineError(line_of(document, ("items",), line), "items: must be a list")
        yield from _manifests(zip(items.lines, items, strict=True))


def _is_policy(document: dict[str, Any], line: int) -> bool:
    """False for another kind. What looks like a misspelt policy is refused, never skipped."""
    for field in ("kind", "apiVersion"):
        if not document.get(field) or not isinstance(document[field], str):
            slip = nearest(field, document.keys() - {field})
            problem = f"is required, but is spelt {show(slip)}" if slip else "is required"
            raise LineError(
                line_of(document, (slip or field,), line), f"{field}: {problem}; {_HEAD}"
            )
    kind, version = document["kind"], document["apiVersion"]
    ours = kind in _KINDS or version.lower().startswith("fleetprof")
    if not ours or kind == names.NODE_KIND:
        return False
    for field, wanted in (("kind", _KINDS), ("apiVersion", (names.API_VERSION,))):
        if document[field] not in wanted:
            raise LineError(
                line_of(document, (field,), line),
                f"{field}: must be {' or '.join(wanted)} (got {show(document[field])})",
            )
    return True


def _validate(document: dict[str, Any], line: int) -> _Manifest:
    try:
        is_tenants = document["kind"] == names.POD_POLICY_KIND
        return validate(_TenantManifest if is_tenants else _Manifest, document, at=())
    except FieldError as error:
        raise LineError(line_of(document, error.path, line), str(error)) from None
