"""A certificate from the user's own Secret, mounted as a folder.

A renewal under a CA that is already published is served at once. A new CA is published for the
overlap first, while the old certificate is still served, and the old CA stays as long after.
"""

from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509

from fleetprof.api.protocol import CA_KEY
from fleetprof.errors import BadInputError
from fleetprof_operator.channel.tls.bundle import Ages, Bundle
from fleetprof_operator.channel.tls.certificates import (
    Pair,
    is_for,
    is_trusted,
    read_certificates,
    read_pair,
)
from fleetprof_operator.options import ChannelOptions

_MAX_RETIRING = 8


def read_folder(folder: Path, name: str) -> tuple[Pair, tuple[x509.Certificate, ...]]:
    """The serving pair and its CAs. Raises BadInputError where agents would refuse them."""
    # The kubelet swaps this link, so files read through its target are of one version.
    source = (folder / "..data").resolve() if (folder / "..data").is_dir() else folder
    try:
        pair = read_pair((source / "tls.crt").read_bytes(), (source / "tls.key").read_bytes())
        authorities = read_certificates((source / CA_KEY).read_bytes())
        if not authorities:
            raise ValueError(f"{CA_KEY} holds no PEM certificate")
        if not is_for(pair.certificate, name):
            raise ValueError(f"tls.crt does not have the DNS name {name}")
        if not is_trusted(pair, authorities):
            raise ValueError(f"tls.crt is not signed by a CA in {CA_KEY}")
        if pair.expires <= datetime.now(UTC):
            raise ValueError(f"tls.crt expired at {pair.expires:%Y-%m-%d %H:%M} UTC")
    except (OSError, ValueError) as error:
        raise BadInputError(f"cannot use --tls-dir {folder}: {error}") from error
    return pair, authorities


class Mounted:
    def __init__(self, folder: Path, bundle: Bundle | None, options: ChannelOptions) -> None:
        self._folder = folder
        self._bundle = bundle
        self._options = options
        self._serving, self._authorities = read_folder(folder, options.tls_name)
        self._published = Ages()
        self._retired = Ages()

    async def refresh(self, may_write: bool) -> None:
        latest, authorities = read_folder(self._folder, self._options.tls_name)
        overlap_s, now = self._options.ca_overlap_s, datetime.now(UTC)
        settled = [ca for ca in authorities if self._published.of(ca) >= overlap_s]
        in_use = [ca for ca in self._authorities if is_trusted(self._serving, [ca])]
        if (
            self._bundle is None
            or is_trusted(latest, [*settled, *in_use])
            or self._serving.expires < now + timedelta(seconds=overlap_s)
            or latest.certificate == self._serving.certificate
        ):
            self._serving, self._authorities, in_use = latest, authorities, []
        if self._bundle is None:
            return

        await self._bundle.read()
        needed = list(dict.fromkeys([*authorities, *in_use]))
        # These come from the ConfigMap, so the overlap outlasts a restart or a failover.
        others = [ca for ca in self._bundle.authorities if ca not in needed][:_MAX_RETIRING]
        self._retired.see(others)
        if may_write:
            await self._bundle.publish(
                [*needed, *(ca for ca in others if self._retired.of(ca) < overlap_s)]
            )
        self._published.see(self._bundle.authorities)

    def trusted(self) -> list[x509.Certificate]:
        return [*self._authorities, *(self._bundle.authorities if self._bundle else ())]

    def serving(self) -> Pair:
        return self._serving
