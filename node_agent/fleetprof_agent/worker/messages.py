"""What the agent asks of the worker, and the answer of the fork that did the job.

A fork has parsed an untrusted file, so its answer is bytes with their lengths, never a pickle.
"""

import struct
from collections.abc import Sequence
from enum import IntEnum, StrEnum
from typing import NamedTuple

KALLSYMS = "/proc/kallsyms"
PID = struct.Struct("=q")
REAP = b"reap"
MAX_REQUEST_BYTES = 1 << 16
MAX_PROBLEM_BYTES = 256
MAX_PROOF_BYTES = 1 << 20
MAX_OVERHEAD_BYTES = MAX_PROOF_BYTES + 1024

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
    paths: Sequence[bytes] = ()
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
    cache_key: bytes = b""
    proof: bytes = b""
    path_index: int = -1
    modified_ns: int = 0

    def parts(self) -> tuple[bytes, ...]:
        problem = self.problem.encode(errors="backslashreplace")[:MAX_PROBLEM_BYTES]
        rest = (problem, self.proof, self.content)
        facts = (self.status, self.path_index, self.modified_ns, self.cache_key)
        return _ANSWER.pack(*facts, *map(len, rest)), *rest


def parse_answer(raw: bytearray | memoryview) -> Answer:
    """Raises ValueError unless the child wrote all of it."""
    if len(raw) < _ANSWER.size:
        raise ValueError("the answer has no header")
    *facts, problem_size, proof_size, size = _ANSWER.unpack_from(raw)
    status, path_index, modified_ns, cache_key = facts
    proof_at = _ANSWER.size + problem_size
    content_at = proof_at + proof_size
    if content_at + size != len(raw):
        raise ValueError("the answer is cut off")
    view = memoryview(raw)
    problem = str(view[_ANSWER.size : proof_at][:MAX_PROBLEM_BYTES], "utf-8", "backslashreplace")
    content, proof = bytes(view[content_at:]), bytes(view[proof_at:content_at])
    return Answer(Status(status), problem, content, cache_key, proof, path_index, modified_ns)
