"""The CA that the operator makes for itself, kept in a Secret.

With a third of its life left, a CA gets a successor. That is published for the overlap before it
signs, and the old one stays published for the overlap after. Each replica signs its own serving
certificate, whose key never leaves its memory.

The Secret's format 1 has `version`, `ca.crt` and `ca.key`; during a rotation also `next.crt` and
`next.key`, or `previous.crt`. Every write names the version that it read, so a race leaves one CA.
A Secret that is empty or corrupt gets a new CA at once. One with a `tls.key` or a later version is
left alone. Overlaps are timed on this process's monotonic clock, and certificates are valid from
the year 2000, so with the defaults an agent's clock may be years behind, or 15 days ahead.
"""

import base64
import contextlib
import logging
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec

from fleetprof.errors import FleetprofError
from fleetprof_operator.channel.tls.bundle import Ages, Bundle
from fleetprof_operator.channel.tls.certificates import (
    Pair,
    is_trusted,
    make_authority,
    make_serving,
    read_certificates,
    read_pair,
    to_pem,
)
from fleetprof_operator.kube.data_object import DataObject
from fleetprof_operator.options import ChannelOptions

_VERSION = b"1"
_SERVING_SHARE = 1 / 12
"""A serving certificate's life, as a share of a CA's. It is renewed half way."""

logger = logging.getLogger(__name__)


class Authorities(NamedTuple):
    signing: Pair
    next: Pair | None = None
    previous: x509.Certificate | None = None

    @property
    def trusted(self) -> list[x509.Certificate]:
        following = self.next.certificate if self.next else None
        return [found for found in (self.signing.certificate, following, self.previous) if found]


def advance(
    held: Authorities | None, now: datetime, ages: Ages, lifetime: timedelta, overlap_s: float
) -> Authorities:
    """The next step of a rotation, or `held` itself. `ages` are of the published certificates."""
    if held is None or max(pair.expires for pair in (held.signing, held.next) if pair) <= now:
        return Authorities(make_authority(now + lifetime))
    left = held.signing.expires - now
    if held.next:
        published_s = ages.of(held.next.certificate)
        # An operator that keeps restarting never sees a whole overlap.
        urgent = published_s >= 0 and left < lifetime * _SERVING_SHARE
        if published_s >= overlap_s or urgent or left <= timedelta(0):
            return Authorities(held.next, None, held.signing.certificate)
    elif left < lifetime / 3:
        return held._replace(next=make_authority(now + lifetime))
    if held.previous and ages.of(("retired", held.previous)) >= overlap_s:
        return held._replace(previous=None)
    return held


class OwnAuthority:
    def __init__(self, secret: DataObject, bundle: Bundle, options: ChannelOptions) -> None:
        self._secret = secret
        self._bundle = bundle
        self._options = options
        self._lifetime = timedelta(seconds=options.ca_lifetime_s)
        self._ages = Ages()
        self._held: Authorities | None = None
        self._serving: Pair | None = None

    async def refresh(self, may_write: bool) -> None:
        # In this order, so that a bundle made from an outdated Secret meets a conflict.
        await self._bundle.read()
        await self._secret.read()
        held = self._read_secret(may_write)
        retired = [("retired", held.previous)] if held and held.previous else []
        self._ages.see([*self._bundle.authorities, *retired])
        if not may_write:
            self._held = held or self._held
            return
        now = datetime.now(UTC)
        wanted = advance(held, now, self._ages, self._lifetime, self._options.ca_overlap_s)
        if wanted is not held:
            await self._secret.write(_encode(wanted))
            fields = {"signing": wanted.signing.certificate.subject.rfc4514_string()}
            logger.info("wrote the CA", extra=fields | {"trusted": len(wanted.trusted)})
        await self._bundle.publish(wanted.trusted)
        self._held = wanted

    def serving(self) -> Pair:
        """It needs no API server, so the certificate is renewed through an outage too."""
        assert self._held is not None
        signing, now = self._held.signing, datetime.now(UTC)
        life = self._lifetime * _SERVING_SHARE
        if (
            self._serving is None
            or self._serving.expires < min(now + life / 2, signing.expires)
            or not is_trusted(self._serving, signing.chain)
        ):
            expires = min(now + life, signing.expires)
            self._serving = make_serving(signing, self._options.tls_name, expires)
        return self._serving

    def trusted(self) -> list[x509.Certificate]:
        return self._held.trusted if self._held else []

    def _read_secret(self, may_write: bool) -> Authorities | None:
        data = {key: base64.b64decode(value) for key, value in self._secret.data.items()}
        version = data.get("version", b"").strip()
        if version.isdigit() and version != _VERSION:
            raise FleetprofError(
                f"{self._secret.title} was written by a later release. Empty it for a new CA"
            )
        if "tls.key" in data:
            raise FleetprofError(
                f"{self._secret.title} holds someone else's key: mount it, and use --tls-dir"
            )
        try:
            return _decode(data) if data else None
        except ValueError as error:
            if may_write:
                fields = {"secret": self._secret.title, "error": str(error)}
                logger.error("the CA is corrupt; making a new one", extra=fields)
            return None


def _decode(data: dict[str, bytes]) -> Authorities:
    following = None
    with contextlib.suppress(ValueError):  # Another is made in its place.
        following = _authority(data, "next")
    previous = read_certificates(data.get("previous.crt", b""))
    return Authorities(_authority(data, "ca"), following, previous[0] if previous else None)


def _authority(data: dict[str, bytes], name: str) -> Pair:
    pair = read_pair(data.get(f"{name}.crt", b""), data.get(f"{name}.key", b""))
    if not isinstance(pair.key, ec.EllipticCurvePrivateKey):
        raise ValueError("the key is not of the kind that the operator makes")
    return pair


def _encode(held: Authorities) -> dict[str, str]:
    data = {"version": _VERSION}
    for name, pair in (("ca", held.signing), ("next", held.next)):
        if pair:
            data |= {f"{name}.crt": to_pem(pair.chain), f"{name}.key": pair.key_pem}
    if held.previous:
        data["previous.crt"] = to_pem([held.previous])
    return {key: base64.b64encode(value).decode() for key, value in data.items()}
