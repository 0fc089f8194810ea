"""What the operator's flags say. No import is slow, so a bad flag is refused at once."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from fleetprof.api.caps import Caps
from fleetprof.daemon.address import Address

if TYPE_CHECKING:
    from fleetprof_client.kube.credentials import Credentials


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


@dataclass(frozen=True)
class LeaseOptions:
    namespace: str
    name: str
    identity: str
    advertised_host: str | None = None


@dataclass(frozen=True)
class FetchOptions:
    listen: Address
    namespace: str
    """fleetprof's own. A request there reads everything."""
    nodes_configmap: str | None = None


@dataclass(frozen=True)
class Options:
    listen: Address
    metrics_address: Address
    credentials: "Credentials"
    grace_s: float
    heartbeat_s: float
    resync_s: float
    channel: ChannelOptions | None = None
    lease: LeaseOptions | None = None
    caps: Caps = field(default_factory=Caps)
    agent_daemon_set: str | None = None
    """NAMESPACE/NAME"""
    fetch: FetchOptions | None = None
    reader_bindings: str | None = None
