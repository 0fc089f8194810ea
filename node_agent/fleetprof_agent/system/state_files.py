"""What all files in the state folder share: a disk that refuses them, or a newer version."""

import contextlib
import errno
import logging
import os
from pathlib import Path

from fleetprof import __version__
from fleetprof.api.protocol import GapReason
from fleetprof.api.reasons import NoticeReason
from fleetprof_agent.system.problems import Problem

logger = logging.getLogger(__name__)


def is_read_only(path: Path) -> bool:
    """Of the file system that it is on, or would be."""
    for each in (path, *path.parents):
        with contextlib.suppress(OSError):
            return bool(os.statvfs(each).f_flag & os.ST_RDONLY)
    return False


def reason_of(error: OSError) -> GapReason:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return GapReason.DISK_FULL
    return GapReason.READ_ONLY if error.errno == errno.EROFS else GapReason.UNWRITTEN


def cause_and_remedy(error: OSError) -> str:
    """Names no path, so a tenant may read it."""
    match reason_of(error):
        case GapReason.DISK_FULL:
            cause, remedy = "is full", "free some of it"
        case GapReason.READ_ONLY:
            cause, remedy = "is read-only", "mount it for writing"
        case _:
            cause, remedy = f"fails ({os.strerror(error.errno or errno.EIO)})", "repair it"
    return f"the disk of the agent's --state-dir {cause}. Have the node's administrator {remedy}."


def set_aside(path: Path, version: int) -> Problem:
    """Keeps a later release's file from being overwritten, as it would be after a rollback."""
    kept = path.with_name(f"{path.stem}.v{version}{path.suffix}")
    with contextlib.suppress(OSError):  # Where this fails, so does overwriting it.
        os.replace(path, kept)
    message = (
        f"{path.name} is unreadable: a later release wrote it in version {version}. Agent "
        f"{__version__} does without it, and keeps it as {kept}. Upgrade the agent again."
    )
    logger.warning(message)
    return Problem(NoticeReason.NEWER_STATE, message)
