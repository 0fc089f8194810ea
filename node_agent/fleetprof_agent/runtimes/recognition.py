"""What the worker says of a file that holds a runtime. One job answers for all of them, so a
program costs the same to look at however many there are."""

import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from fleetprof_agent.worker.jobs import JobKind


class Recognised(NamedTuple):
    runtime: str
    build: Any
    """What that runtime's `inspection.py` gave. The worker has read an untrusted file."""
    code_address: int
    code_offset: int
    """Of the same place, in the file's own addresses and in the file."""
    sizes: tuple[int, int]
    """Of its code and data, were it run as a program."""


def job_kind(versions: Mapping[str, int]) -> JobKind:
    return JobKind(
        "runtime",
        version=zlib.crc32(repr(sorted(versions.items())).encode()),
        function="fleetprof_agent.runtimes.inspector:inspect",
        urgent=True,
        max_bytes=256 << 10,
        reads_little=True,
    )


def unpack(content: bytes) -> Recognised | None:
    try:
        name, build, (address, offset), (code, data) = json.loads(content)
        return Recognised(str(name), build, int(address), int(offset), (int(code), int(data)))
    except (ValueError, TypeError, OverflowError, RecursionError):
        return None
