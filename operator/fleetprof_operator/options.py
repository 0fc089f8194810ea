"""What the operator's flags say."""

from dataclasses import dataclass, field

from fleetprof.api.caps import Caps
from fleetprof.daemon.address import Address
from fleetprof_client.kube.credentials import Credentials
from fleetprof_operator.channel.options import ChannelOptions
from fleetprof_operator.fetch.options import FetchOptions
from fleetprof_operator.kube.options import LeaseOptions


@dataclass(frozen=True)
class Options:
    listen: Address
    metrics_address: Address
    credentials: Credentials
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
