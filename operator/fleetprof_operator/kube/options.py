"""The election's flags. No import is slow, so a bad flag is refused at once."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LeaseOptions:
    namespace: str
    name: str
    identity: str
    advertised_host: str | None = None
