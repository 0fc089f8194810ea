"""A ProfileRequest, and how a client redeems one for a profile.

Kubernetes decides who may create a request, and in which namespace. The operator can't see who
calls it through the API server's proxy, which strips credentials, so the request holds the hash
of a secret that only its creator knows. A client:

1. reads DISCOVERY_PATH, and gives the answer to `Gateway.of`;
2. learns its own name from WHO_AM_I_PATH;
3. makes a secret, and POSTs `manifest()` to `requests_path()`;
4. POSTs nothing to `Gateway.redeem_path()`, with the secret in SECRET_HEADER.

A 200 carries a reply as in `fleetprof.api.reply`. Any other answer of the operator's is a Status
whose `reason` is a `Denial`.
"""

import hashlib
import secrets
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field, model_validator

from fleetprof.api.names import API_VERSION, CONTAINER_NAME, GROUP, NAMESPACE_NAME, OBJECT_NAME
from fleetprof.api.policy import PROFILE_KINDS
from fleetprof.api.spec_model import SpecModel, validate
from fleetprof.api.values import Entries, Flag, OneOf, Text, WholeNumber
from fleetprof.errors import FleetprofError

KIND = "ProfileRequest"
PLURAL = "profilerequests"
LIFETIME_S = 60.0
MAX_AGE_MS = 7 * 24 * 3600 * 1000
MAX_NODES = 1000

ADMISSION_POLICY = f"{PLURAL}.{GROUP}"
DISCOVERY_PATH = (
    f"/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicies/{ADMISSION_POLICY}"
)
SERVICE_ANNOTATION = f"{GROUP}/service"
"""On the admission policy, which only a cluster's administrator can write: NAMESPACE/NAME."""
WHO_AM_I_PATH = "/apis/authentication.k8s.io/v1/selfsubjectreviews"
WHO_AM_I = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
"""The answer has the name in status.userInfo.username."""

PORT_NAME = "fetch"
REDEEM_PATH = "/v1/namespaces/{namespace}/profilerequests/{name}"
SECRET_HEADER = "Fleetprof-Secret"
"""A header, since URLs are written to audit logs."""

BACKWARDS = "fromAgeMs must be greater than toAgeMs"
_POLICY = Text(
    f"({NAMESPACE_NAME.pattern}/)?{OBJECT_NAME.pattern}",
    317,
    "must be a ProfilingPolicy's NAME, or a PodProfilingPolicy's NAMESPACE/NAME",
)
_WORD = Text("[!-~]+", 317, "must be from 1 to 317 characters of ASCII, without spaces")
_AGE = WholeNumber(0, MAX_AGE_MS, 300_000)


class Denial(StrEnum):
    """Why the operator refused a fetch, with the HTTP status."""

    UNKNOWN = "Unknown"
    """404. No such request, or it has expired or been redeemed, or the secret is wrong."""
    INVALID = "Invalid"
    """400. The request can't be read, perhaps since it is of a later release."""
    FORBIDDEN = "Forbidden"
    """403. It asks for another namespace than its own."""
    UNPINNED = "Unpinned"
    """403. The admission policy is not in force, so nobody vouches for the requester."""
    BUSY = "Busy"
    """429. The request stands: redeem it again in a second."""
    UNAVAILABLE = "Unavailable"
    """503. No replica leads, or the API server is failing. Likewise."""


class RequestSpec(SpecModel):
    requester: str = Field(
        min_length=1,
        max_length=1024,
        description="The name of the user who creates the request, as `kubectl auth whoami` "
        "prints it. The admission policy refuses any other.",
    )
    secret_hash: Annotated[
        str, Text("[0-9a-f]{64}", 64, "must be a SHA-256 in 64 lower-case hex digits")
    ] = Field(description="The SHA-256 of the secret that redeems the request, in hex.")
    policy: Annotated[str, _POLICY] = Field(
        description="Whose samples: a ProfilingPolicy's NAME, or a PodProfilingPolicy's "
        "NAMESPACE/NAME. It need not exist any more."
    )
    profile: Annotated[str, OneOf(PROFILE_KINDS)] = Field(
        description="The kind of profile: OnCPU or OffCPU."
    )
    from_age_ms: Annotated[int, _AGE] = Field(
        description="The start of the span, in milliseconds before the request was created."
    )
    to_age_ms: Annotated[int, _AGE] = Field(description="The end of the span, likewise.")
    namespace: Annotated[str, NAMESPACE_NAME] | None = Field(
        default=None,
        description="Only this namespace's pods. A request outside fleetprof's own namespace "
        "reads just the namespace that it is in, whatever this says.",
    )
    workload: Annotated[str, _WORD] | None = Field(
        default=None, description="Only this workload: NAME, or KIND/NAME such as Deployment/web."
    )
    revision: Annotated[str, _WORD] | None = Field(
        default=None, description="Only this revision of a workload."
    )
    pod: Annotated[str, OBJECT_NAME] | None = Field(default=None, description="Only this pod.")
    container: Annotated[str, CONTAINER_NAME] | None = Field(
        default=None, description="Only containers of this name."
    )
    nodes: Annotated[tuple[Annotated[str, OBJECT_NAME], ...], Entries(MAX_NODES, "[worker-1]")] = (
        Field(default=(), description=f"Only these nodes, at most {MAX_NODES}. Left out: all.")
    )
    timestamps: Annotated[bool, Flag()] = Field(
        default=False, description="Keep the time of each sample of a Stream profile."
    )

    @model_validator(mode="after")
    def _runs_forwards(self) -> Self:
        if self.from_age_ms <= self.to_age_ms:
            raise ValueError(BACKWARDS)
        return self


FORGERY = RequestSpec(
    requester="fleetprof:not-the-caller",
    secret_hash="0" * 64,
    policy="none",
    profile="OnCPU",
    from_age_ms=1,
    to_age_ms=0,
)
"""What the admission policy refuses, whoever sends it."""


def parse_request_spec(data: object) -> RequestSpec:
    """Raises FieldError, a BadInputError, for what is wrong."""
    return validate(RequestSpec, data, at=("spec",))


def new_secret() -> str:
    return secrets.token_urlsafe(32)


def hash_of(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def requests_path(namespace: str) -> str:
    return f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"


def manifest(spec: RequestSpec) -> dict[str, Any]:
    """The API server chooses the name."""
    return {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "metadata": {"generateName": "fetch-"},
        "spec": spec.model_dump(mode="json", exclude_defaults=True),
    }


class Gateway(NamedTuple):
    """The operator's Service. A request in its namespace reads everything."""

    namespace: str
    service: str

    @classmethod
    def of(cls, admission_policy: Mapping[str, Any]) -> Self:
        annotations = admission_policy.get("metadata", {}).get("annotations") or {}
        namespace, _, service = str(annotations.get(SERVICE_ANNOTATION, "")).partition("/")
        try:
            return cls(NAMESPACE_NAME.check(namespace), OBJECT_NAME.check(service))
        except ValueError:
            raise FleetprofError(
                f"the ValidatingAdmissionPolicy {ADMISSION_POLICY} does not name the operator's "
                f"Service in its annotation {SERVICE_ANNOTATION}. Run helm upgrade"
            ) from None

    def redeem_path(self, namespace: str, name: str) -> str:
        """On the API server, for the request of this namespace and name."""
        service = f"/api/v1/namespaces/{self.namespace}/services/https:{self.service}:{PORT_NAME}"
        return f"{service}/proxy{REDEEM_PATH.format(namespace=namespace, name=name)}"
