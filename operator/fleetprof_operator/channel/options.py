"""The channel's flags. No import is slow, so a bad flag is refused at once."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ChannelOptions:
    """TLS and tokens. The certificate comes from exactly one of `ca_secret` and `tls_dir`."""

    namespace: str
    tls_name: str
    ca_secret: str | None
    tls_dir: Path | None
    ca_configmap: str | None
    ca_lifetime_s: float
    ca_overlap_s: float
    service_account: str
    audience: str
    recheck_s: float
    max_connections: int
