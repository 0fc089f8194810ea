"""A Secret or a ConfigMap that the operator keeps its own data in."""

from http import HTTPStatus

from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof.kube.list_watch import Body
from fleetprof_operator.kube.client import Kube, Resource


class DataObject:
    """A write fails with a conflict if it has changed since the last read."""

    def __init__(self, kube: Kube, kind: str, namespace: str, name: str) -> None:
        self._kube = kube
        self._resource = Resource(kind, f"/api/v1/namespaces/{namespace}/{kind.lower()}s")
        self._name = name
        self._body: Body | None = None
        self.title = f"the {kind} {namespace}/{name}"

    @property
    def data(self) -> dict[str, str]:
        return (self._body or {}).get("data") or {}

    async def read(self) -> None:
        self._body = await self._kube.get(self._resource, self._name)

    async def write(self, data: dict[str, str]) -> None:
        new = {"apiVersion": "v1", "kind": self._resource.kind, "metadata": {"name": self._name}}
        try:
            self._body = await self._kube.save(self._resource, (self._body or new) | {"data": data})
        except ApiError as error:
            if self._body is None and error.status == HTTPStatus.FORBIDDEN:
                raise FleetprofError(
                    f"{self.title} does not exist, and the operator may not create it. "
                    "Create it empty, or run helm upgrade, and the operator will fill it"
                ) from error
            raise
