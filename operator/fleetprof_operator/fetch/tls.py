"""The control channel's certificate and CAs, in the form that Python's own TLS takes.

The API server's proxy checks no certificate, so its hop is safe from listeners, but not from
someone who can redirect it. A standby does check the leader's.
"""

import os
import ssl
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

from cryptography import x509

from fleetprof_operator.channel.tls.certificates import Pair, make_authority, make_serving, to_pem
from fleetprof_operator.channel.tls.renewal import CertificateRenewer


class Serving:
    """Follows the renewer. Without one, a throwaway certificate still encrypts the hop."""

    def __init__(self, renewer: CertificateRenewer | None) -> None:
        self._renewer = renewer
        self._pair = renewer.serving() if renewer else _throwaway()
        self._context = _server_context(self._pair)

    def __call__(self) -> ssl.SSLContext:
        if self._renewer and (pair := self._renewer.serving()) is not self._pair:
            self._pair, self._context = pair, _server_context(pair)
        return self._context


def client_context(authorities: Iterable[x509.Certificate]) -> ssl.SSLContext:
    """It trusts these alone, and never the system's."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_verify_locations(cadata=to_pem(authorities).decode())
    return context


def _throwaway() -> Pair:
    expires = datetime.now(UTC) + timedelta(days=3650)
    return make_serving(make_authority(expires), "localhost", expires)


def _server_context(pair: Pair) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # OpenSSL takes a key only from a path, and this one must never reach a disk.
    with open(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(pair.key_pem + to_pem(pair.chain))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
