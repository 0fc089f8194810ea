"""The ConfigMap of CAs that agents trust, and how long each CA has been in it."""

import time
from collections.abc import Hashable, Iterable

from cryptography import x509

from fleetprof.api.protocol import CA_KEY
from fleetprof_operator.channel.tls.certificates import read_certificates, to_pem
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.kube.data_object import DataObject


class Bundle(DataObject):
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
