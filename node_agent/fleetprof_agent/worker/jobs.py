"""What can be made of a file, and what comes back."""

from typing import NamedTuple

Arguments = tuple[int | str, ...]
"""Given to a job's function, after the stream."""


class JobKind(NamedTuple):
    name: str
    version: int
    """Raise it whenever `function` would answer differently, or the disk cache goes stale."""
    function: str
    """`module:name` of a function from a binary stream to bytes. Only the worker imports it.

    It runs with no privileges, and can open and import nothing. It may seek and read, and its
    answer must follow from the bytes that it reads, since those are what the disk cache compares.
    """
    urgent: bool = False
    """Goes before other jobs on the same file."""
    max_bytes: int = 24 << 20
    is_cached: bool = True
    reads_little: bool = False
    """However large the file is."""


class UnusableError(Exception):
    """Raised by a job's function. The message is a clause: "it has no .eh_frame"."""


class Outcome(NamedTuple):
    content: bytes | None
    """Made from an untrusted file, so not to be relied on to be sound."""
    problem: str = ""
    """Why there is no content."""
    is_final: bool = True
    """False where another try might do better."""
    path_index: int = -1
    """For a search: which of its paths was read, if any."""
    was_cached: bool = False
    modified_ns: int = 0
    """When the file was last written."""
    cpu_ns: int = 0
    """What the worker spent on it."""
    was_tried: bool = True
    lacks_memory: bool = False
    """The container's limit is to blame, and not the file."""
