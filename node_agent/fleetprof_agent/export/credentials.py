"""A destination's headers and certificates, read before every request so that rotation just works.

No error quotes what a file holds.
"""

import base64
import contextlib
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from fleetprof.errors import FleetprofError
from fleetprof_agent.export.settings import HEADER_VALUE, Destination, Tls, is_header_name

_MAX_FILE_BYTES = 1 << 20
_SHORTEST_SECRET = 4


class CredentialsError(FleetprofError):
    pass


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    pems: tuple[bytes | None, ...] = field(default=(None, None, None), repr=False)
    """The CA, the key and the certificate."""

    def redact(self, words: str) -> str:
        """A receiver may quote a header that it refuses, or a part of it."""
        parts = set(self.secrets)
        for value in self.secrets:
            parts.update(value.split())
            if value.lower().startswith("basic "):
                with contextlib.suppress(ValueError):
                    parts.update(base64.b64decode(value[6:]).decode().split(":", 1))
        for part in sorted(parts, key=len, reverse=True):
            if len(part) >= _SHORTEST_SECRET:
                words = words.replace(part, "[redacted]")
        return words


def read_credentials(destination: Destination) -> Credentials:
    tls = destination.tls
    try:
        secret = _headers_in(destination.headers_dir) if destination.headers_dir else {}
        pems = tuple(_read(p) if p else None for p in (tls.ca_file, tls.key_file, tls.cert_file))
    except OSError as error:
        raise CredentialsError(f"{error.filename}: {error.strerror}") from None
    return Credentials(destination.headers | secret, frozenset(secret.values()), pems)


def tls_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca_file)
    except OSError:
        raise CredentialsError(f"{tls.ca_file} holds no PEM certificate") from None
    try:
        if tls.cert_file:
            # With no password, OpenSSL would ask the terminal for one.
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise CredentialsError(
            f"{tls.cert_file} and {tls.key_file} are not a PEM certificate and its unencrypted key"
        ) from None
    return context


def _headers_in(folder: Path) -> dict[str, str]:
    """Each file is a header, as each key of a mounted Secret is a file."""
    # The kubelet swaps this link, so what is read through it is all of one version.
    version = (folder / "..data").resolve() if (folder / "..data").is_dir() else folder
    headers = {}
    for path in sorted(version.iterdir()):
        if path.name.startswith("."):
            continue
        if not is_header_name(path.name):
            raise CredentialsError(f"{folder / path.name} is not named after a header")
        value = _read(path).decode(errors="replace").strip()
        if not HEADER_VALUE.fullmatch(value):
            raise CredentialsError(f"{folder / path.name} is not one line of ASCII, under 8 KB")
        headers[path.name.lower()] = value
    if not headers:
        raise CredentialsError(f"{folder} holds no header")
    return headers


def _read(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_FILE_BYTES)
