"""Results that are too dear to make again under emulation: compiled workloads, and tables.

The host fills a folder before the boot. What the guest makes goes into one of its own, for the
tests that follow. An entry is named by a digest of all that it was made from.
"""

import contextlib
import hashlib
import os
from pathlib import Path

VARIABLE = "FLEETPROF_PREBUILT"
"""Folders, separated by colons. New entries go into the first."""


def key_of(*inputs: bytes | str) -> str:
    digest = hashlib.sha256()
    for each in inputs:
        content = each.encode() if isinstance(each, str) else each
        digest.update(b"%d " % len(content) + content)
    return digest.hexdigest()


def _folders() -> list[Path]:
    return [Path(folder) for folder in os.environ.get(VARIABLE, "").split(":") if folder]


def read(key: str) -> bytes | None:
    for folder in _folders():
        with contextlib.suppress(OSError):
            return (folder / key).read_bytes()
    return None


def write(key: str, content: bytes) -> None:
    for folder in _folders()[:1]:
        with contextlib.suppress(OSError):
            partial = folder / f"{key}.{os.urandom(4).hex()}"
            partial.write_bytes(content)
            partial.rename(folder / key)
