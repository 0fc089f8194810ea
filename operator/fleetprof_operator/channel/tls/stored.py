"""Reads and writes the CA's Secret and the ConfigMap that agents read."""

import time
from collections.abc import Hashable, Iterable
from http import HTTPStatus
from typing import Any

from cryptography import x509

from fleetprof.api.protocol import CA_KEY
from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_operator.channel.tls.certificates import read_certificates, to_pem
from fleetprof_operator.kube.client import Kube, Resource


class Stored:
    """One object's data. A write fails with a conflict if it has changed since the last read."""

    def __init__(self, kube: Kube, kind: str, namespace: str, name: str) -> None:
        self._kube = kube
        self._resource = Resource(kind, f"/api/v1/namespaces/{namespace}/{kind.lower()}s")
        self._name = name
        self._body: dict[str, Any] | None = None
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


class Bundle(Stored):
    def __init__(self, kube: Kube, namespace: str, name: str) -> None:
        super().__init__(kube, "ConfigMap", namespace, name)

    @property
    def authorities(self) -> tuple[x509.Certificate, ...]:
        return read_certificates(self.data.get(CA_KEY, "").encode())

    async def publish(self, authorities: Iterable[x509.Certificate]) -> None:
        pem = to_pem(authorities).decode()
        if self.data.get(CA_KEY) != pem:
            await self.write(self.data | {CA_KEY: pem})


class Ages:
    """How long this process has seen each thing without a break. No other clock comes into it."""

    def __init__(self) -> None:
        self._since_s: dict[Hashable, float] = {}

    def see(self, things: Iterable[Hashable]) -> None:
        now_s = time.monotonic()
        self._since_s = {thing: self._since_s.get(thing, now_s) for thing in things}

    def of(self, thing: Hashable) -> float:
        """Negative for what was not there."""
        return time.monotonic() - self._since_s[thing] if thing in self._since_s else -1.0
