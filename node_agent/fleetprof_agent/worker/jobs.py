"""What the agent and the worker say to each other.

A request is a JSON `Job` on a socket, with a pipe for the result, the input's descriptor if it has
one, and the cache folder's if it has one. The worker answers on the socket with the PID of the
child that does the job, which writes an `Answer` to the pipe. A child is left unreaped, so that its
CPU time can be read, until the next message.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple

NUMBER = struct.Struct("=q")
REAP = b"reap"
MAX_REQUEST_BYTES = 1 << 16
MAX_PROBLEM_BYTES = 256
MAX_WITNESS_BYTES = 1 << 20
MAX_OVERHEAD_BYTES = MAX_WITNESS_BYTES + 1024

_ANSWER = struct.Struct("=Bhq32sHIQ")


class Source(StrEnum):
    FILE = "file"
    VDSO = "vdso"
    KERNEL = "kernel"
    SEARCH = "search"
    """The first regular file among `paths`, inside the input; with no paths, the input itself."""


class Job(NamedTuple):
    source: Source
    function: str
    max_bytes: int
    arguments: Sequence[int | str] = ()
    cache_prefix: str = ""
    size: int = 0
    modified_ns: int = 0
    paths: Sequence[str] = ()
    follows_links: bool = False
    owners: Sequence[int] = ()
    """If any, a file that is found must belong to one of these users."""
    memory_bytes: int = 0


class Status(IntEnum):
    BUILT = 0
    CACHED = 1
    UNUSABLE = 2
    TRY_LATER = 3
    NO_MEMORY = 4
    """It was given less than a job may have, and needs more."""


class Answer(NamedTuple):
    status: Status
    problem: str = ""
    content: bytes = b""
    label: bytes = b""
    witness: bytes = b""
    path_index: int = -1
    modified_ns: int = 0

    def parts(self) -> tuple[bytes, ...]:
        problem = self.problem.encode(errors="backslashreplace")[:MAX_PROBLEM_BYTES]
        rest = (problem, self.witness, self.content)
        facts = (self.status, self.path_index, self.modified_ns, self.label)
        return _ANSWER.pack(*facts, *map(len, rest)), *rest


def parse_answer(raw: bytearray) -> Answer:
    """Raises ValueError unless the child wrote all of it."""
    if len(raw) < _ANSWER.size:
        raise ValueError("the answer has no header")
    *facts, problem_size, witness_size, size = _ANSWER.unpack_from(raw)
    status, path_index, modified_ns, label = facts
    witness_at = _ANSWER.size + problem_size
    content_at = witness_at + witness_size
    if content_at + size != len(raw):
        raise ValueError("the answer is cut off")
    view = memoryview(raw)
    problem = raw[_ANSWER.size : witness_at][:MAX_PROBLEM_BYTES].decode(errors="backslashreplace")
    content, witness = bytes(view[content_at:]), bytes(view[witness_at:content_at])
    return Answer(Status(status), problem, content, label, witness, path_index, modified_ns)
