"""The flags of fetching. No import is slow, so a bad flag is refused at once."""

from dataclasses import dataclass

from fleetprof.daemon.address import Address


@dataclass(frozen=True)
class FetchOptions:
    listen: Address
    namespace: str
    """fleetprof's own. A request there reads everything."""
    nodes_configmap: str | None = None
