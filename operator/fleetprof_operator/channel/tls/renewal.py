"""Keeps gRPC supplied with a current certificate. Open streams never notice a change."""

import asyncio
import logging
import random
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import grpc
from cryptography import x509

from fleetprof.errors import FleetprofError
from fleetprof.kube.errors import ApiError
from fleetprof_operator.channel.tls.authority import OwnAuthority
from fleetprof_operator.channel.tls.bundle import Bundle
from fleetprof_operator.channel.tls.certificates import Pair, to_pem
from fleetprof_operator.channel.tls.mounted import Mounted
from fleetprof_operator.kube.client import Kube
from fleetprof_operator.kube.data_object import DataObject
from fleetprof_operator.logs import FailureLog
from fleetprof_operator.metrics import Metrics
from fleetprof_operator.options import ChannelOptions

_POLL_S = 10.0
_RACES = 5

logger = logging.getLogger(__name__)


class CertificateRenewer:
    def __init__(self, kube: Kube, metrics: Metrics, options: ChannelOptions) -> None:
        self.name = options.tls_name
        self._metrics = metrics
        self._poll_s = min(_POLL_S, options.ca_overlap_s / 4)
        self._source = _source(kube, options)
        self._serving: Pair | None = None
        self._fresh: list[grpc.ServerCertificateConfiguration] = []

    async def start(self) -> grpc.ServerCredentials:
        """Any replica may make the first CA, since none can listen, or lead, without one."""
        try:
            await self._refresh(lambda: True)
        except ApiError as error:
            raise FleetprofError(
                f"cannot set up TLS: {error}. See docs/troubleshooting.md"
            ) from error
        self._install()
        fetch: Any = self._fetch  # The stubs leave out None.
        return grpc.dynamic_ssl_server_credentials(self._fresh.pop(), fetch)

    async def run(self, leads: Callable[[], bool]) -> None:
        message = "cannot refresh TLS; the last certificate stays"
        failures = FailureLog(logger, message, logging.ERROR)
        while True:
            await asyncio.sleep(self._poll_s * random.uniform(0.7, 1.0))
            try:
                await self._refresh(leads)
                failures.clear()
            except FleetprofError as error:
                failures.add(error)
            self._metrics.tls_failing.set(failures.cause is not None)
            self._install()

    def serving(self) -> Pair:
        assert self._serving is not None
        return self._serving

    def trusted(self) -> list[x509.Certificate]:
        """The CAs that may have signed another replica's certificate."""
        return self._source.trusted()

    async def _refresh(self, may_write: Callable[[], bool]) -> None:
        for tries_left in reversed(range(_RACES)):
            try:
                await self._source.refresh(may_write())
                return
            except ApiError as error:
                if error.status != HTTPStatus.CONFLICT or not tries_left:
                    raise

    def _install(self) -> None:
        pair = self._source.serving()
        if self._serving is not None and pair.chain == self._serving.chain:
            return
        self._serving = pair
        self._fresh[:] = [
            grpc.ssl_server_certificate_configuration([(pair.key_pem, to_pem(pair.chain))])
        ]
        self._metrics.certificate_expiry.set(pair.expires.timestamp())
        fields = {"issuer": pair.certificate.issuer.rfc4514_string(), "expires": pair.expires}
        logger.info("serving a new certificate", extra=fields)

    def _fetch(self) -> grpc.ServerCertificateConfiguration | None:
        """gRPC calls it on its own threads before each handshake. None means no change."""
        try:
            return self._fresh.pop()
        except IndexError:
            return None


def _source(kube: Kube, options: ChannelOptions) -> OwnAuthority | Mounted:
    namespace = options.namespace
    bundle = Bundle(kube, namespace, options.ca_configmap) if options.ca_configmap else None
    if options.tls_dir is not None:
        return Mounted(options.tls_dir, bundle, options)
    assert options.ca_secret and bundle
    return OwnAuthority(DataObject(kube, "Secret", namespace, options.ca_secret), bundle, options)
