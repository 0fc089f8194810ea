"""`--max-profile-disk`: how much of a node's disk its stored profiles may take."""

import contextlib
import os
import shutil
from pathlib import Path

from fleetprof_cli.options.host import size_in_bytes

AUTO = "auto"
_BYTES_A_CORE, _LEAST_WANTED_BYTES = 24 << 20, 128 << 20
"""A day at 19 Hz with every core busy, as benchmarks/store.py measures it, and some to spare."""
_SHARE_OF_DISK = 0.05
"""The kubelet evicts pods when a tenth is left."""
_LEAST_BYTES = 64 << 20


def profile_disk_bytes(text: str, state_dir: Path) -> int:
    if text != AUTO:
        return size_in_bytes("--max-profile-disk", text, 1 << 20)
    # All of the node's, whichever the agent may run on.
    return default_bytes(os.cpu_count() or 1, _disk_bytes(state_dir.absolute()))


def default_bytes(cores: int, disk_bytes: int) -> int:
    wanted = max(cores * _BYTES_A_CORE, _LEAST_WANTED_BYTES)
    return max(min(wanted, int(disk_bytes * _SHARE_OF_DISK)), _LEAST_BYTES)


def _disk_bytes(folder: Path) -> int:
    """Of the file system that it is on, or will be made on."""
    for each in (folder, *folder.parents):
        with contextlib.suppress(OSError):
            return shutil.disk_usage(each).total
    return 0
