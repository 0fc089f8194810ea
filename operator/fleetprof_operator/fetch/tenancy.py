"""The namespace that a tenant's fetch is confined to. Another may have had its name before."""

from datetime import datetime
from typing import NamedTuple

from fleetprof_operator.fetch.requests import PendingRequest, unknown
from fleetprof_operator.kube.client import Kube


class TenantNamespace(NamedTuple):
    name: str
    uid: str
    created_s: float
    """On the monotonic clock. Up to a second early, as the API server rounds its times down."""


async def read_tenant_namespace(kube: Kube, pending: PendingRequest) -> TenantNamespace:
    """Raises DeniedError or ApiError.

    It is read afresh, since a watch may lag, and before the request is redeemed: a request that is
    still there afterwards is in this very namespace.
    """
    query = {"fieldSelector": f"metadata.name={pending.namespace}"}
    found = (await kube.request("GET", "/api/v1/namespaces", query=query))["items"]
    if not found:
        raise unknown("its namespace is gone")
    metadata = found[0]["metadata"]
    age = pending.created.wall - datetime.fromisoformat(metadata["creationTimestamp"])
    return TenantNamespace(
        pending.namespace, metadata["uid"], pending.created_s - age.total_seconds()
    )
