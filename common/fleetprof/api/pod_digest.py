"""Which pods a node has, small enough for every report: three checksums for each.

The operator uses it to rule out that a pod was on a node. Two names with one checksum can only keep
it from doing so.
"""

import zlib
from collections.abc import Collection, Iterable
from typing import NamedTuple

from fleetprof.api.protocol import REPORT_HEARTBEAT_S

ROW_BYTES = 12
MAX_ROWS = 1024
LINGER_S = 2 * REPORT_HEARTBEAT_S
"""A pod stays in the digest for so long after its end, so that none falls between two reports."""


def row_of(namespace: str, pod: str, workload: str) -> bytes:
    return _checksum(namespace) + _checksum(pod) + _checksum(workload)


def digest_of(rows: Iterable[bytes]) -> bytes | None:
    """None where there are too many."""
    distinct = sorted(set(rows))
    return b"".join(distinct) if len(distinct) <= MAX_ROWS else None


def rows_in(digest: bytes) -> set[bytes]:
    return {digest[at : at + ROW_BYTES] for at in range(0, len(digest), ROW_BYTES)}


def is_digest(data: bytes) -> bool:
    return len(data) % ROW_BYTES == 0 and len(data) <= MAX_ROWS * ROW_BYTES


class PodFilter(NamedTuple):
    """The pods that a fetch asks for. What is empty matches any."""

    namespaces: frozenset[bytes] = frozenset()
    pod: bytes = b""
    workload: bytes = b""

    @classmethod
    def of(cls, namespaces: Collection[str], pod: str | None, workload: str | None) -> "PodFilter":
        """`workload` is NAME or KIND/NAME."""
        return cls(
            frozenset(map(_checksum, namespaces)),
            _checksum(pod) if pod else b"",
            _checksum(workload.rpartition("/")[2]) if workload else b"",
        )

    def matches(self, row: bytes) -> bool:
        return (
            (not self.namespaces or row[:4] in self.namespaces)
            and self.pod in (b"", row[4:8])
            and self.workload in (b"", row[8:])
        )


def _checksum(name: str) -> bytes:
    return zlib.crc32(name.encode(errors="replace")).to_bytes(4)
