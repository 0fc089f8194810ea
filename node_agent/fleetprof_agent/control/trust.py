"""What the agent trusts, and what it proves itself with: the operator's CAs, and its own token."""

import asyncio
import logging
import random
import re
import ssl
from dataclasses import dataclass
from pathlib import Path

from fleetprof.api.protocol import CA_KEY, TOKEN_PATTERN
from fleetprof.errors import BadInputError, FleetprofError
from fleetprof_agent.system.api_server import ApiServer

_REFRESH_S = 3600.0
"""At most half of the operator's default overlap, so that a new CA is known before it signs."""
_MAX_FILE_BYTES = 1 << 20

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TlsOptions:
    """The CAs come from exactly one of `ca_configmap` and `ca_file`."""

    name: str
    ca_configmap: tuple[str, str] | None
    ca_file: Path | None
    token_file: Path | None


class Trust:
    def __init__(self, options: TlsOptions, api: ApiServer | None) -> None:
        if options.ca_configmap and api is None:
            raise BadInputError(
                "--ca-configmap needs a pod, and KUBERNETES_SERVICE_HOST is not set: use --ca-file"
            )
        self.name = options.name
        self._options = options
        self._api = api
        self._authorities = b""
        self._in_doubt = True

    def doubt(self) -> None:
        """After a failed handshake: the CA may have changed."""
        self._in_doubt = True

    async def authorities(self) -> bytes:
        """Kept between connections, or a failover would send the fleet to the API server."""
        if self._in_doubt or self._options.ca_file:
            await self._refresh()
        return self._authorities

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_S * random.uniform(0.5, 1.0))
            if self._authorities:
                await self._refresh()

    def token(self) -> str:
        """Read each time, since the kubelet replaces it. Empty without --token-file."""
        if self._options.token_file is None:
            return ""
        token = _read("--token-file", self._options.token_file).strip()
        if not re.fullmatch(TOKEN_PATTERN, token):
            raise FleetprofError(f"--token-file {self._options.token_file} holds no token")
        return token

    async def _refresh(self) -> None:
        """Raises FleetprofError only where there are no earlier CAs to go on with."""
        try:
            self._authorities = await asyncio.to_thread(self._load)
            self._in_doubt = False
        except FleetprofError as error:
            if not self._authorities:
                raise
            logger.warning("cannot read the CA; using the last one", extra={"error": str(error)})

    def _load(self) -> bytes:
        if self._options.ca_file:
            source = f"--ca-file {self._options.ca_file}"
            text = _read("--ca-file", self._options.ca_file)
        else:
            assert self._options.ca_configmap and self._api
            namespace, name = self._options.ca_configmap
            source = f"{CA_KEY} in the ConfigMap {namespace}/{name}"
            found = self._api.get(f"/api/v1/namespaces/{namespace}/configmaps/{name}")
            text = (found.get("data") or {}).get(CA_KEY, "")
        # Given no usable CA, gRPC would fall back on the public ones.
        pem = text.encode("ascii", "ignore")
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
        except (ssl.SSLError, ValueError):
            raise FleetprofError(f"{source} holds no PEM certificate") from None
        return pem


def _read(flag: str, path: Path) -> str:
    try:
        with path.open(encoding="ascii", errors="replace") as stream:
            return stream.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise FleetprofError(f"cannot read {flag} {path}: {error.strerror}") from None
