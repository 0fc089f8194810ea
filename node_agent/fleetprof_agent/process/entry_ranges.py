"""Where in a file threads and fibers begin, as the worker hands that to the agent."""

import struct

RANGE = struct.Struct("=QQ")
"""A file offset and a length."""
MAX_RANGES = 64


def unpack_ranges(content: bytes) -> list[tuple[int, int]]:
    """The bytes come from the worker, and may be anything."""
    return [] if len(content) % RANGE.size else list(RANGE.iter_unpack(content))
