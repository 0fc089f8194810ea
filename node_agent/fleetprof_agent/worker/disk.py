"""Results of jobs on disk, so that a restart or another copy of a binary costs no second build.

An entry is a header with the format's version and a checksum, then the proof, then the content.
The agent writes entries and the worker's child reads them. Nothing here is needed: an entry that is
damaged is built again, and one that can't be written is left out.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import stat
import struct
import threading
from pathlib import Path

from fleetprof import __version__
from fleetprof.base.private_files import write_privately
from fleetprof_agent.process.files import Descriptor
from fleetprof_agent.worker.messages import MAX_OVERHEAD_BYTES

DEFAULT_MAX_BYTES = 512 << 20

_MAGIC = b"fleetprof cache 1\n"
_HEADER = struct.Struct(f"<{len(_MAGIC)}s32sI")
_OURS = re.compile(r".+-[0-9a-f]{64}|\.[0-9a-f]+\.partial")
_BLOCK_BYTES = 4096
_AFTER_EVICTION = 0.9

logger = logging.getLogger(__name__)


@functools.cache
def _code_digest() -> str:
    """Another release may make other tables, whether or not it raised a job's version."""
    digest = hashlib.sha256(__version__.encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def entry_prefix(name: str, version: int) -> str:
    return f"{name}-v{version}-{_code_digest()}"


def entry_name(prefix: str, cache_key: bytes) -> str:
    return f"{prefix}-{cache_key.hex()}"


def read_entry(folder: Descriptor, name: str, max_content_bytes: int) -> bytes:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError):
        entry = Descriptor(os.open(name, flags, dir_fd=folder.fd))
        size = os.fstat(entry.fd).st_size
        return os.read(entry.fd, min(size, max_content_bytes + MAX_OVERHEAD_BYTES))
    return b""


def decode_entry(entry: bytes) -> tuple[bytes, bytes] | None:
    """The proof and the content, if the entry is sound."""
    if len(entry) < _HEADER.size:
        return None
    magic, checksum, proof_size = _HEADER.unpack_from(entry)
    content_at = _HEADER.size + proof_size
    proof, content = entry[_HEADER.size : content_at], entry[content_at:]
    if magic != _MAGIC or checksum != _checksum(proof, content):
        return None
    return proof, content


def _checksum(proof: bytes, content: bytes) -> bytes:
    checksum = hashlib.sha256(b"%d " % len(proof) + proof)
    checksum.update(content)
    return checksum.digest()


class DiskCache:
    """For any thread. Several processes may share the folder."""

    def __init__(self, path: Path, max_bytes: int = DEFAULT_MAX_BYTES) -> None:
        self.path, self.max_bytes = path, max_bytes
        self._lock = threading.Lock()
        self._has_measured = self._has_warned = False
        self._bytes = 0

    def open(self) -> Descriptor | None:
        """The folder, unless there is none that only this user can write to."""
        try:
            self.path.mkdir(0o700, parents=True, exist_ok=True)
            folder = Descriptor(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
            facts = os.fstat(folder.fd)
            if facts.st_uid != os.geteuid() or facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                raise PermissionError(0, "another user can write to it")
            with self._lock:
                if not self._has_measured:
                    self._evict(folder, 0)
        except OSError as error:
            self._note(error)
            return None
        return folder if self.max_bytes else None

    def load(self, folder: Descriptor, name: str, max_bytes: int) -> bytes | None:
        """For an entry whose name is proof enough."""
        entry = decode_entry(read_entry(folder, name, max_bytes))
        self.note_use(folder, name)
        return entry[1] if entry else None

    def note_use(self, folder: Descriptor, name: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(name, dir_fd=folder.fd, follow_symlinks=False)

    def store(self, folder: Descriptor, name: str, proof: bytes, content: bytes) -> None:
        header = _HEADER.pack(_MAGIC, _checksum(proof, content), len(proof))
        size = _on_disk(len(header) + len(proof) + len(content))
        if size > self.max_bytes:
            return
        try:
            with self._lock:
                if self._bytes + size > self.max_bytes:
                    self._evict(folder, size)
                write_privately(f"/proc/self/fd/{folder.fd}/{name}", header + proof + content)
                self._bytes += size
        except OSError as error:
            self._note(error)
        else:
            self._has_warned = False

    def _evict(self, folder: Descriptor, wanted_bytes: int) -> None:
        """Removes the entries that were used longest ago, and some more to be done for a while."""
        entries = []
        for name in filter(_OURS.fullmatch, os.listdir(folder.fd)):
            with contextlib.suppress(FileNotFoundError):
                facts = os.stat(name, dir_fd=folder.fd, follow_symlinks=False)
                if stat.S_ISREG(facts.st_mode):
                    entries.append((facts.st_mtime_ns, name, _on_disk(facts.st_size)))
        self._has_measured, self._bytes = True, sum(size for _, _, size in entries)
        if self._bytes + wanted_bytes <= self.max_bytes:
            return
        for _, name, size in sorted(entries):
            if self._bytes + wanted_bytes <= self.max_bytes * _AFTER_EVICTION:
                break
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder.fd)
            self._bytes -= size

    def _note(self, error: OSError) -> None:
        if not self._has_warned:
            logger.warning("cannot cache tables", extra={"folder": str(self.path), "error": error})
        self._has_warned = True


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES
